"""One background response, in the process that generates it.

One task turns the reply into events, and another writes those to the log. So a cancellation can stop
the first at any point, and the second still gives the response its ending.

All that reaches the log has passed the guard. That includes the fields which a response repeats from
its request, such as `instructions`: they are left out until the guard has admitted them.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, aclosing, suppress
from typing import NamedTuple

from lastword import logs
from lastword.backends.model import Stream
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage
from lastword.core.events import (
    CallArguments,
    Cause,
    End,
    Ending,
    Event,
    Failure,
    Json,
    Reasoning,
    Text,
)
from lastword.core.fold import Fold, Result
from lastword.core.request import Request
from lastword.protocols.responses import reply
from lastword.server import exchange
from lastword.server.background import event_log
from lastword.server.background.event_log import Chunk, EventLog, Head

_ACCEPT_SECONDS = 0.5
"""A refusal within this time is an HTTP error. A later one is a response that has failed."""
_GATHER_SECONDS = 0.04
"""The least time between two chunks."""
_SIGNAL_SECONDS = 0.25


class Work(NamedTuple):
    """What the service hands over."""

    request: Request
    stream: Stream
    storable: Callable[[], Request]
    """The request as far as the guard has let it through, with the model that is answering."""
    keep: Callable[[Result], Awaitable[None]]
    """Stores the reply with its conversation."""
    settle: AsyncExitStack
    """Closed when the generation has ended, before any client can see that it has."""
    holdings: ExitStack
    """Closed last."""


class Run:
    def __init__(self, work: Work, log: EventLog) -> None:
        self._work, self._log = work, log
        self._writer = reply.Writer(work.storable())
        self._fold = Fold(1)
        self._deltas = self._characters = 0
        self._refusal: RequestError | None = None
        self._accepted = asyncio.Event()
        self._has_news = asyncio.Event()
        self._written = asyncio.Event()

        self._unwritten: list[bytes] = []
        self._in_doubt: Chunk | None = None
        self._chunks = self._events = self._bytes_since_head = 0
        self._status = ""
        self._head_at = self._signals_at = self._chunk_at = time.monotonic()

        self.opened: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        """The response as it was queued, or the error for which it never came to exist."""
        self._generating = asyncio.create_task(self._generate())
        self._generating.add_done_callback(lambda _: self._has_news.set())
        self.task = asyncio.create_task(self._run())

    def cancel(self) -> None:
        if not self._generating.cancelling():
            self._generating.cancel()

    def next_write(self) -> asyncio.Event:
        """It is set when the log next changes."""
        return self._written

    async def _generate(self) -> None:
        try:
            async with aclosing(self._work.stream) as stream:
                async for batch in stream:
                    if not self._accepted.is_set():
                        self._writer.restate(self._work.storable())
                        self._accepted.set()
                    self._take(batch)
        except Exception as failure:
            error = exchange.as_request_error(failure)
            self._refusal = None if self._accepted.is_set() else error
            self._take([End(0, Failure.of(error))])
        finally:
            self._accepted.set()

    def _take(self, batch: list[Event]) -> None:
        self._fold.add(batch)
        for event in batch:
            if isinstance(event, Text | Reasoning | CallArguments):
                self._deltas += 1
                self._characters += len(event.text)
        if frames := self._writer.write(batch):
            self._unwritten.append(frames)
            self._has_news.set()

    async def _run(self) -> None:
        with self._work.holdings:
            try:
                try:
                    await self._open()
                    await self._publish()
                finally:
                    self.cancel()
                    await asyncio.wait([self._generating])
                    await self._work.settle.aclose()
                await self._finish()
            except Exception as failure:
                error = exchange.as_request_error(failure)
                if self.opened.done():
                    logs.warning("a background response was lost", id=self._id, status=error.status)
                else:
                    self.opened.set_exception(error)
            finally:
                self.opened.cancel()
                self._written.set()

    async def _open(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._accepted.wait(), _ACCEPT_SECONDS)
        if self._refusal:
            raise self._refusal
        self._writer.restate(self._work.storable())
        response = self._writer.queued_response()
        self._unwritten.append(self._writer.open())
        await self._put_head(response)
        if not self.opened.done():
            self.opened.set_result(response)

    async def _publish(self) -> None:
        """Until the generation ends. While the store is down, events wait here."""
        while not self._generating.done():
            self._has_news.clear()
            await self._patiently(self._update)
            await asyncio.wait([self._generating], timeout=_GATHER_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _SIGNAL_SECONDS)

    async def _update(self) -> None:
        now = time.monotonic()
        await self._heed_signals()
        if now - self._chunk_at > exchange.KEEP_ALIVE_SECONDS:
            self._unwritten.append(self._writer.keep_alive())
        await self._put_events()
        status = self._writer.status
        is_stale = status != self._status or now - self._head_at > event_log.LAPSE_SECONDS / 3
        nears_eviction = self._bytes_since_head > self._log.capacity / 4
        if (is_stale or nears_eviction) and status in reply.UNFINISHED:
            await self._put_head(self._writer.response())

    async def _heed_signals(self) -> None:
        if time.monotonic() - self._signals_at < _SIGNAL_SECONDS:
            return
        signals = await self._log.signals()
        if not signals.is_alive:  # Clients may have been told that it failed, and that must stand.
            raise RequestError("the response has lapsed", status=410)
        self._signals_at = time.monotonic()
        if signals.is_cancelled:
            self.cancel()

    async def _finish(self) -> None:
        self._writer.restate(self._work.storable())
        if self._writer.status in reply.UNFINISHED:
            self._end_as_cancelled()
        await self._patiently(self._heed_signals)
        if self._fold.succeeded:
            await self._patiently(lambda: self._work.keep(self._fold.result()))
        self._unwritten.append(self._writer.close())
        await self._patiently(self._put_events)
        response = self._writer.response()
        try:
            await self._patiently(lambda: self._put_head(response))
        except RequestError as error:  # It may only be too large, and is not so without its output.
            await self._put_head(reply.as_failed(response, error))

    def _end_as_cancelled(self) -> None:
        """An upstream reports its usage last, so then there is only an estimate."""
        usage = self._fold.usage
        is_estimate = bool(self._deltas) and not usage.completion_tokens
        if is_estimate:
            usage = estimate_usage(self._work.request, usage, self._deltas, self._characters)
        self._take([End(0, Ending(Cause.CANCELLED, usage_estimated=is_estimate)), usage])

    async def _patiently(self, step: Callable[[], Awaitable[None]]) -> None:
        """Try a step again for as long as the store may come back before the response lapses."""
        while True:
            try:
                return await step()
            except RequestError as error:
                has_lapsed = time.monotonic() - self._head_at > event_log.LAPSE_SECONDS
                if has_lapsed or error.status != 503:
                    raise
            await asyncio.sleep(_SIGNAL_SECONDS)

    async def _put_events(self) -> None:
        """A write that failed may have happened and been read, so it is repeated unchanged."""
        if self._in_doubt:
            await self._put_chunk(self._in_doubt)
        frames, self._unwritten = b"".join(self._unwritten), []
        if frames:
            await self._put_chunk(Chunk(self._events, frames))

    async def _put_chunk(self, chunk: Chunk) -> None:
        self._in_doubt = chunk
        await self._log.put_chunk(self._chunks, chunk)
        self._in_doubt = None
        self._chunks, self._events, self._chunk_at = self._chunks + 1, chunk.end, time.monotonic()
        self._bytes_since_head += len(chunk.frames)
        self._written.set()
        self._written = asyncio.Event()

    async def _put_head(self, response: Json) -> None:
        await self._log.put_head(Head(response, self._chunks, self._events))
        self._status, self._head_at = response["status"], time.monotonic()
        self._bytes_since_head = 0

    @property
    def _id(self) -> str:
        return self._work.request.envelope.id
