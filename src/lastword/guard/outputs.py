"""Checking a reply while it is being made."""

import asyncio
from contextlib import aclosing, suppress

from msgspec.structs import replace

from lastword.backends.model import Stream
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage, mark_estimated
from lastword.core.events import End, Event, Failure, Usage
from lastword.core.request import Control, Request
from lastword.guard.checks import Checks
from lastword.guard.choice import GuardedChoice

_MAX_UNANSWERED = 64
"""Detector requests after which the backend's stream waits."""


class _Reply:
    """All the choices of one reply."""

    def __init__(
        self, request: Request, control: Control, checks: Checks, out: list[Event]
    ) -> None:
        self.done = False
        self._request = request
        self._checks = checks
        self._control = control
        self._out = out
        self._live = {
            index: GuardedChoice(index, checks, out, stops=bool(request.text_stops))
            for index in range(request.choices)
        }
        self._usage: Usage | None = None
        self._unended = request.choices
        self._deltas = self._size = 0
        self._failure: End | None = None

    def take(self, batch: list[Event]) -> list[Event]:
        """An empty batch says that a detector has answered."""
        for lane in () if batch else list(self._live.values()):
            self._advance(lane)
        for event in batch:
            if not self._live and self._unended:  # Blocked: what follows is as if never made.
                break
            if isinstance(event, Usage):
                self._usage = event
                continue
            if text := getattr(event, "text", None):
                self._deltas, self._size = self._deltas + 1, self._size + len(text)
            elif isinstance(event, End):
                self._unended -= 1
                self._failure = self._failure or (event if event.error else None)
            if event.choice in self._live:
                self._live[event.choice].add(event)
                self._advance(self._live[event.choice])
        events = [self._marked(event) if isinstance(event, End) else event for event in self._out]
        self._out.clear()
        error = self._checks.error
        if self._live and self._failure and self._failure.choice not in self._live:
            error = error or self._marked(self._failure).error
        if error or not self._live:
            return self._last(events, error)
        return [self._usage, *events] if self._usage else events

    def _advance(self, lane: GuardedChoice) -> None:
        lane.advance()
        if lane.blocked:
            self._control.drop(lane.choice)
        if lane.ended:
            del self._live[lane.choice]

    def _last(self, events: list[Event], error: RequestError | None) -> list[Event]:
        self.done = True
        if error and not any(isinstance(event, End) and event.error for event in events):
            events.append(End(min(self._live, default=0), Failure.of(error)))
        usage = self._usage
        if not usage or (self._unended and usage.completion_tokens < self._deltas):
            usage = estimate_usage(self._request, usage, self._deltas, self._size)
            mark_estimated(events)
        return [usage, *events, usage]

    def _marked(self, end: End) -> End:
        ending = replace(end.ending, unchecked=tuple(sorted(self._checks.skipped)))
        if isinstance(ending, Failure):
            ending = replace(ending, error=_discreet(ending.error, self._checks))
        return End(end.choice, ending)


def _discreet(error: RequestError, checks: Checks) -> RequestError:
    """An upstream that fails may quote what its model had written."""
    if not (checks.hides and error.downstream):
        return error
    message = "the upstream failed; its message is withheld, since no detector has checked it"
    return RequestError(
        message, status=error.status, retry_after=error.retry_after, downstream=True
    )


async def released(
    request: Request, control: Control, stream: Stream, checks: Checks, first: list[Event]
) -> Stream:
    """The stream as far as it may be shown, after the events in `first`."""
    reply = _Reply(request, control, checks, first)
    if any(check.detector.judge for check in checks.all):
        stream = _also_on_answers(stream, checks)
    try:
        async with aclosing(stream):
            async for batch in stream:
                events = reply.take(batch)
                if reply.done:
                    break
                yield events
    except RequestError as error:
        raise (_discreet(error, checks) if error.status >= 500 else error) from None
    finally:
        checks.cancel()
    assert reply.done
    yield events


async def _also_on_answers(stream: Stream, checks: Checks) -> Stream:
    """The stream's batches, and an empty one each time that a detector has answered."""
    batch: asyncio.Future[list[Event] | None] | None = asyncio.ensure_future(anext(stream, None))
    answered = asyncio.ensure_future(checks.changed.wait())
    try:
        while batch or checks.tasks or checks.changed.is_set():
            reading = [batch] if batch and len(checks.tasks) < _MAX_UNANSWERED else []
            await asyncio.wait([answered, *reading], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if answered.done():
                checks.changed.clear()
                answered = asyncio.ensure_future(checks.changed.wait())
                yield []
            elif batch and (events := batch.result()) is not None:
                batch = asyncio.ensure_future(anext(stream, None))
                yield events
            else:
                batch = None
    finally:
        answered.cancel()
        if batch:
            batch.cancel()
            with suppress(asyncio.CancelledError, RequestError):
                await batch
        await stream.aclose()
