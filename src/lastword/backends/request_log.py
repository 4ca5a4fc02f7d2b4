"""What every request leaves behind, however it ends: its log lines, and a record for metrics."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from lastword import logs
from lastword.backends.model import Stream
from lastword.core.errors import RequestError
from lastword.core.events import (
    CallStart,
    Cause,
    Detections,
    End,
    Ending,
    Event,
    Reasoning,
    Text,
    Usage,
)
from lastword.core.request import Request


class RequestRecord:
    """A request's counts and causes. Observers must take no text from `request`."""

    def __init__(self, request: Request) -> None:
        self.usage = Usage()
        self.endings: list[Ending] = []
        self.detections: Counter[tuple[str, str]] = Counter()
        """By detector and side."""
        self.first_seconds: float | None = None
        self.status: int | None = None
        """That of its error."""
        self._error_fields: dict[str, Any] = {}
        self.request = request
        self._began = time.perf_counter()
        self._content_bytes = self._reasoning_bytes = 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def causes(self) -> list[Cause]:
        """One for each choice."""
        unfinished = self.request.choices - len(self.endings)
        their_cause = Cause.ERROR if self.status else Cause.CANCELLED
        return [ending.cause for ending in self.endings] + [their_cause] * unfinished

    def add(self, batch: list[Event]) -> None:
        for event in batch:
            if isinstance(event, Text):
                self._content_bytes += len(event.text.encode())
            elif isinstance(event, Usage):
                self.usage = event
            elif isinstance(event, Reasoning):
                self._reasoning_bytes += len(event.text.encode())
            elif isinstance(event, End):
                self.endings.append(event.ending)
                if event.error:
                    self.fail(event.error)
            elif isinstance(event, Detections):
                side = "output" if event.message_index is None else "input"
                self.detections.update((found.detector_id, side) for found in event.results)
        if self.first_seconds is None and any(
            isinstance(e, Text | Reasoning | CallStart) for e in batch
        ):
            self.first_seconds = self.seconds

    def fail(self, error: RequestError) -> None:
        self.status, self._error_fields = error.status, error_fields(error)

    def log(self, context: Mapping[str, Any]) -> None:
        request, usage = self.request, self.usage
        for why in dict.fromkeys(e.empty_because for e in self.endings if e.empty_because):
            logs.warning(
                "request generated tokens but no content", id=request.envelope.id, cause=why.value
            )
        closed = [e.reasoning_closed for e in self.endings if e.reasoning_closed is not None]
        reasoned = bool(closed or self._reasoning_bytes)
        logs.info(
            "request complete",
            id=request.envelope.id,
            cause=",".join(dict.fromkeys(self.causes)) or None,
            status=self.status,
            **self._error_fields,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens or None,
            completion_tokens=usage.completion_tokens,
            content_bytes=self._content_bytes,
            reasoning_tokens=usage.reasoning_tokens if reasoned else None,
            reasoning_bytes=self._reasoning_bytes if reasoned else None,
            reasoning_closed=bool(closed) and all(closed) if reasoned else None,
            constrained=True
            if request.generation.constraint or request.generation.tool_choice.forced
            else None,
            seconds=round(self.seconds, 3),
            **context,
        )


def error_fields(error: RequestError) -> dict[str, Any]:
    """Not its message, which may quote a prompt. Nor what another server said, which may too."""
    if error.downstream:
        return {}
    field = error.field_path or error.param
    return {"code": error.code, "field": field and field[:200]}


@contextmanager
def recorded(
    request: Request, *observers: Callable[[RequestRecord], None], **context: Any
) -> Iterator[RequestRecord]:
    """`context` is more fields for the log line."""
    record = RequestRecord(request)
    try:
        yield record
    except RequestError as error:
        record.fail(error)
        raise
    except Exception:
        record.status = 500
        raise
    finally:
        record.log(context)
        for observe in observers:
            observe(record)


async def logged(
    request: Request, stream: Stream, *observers: Callable[[RequestRecord], None], **context: Any
) -> Stream:
    with recorded(request, *observers, **context) as record:
        async with aclosing(stream):
            async for batch in stream:
                record.add(batch)
                yield batch
