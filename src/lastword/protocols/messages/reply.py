"""A Messages reply."""

from collections.abc import Iterable

from lastword.core.errors import RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Detections,
    End,
    Ending,
    Event,
    Extra,
    Failure,
    Json,
    Notice,
    Reasoning,
    ReasoningSignature,
    Refusal,
    Text,
    Usage,
)
from lastword.core.fold import Result
from lastword.core.request import Request, whole_object
from lastword.protocols.codec import Frames, frame, overlay
from lastword.protocols.detections import reply_fields
from lastword.protocols.messages.request import NAME

UNSIGNED = "unsigned"
"""A thinking block needs a signature, even where nothing will check it."""
OWN_REASONS = ("pause_turn", "compaction", "server_timeout", "schema_enforcement_failed")
"""Stop reasons that only this protocol can express."""
_IN_DELTA = ("stop_details", "container")
"""The message's fields that its last event has within `delta`. Others stand beside it."""
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_REASONS = {
    Cause.MAX_TOKENS: "max_tokens",
    Cause.CONTEXT_FULL: "model_context_window_exceeded",
    Cause.REPETITION: "max_tokens",
    Cause.GUARDRAIL: "refusal",
}


def error_body(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status) or ERROR_TYPES[500 if error.status >= 500 else 400]
    message = error.message
    if error.code == "context_length_exceeded" and "prompt is too long" not in message:
        message = f"prompt is too long: {message}"  # Clients go by these words.
    return {"type": "error", "error": {"type": kind, "message": message}}


def _usage_body(usage: Usage) -> Json:
    counts = {
        "input_tokens": max(
            0, usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens
        ),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
    return overlay(usage.details.get(NAME, {}), counts)


def _stop_fields(ending: Ending, *, called: bool) -> Json:
    reason = _REASONS.get(ending.cause)
    if ending.upstream_reason in OWN_REASONS:
        reason = ending.upstream_reason
    by_stop = ending.cause is Cause.STOP_SEQUENCE
    reason = reason or ("tool_use" if called else "stop_sequence" if by_stop else "end_turn")
    matched = ending.matched if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": matched, "ending": ending}


class Writer:
    """A block opens with its first real data. `content` is what the events add up to."""

    def __init__(self, request: Request) -> None:
        self.content: list[Json] = []
        self._request = request
        self._usage = Usage()
        self._extras: Json = {}
        self._next_call: Json = {}
        self._stop: Json = {}
        self._detections: list[Detections | Notice] = []
        self._frames = Frames()
        self._block: Json | None = None
        self._pieces: list[str] = []
        self._count = 0
        self._opened = self._failed = self._called = False

    def message(self) -> Json:
        return {
            **self._extras,
            **reply_fields(self._detections),
            "id": f"msg_{self._request.envelope.id}",
            "type": "message",
            "role": "assistant",
            "model": self._request.envelope.model,
            "content": self.content,
            **(self._stop or {"stop_reason": None, "stop_sequence": None}),
            "usage": _usage_body(self._usage),
        }

    def write(self, events: Iterable[Event]) -> bytes:
        for event in events:
            if isinstance(event, Usage):
                self._usage = event
            elif not self._failed:
                self._start()
                self._write(event)
        return self._frames.drain()

    def close(self) -> bytes:
        if not self._failed:
            beside = dict(self._extras)
            delta = {name: beside.pop(name) for name in _IN_DELTA if name in beside} | self._stop
            own = {"delta": delta, "usage": _usage_body(self._usage)}
            self._send("message_delta", **(beside | own | reply_fields(self._detections)))
            self._send("message_stop")
        return self._frames.drain()

    def name_model(self, name: str) -> None:
        self._request = self._request.with_envelope(model=name)

    def keep_alive(self) -> bytes:
        return frame({"type": "ping"}, "ping")

    def _send(self, kind: str, /, **fields: object) -> None:
        self._frames.add({"type": kind, **fields}, kind)

    def _start(self) -> None:
        if not self._opened:
            self._opened = True
            self._send("message_start", message=self.message())

    def _write(self, event: Event) -> None:
        match event:
            case Text() | Refusal():
                self._continue({"type": "text", "text": ""})
                self._grow(event.text, type="text_delta", text=event.text)
            case Reasoning():
                self._continue({"type": "thinking", "thinking": "", "signature": ""})
                if self._request.generation.show_reasoning:
                    self._grow(event.text, type="thinking_delta", thinking=event.text)
            case ReasoningSignature(redacted=True):
                self._open({"type": "redacted_thinking", "data": event.signature})
            case ReasoningSignature():
                self._continue({"type": "thinking", "thinking": "", "signature": ""})
                self._close_block(event.signature)
            case CallStart():
                self._called = True
                block = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
                self._open(block | self._next_call)
                self._next_call = {}
            case CallArguments():
                self._grow(event.text, type="input_json_delta", partial_json=event.text)
            case Detections() | Notice():
                self._detections.append(event)
            case Extra() if event.protocol == NAME:
                self._extra(event)
            case End(ending=Failure(error=error)):
                self._failed = True
                self._frames.add(error_body(error), "error")
            case End():
                self._close_block()
                self._stop = _stop_fields(event.ending, called=self._called)

    def _extra(self, event: Extra) -> None:
        if event.place == "reply":
            self._extras |= event.fields
        elif event.place == "call":
            self._next_call = event.fields
        elif event.place == "block":
            self._open(dict(event.fields))
        else:
            block = self._continue({"type": "text", "text": ""})
            block.setdefault("citations", []).append(event.fields.get("citation"))
            self._grow("", **event.fields)

    def _continue(self, block: Json) -> Json:
        if not self._block or self._block["type"] != block["type"]:
            self._open(block)
            return block
        return self._block

    def _open(self, block: Json) -> None:
        self._close_block()
        self._block = block
        self._send("content_block_start", index=self._count, content_block=block)

    def _grow(self, piece: str, /, **delta: object) -> None:
        self._pieces.append(piece)
        self._send("content_block_delta", index=self._count, delta=delta)

    def _close_block(self, signature: str = UNSIGNED) -> None:
        if not (block := self._block):
            return
        whole = "".join(self._pieces)
        if block["type"] == "thinking":
            self._grow("", type="signature_delta", signature=signature)
            block = block | {"thinking": whole, "signature": signature}
        elif block["type"] == "tool_use":
            block = block | {"input": whole_object(whole)}
        elif whole:
            block = block | {"text": whole}
        if block.get("input", {}) is not None:  # A cut call has no object to give.
            self.content.append(block)
        self._send("content_block_stop", index=self._count)
        self._block, self._pieces, self._count = None, [], self._count + 1


def whole_reply(request: Request, result: Result) -> Json:
    writer = Writer(request)
    writer.write(result.replay())
    return writer.message()
