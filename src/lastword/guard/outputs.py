"""Checking a reply while it is being made."""

import asyncio
from collections.abc import Callable, Set
from contextlib import aclosing, suppress
from typing import Any

from msgspec.structs import replace

from lastword.backends.model import Generating, Stream
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage, mark_estimated
from lastword.core.events import End, Event, Failure, Usage
from lastword.core.request import Control, Request
from lastword.guard.checks import Checks
from lastword.guard.choice import GuardedChoice, Written

_MAX_UNANSWERED = 64
"""Detector requests after which the model's stream waits."""


async def released(
    request: Request, control: Control, source: Generating, make_checks: Callable[[], Checks]
) -> Stream:
    """The source's reply, as far as it may be shown."""
    checks = make_checks()
    reply, stream = _Reply(request, control, checks), source.generate(request, control)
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
        raise (_withheld(error, checks) if error.status >= 500 else error) from None
    finally:
        checks.cancel()
    assert reply.done
    yield events  # Only now, so that the model has been stopped before the caller sees the end.


def with_unchecked(events: list[Event], detectors: Set[str]) -> list[Event]:
    """Add detectors that failed open to each ending, beside those that it already names."""

    def marked(end: End) -> End:
        unchecked = tuple(sorted({*end.ending.unchecked, *detectors}))
        return End(end.choice, replace(end.ending, unchecked=unchecked))

    return [marked(event) if isinstance(event, End) else event for event in events]


class _Reply:
    """All the choices of one reply."""

    def __init__(self, request: Request, control: Control, checks: Checks) -> None:
        self.done = False
        self._request = request
        self._control = control
        self._checks = checks
        self._out: list[Event] = []
        self._live = {
            index: GuardedChoice(index, request, checks, self._out)
            for index in range(request.choices)
        }
        self._usage: Usage | None = None
        self._still_generating = request.choices
        self._deltas = 0
        self._characters = 0
        self._failure: End | None = None

    def take(self, batch: list[Event]) -> list[Event]:
        """What can be shown now. An empty batch says that a detector has answered."""
        if not batch:
            for choice in list(self._live.values()):
                self._advance(choice)
        for event in batch:
            if not self._live and self._still_generating:  # Blocked: the rest is as if never made.
                break
            if isinstance(event, Usage):
                self._usage = event
                continue
            if isinstance(event, Written):
                self._deltas += 1
                self._characters += len(event.text)
            elif isinstance(event, End):
                event = self._note_end(event)
            if event.choice in self._live:
                self._live[event.choice].add(event)
                self._advance(self._live[event.choice])
        events, skipped = self._out.copy(), self._checks.skipped
        self._out.clear()
        if skipped:
            events = with_unchecked(events, skipped)
        error = self._error()
        if error or not self._live:
            return self._last(events, error)
        return [self._usage, *events] if self._usage else events

    def _note_end(self, end: End) -> End:
        self._still_generating -= 1
        if isinstance(end.ending, Failure):
            end = End(
                end.choice, replace(end.ending, error=_withheld(end.ending.error, self._checks))
            )
            self._failure = self._failure or end
        return end

    def _error(self) -> RequestError | None:
        """A failure closes the model's stream, so once its choice is out, the rest can never end."""
        if self._live and self._failure and self._failure.choice not in self._live:
            return self._checks.error or self._failure.error
        return self._checks.error

    def _advance(self, choice: GuardedChoice) -> None:
        choice.advance()
        if choice.blocked:
            self._control.drop(choice.choice)
        if choice.ended:
            del self._live[choice.choice]

    def _last(self, events: list[Event], error: RequestError | None) -> list[Event]:
        self.done = True
        if error and not any(isinstance(event, End) and event.error for event in events):
            events.append(End(min(self._live, default=0), Failure.of(error)))
        usage = self._usage
        if not usage or (self._still_generating and usage.completion_tokens < self._deltas):
            usage = estimate_usage(self._request, usage, self._deltas, self._characters)
            mark_estimated(events)
        return [usage, *events, usage]


def _withheld(error: RequestError, checks: Checks) -> RequestError:
    """An upstream that fails may quote what its model had written."""
    if not (checks.hides and error.downstream):
        return error
    message = "the upstream failed; its message is withheld, since no detector has checked it"
    return RequestError(
        message, status=error.status, retry_after=error.retry_after, downstream=True
    )


async def _also_on_answers(stream: Stream, checks: Checks) -> Stream:
    """The stream's batches, and an empty one each time that a detector has answered."""
    batch: asyncio.Future[list[Event] | None] | None = asyncio.ensure_future(anext(stream, None))
    answered = asyncio.ensure_future(checks.changed.wait())
    try:
        while batch or checks.tasks or checks.changed.is_set():
            awaited: list[asyncio.Future[Any]] = [answered]
            if batch and len(checks.tasks) < _MAX_UNANSWERED:
                awaited.append(batch)
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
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
