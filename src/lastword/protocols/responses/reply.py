"""A Responses reply."""

from collections.abc import Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Detections,
    End,
    Event,
    Failure,
    Json,
    Logprobs,
    Notice,
    Reasoning,
    ReasoningSignature,
    Refusal,
    Text,
    Usage,
)
from lastword.core.fold import Result
from lastword.core.request import Request
from lastword.protocols.chat.reply import logprobs_body
from lastword.protocols.codec import Frames, ending_body, frame
from lastword.protocols.detections import reply_fields
from lastword.protocols.responses import items
from lastword.protocols.responses.request import offered_tools

Running = TypeVar("Running", items.TextItem, items.RefusalItem, items.ReasoningItem)

UNFINISHED = ("queued", "in_progress")
_ECHOED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id", "reasoning"]),
    **dict.fromkeys(["temperature", "top_p", "top_logprobs", "user"]),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""Request fields that a response repeats, with their defaults."""


def _usage_body(usage: Usage) -> Json:
    cache = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": cache,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }


def _error_code(error: RequestError) -> str:
    if error.code == "context_length_exceeded":
        return error.code
    if error.status == 429:
        return "rate_limit_exceeded"
    return "server_error" if error.status >= 500 else "invalid_prompt"


def response_id(request: Request) -> str:
    return f"resp_{request.envelope.id}"


def _failed(error: RequestError) -> Json:
    return {"status": "failed", "error": {"code": _error_code(error), "message": error.message}}


def as_failed(response: Json, error: RequestError) -> Json:
    """For a response whose own writer could not end it."""
    ending = ending_body(Failure.of(error))
    return response | _failed(error) | {"output": [], "incomplete_details": None, "ending": ending}


def last_event(response: Json, sequence_number: int) -> bytes:
    """The protocol has no event for a cancelled response, so that ends as an incomplete one does."""
    status = response["status"]
    kind = "response.incomplete" if status == "cancelled" else f"response.{status}"
    return frame({"type": kind, "sequence_number": sequence_number, "response": response}, kind)


def stream_error(error: RequestError) -> bytes:
    """Ends one client's stream, and says nothing of the response. The SDK raises it."""
    fields = {"code": error.code, "message": error.message, "param": error.param}
    return frame({"type": "error", **fields, "error": fields}, "error")


class Writer:
    """Ids come from the request's, so a reply has the same ones however it is written."""

    def __init__(self, request: Request) -> None:
        self.restate(request)
        status = "queued" if request.delivery.background else "in_progress"
        self._state: Json = {"status": status, "error": None, "incomplete_details": None}
        self._usage = Usage()
        self._items: list[items.Item] = []
        self._open: items.Item | None = None
        self._logprobs: list[Json] = []
        self._frames = Frames()
        self._detections: list[Detections | Notice] = []
        self._sent = 0
        self._unenforced: tuple[str, ...] = ()

    @property
    def status(self) -> str:
        return str(self._state["status"])

    def restate(self, request: Request) -> None:
        """From now on, the response repeats the fields of this version of its request."""
        self._request = request
        self._tools = {
            offered.tool.name: offered for offered in offered_tools(request.envelope.origin.body)
        }

    def queued_response(self) -> Json:
        """The response as it was before any event."""
        return Writer(self._request).response()

    def response(self) -> Json:
        request, running = self._request, self.status in UNFINISHED
        body = request.envelope.origin.body
        return {
            "id": response_id(request),
            "object": "response",
            "created_at": request.envelope.created,
            "model": request.envelope.model,
            "background": request.delivery.background,
            **{
                key: default if body.get(key) is None else body[key]
                for key, default in _ECHOED.items()
            },
            **self._state,
            **reply_fields(self._detections),
            "output": [] if running else [item.body for item in self._items],
            "usage": None if running else _usage_body(self._usage),
        }

    def open(self) -> bytes:
        self._start()
        return self._frames.drain()

    def write(self, events: Iterable[Event]) -> bytes:
        self._start()
        if self._state["status"] == "queued":
            self._state["status"] = "in_progress"
            self._send_status()
        for event in events:
            if isinstance(event, Usage):
                self._usage = event
            elif self._state["status"] == "in_progress":
                self._write(event)
        return self._frames.drain()

    def close(self) -> bytes:
        return self._frames.drain() + last_event(self.response(), self._sent)

    def name_model(self, name: str) -> None:
        self._request = self._request.with_envelope(model=name)

    def keep_alive(self) -> bytes:
        """Some clients' idle timers count only real events."""
        self._start()
        if self.status in UNFINISHED:
            self._send_status()
        return self._frames.drain()

    def _send(self, kind: str, **fields: Any) -> None:
        kind = f"response.{kind}"
        self._frames.add({"type": kind, "sequence_number": self._sent, **fields}, kind)
        self._sent += 1

    def _start(self) -> None:
        if not self._sent:
            self._send("created", response=self.response())
            self._send_status()

    def _send_status(self) -> None:
        self._send(self.status, response=self.response())

    def _write(self, event: Event) -> None:
        if isinstance(event, Logprobs):
            self._logprobs += logprobs_body(list(event.entries))
            return
        if isinstance(event, Detections | Notice):
            self._detections.append(event)
            return
        logprobs, self._logprobs = self._logprobs, []
        match event:
            case Text():
                item = self._continue(items.TextItem)
                item.logprobs += logprobs
                item.grow(event.text, logprobs=logprobs)
            case Refusal():
                self._continue(items.RefusalItem).grow(event.text)
            case Reasoning():
                self._continue(items.ReasoningItem).grow(event.text)
            case ReasoningSignature():
                self._continue(items.ReasoningItem).signature = event
                self._close_item()
            case CallStart():
                tool = self._tools.get(event.name)
                if tool and tool.has_grammar:
                    self._unenforced = ("format",)
                self._begin(
                    items.CustomCallItem if tool and tool.custom else items.CallItem, event, tool
                )
            case CallArguments() if self._open:
                self._open.grow(event.text)
            case End():
                self._end(event)

    def _end(self, end: End) -> None:
        cause = end.ending.cause
        self._close_item("completed" if cause.finished else "incomplete")
        ending = replace(end.ending, unenforced=end.ending.unenforced + self._unenforced)
        self._state |= {"status": "completed", "ending": ending_body(ending)}
        if end.error:
            self._state |= _failed(end.error)
        elif cause is Cause.CANCELLED:
            self._state["status"] = "cancelled"
        elif not cause.finished:
            reason = "content_filter" if cause is Cause.GUARDRAIL else "max_output_tokens"
            self._state |= {"status": "incomplete", "incomplete_details": {"reason": reason}}

    def _continue(self, kind: type[Running]) -> Running:
        item: Running = self._open if isinstance(self._open, kind) else self._begin(kind)
        return item

    def _begin(self, kind: Any, *more: Any) -> Any:
        self._close_item()
        index = len(self._items)
        self._open = item = kind(self._send, index, f"{self._request.envelope.id}_{index}", *more)
        self._items.append(item)
        return item

    def _close_item(self, status: str = "completed") -> None:
        if self._open:
            self._open.close(status)
            self._open = None


def whole_reply(request: Request, result: Result) -> Json:
    writer = Writer(request)
    writer.write(result.replay())
    return writer.response()
