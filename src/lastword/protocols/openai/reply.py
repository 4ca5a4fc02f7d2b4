"""What Chat and Completions replies share, streamed and whole."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable

from lastword.core.errors import RequestError
from lastword.core.events import (
    CallStart,
    Cause,
    Detections,
    End,
    Ending,
    Event,
    Extra,
    Failure,
    Json,
    Logprobs,
    Notice,
    TokenLogprob,
    Usage,
)
from lastword.core.fold import Choice, Result
from lastword.core.request import Request
from lastword.protocols.codec import frame, overlay
from lastword.protocols.detections import reply_fields
from lastword.protocols.openai.fragments import merged

FAMILY = "openai"
"""Chat and Completions carry the same usage and the same extra fields."""
DONE = b"data: [DONE]\n\n"

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, kind)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def usage_body(usage: Usage) -> Json:
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    return overlay(usage.details[FAMILY], counts) if FAMILY in usage.details else counts


def finish_fields(request: Request, ending: Ending, *, called: bool) -> Json:
    if ending.cause.is_cut:
        reason = "length"  # Also after a call: a client runs any call that is reported as finished.
    elif ending.cause is Cause.GUARDRAIL:
        reason = "content_filter"
    elif called:
        reason = "function_call" if request.delivery.as_function_call else "tool_calls"
    else:
        reason = "stop"
    return {"finish_reason": reason, "stop_reason": ending.matched, "ending": ending}


def envelope(request: Request, prefix: str, kind: str) -> Json:
    identity = f"{prefix}-{request.envelope.id}"
    return {
        "id": identity,
        "object": kind,
        "created": request.envelope.created,
        "model": request.envelope.model,
    }


def extras(choice: Choice, place: str, call_index: int | None = None) -> Json:
    """Streamed fields, added up. Those of the message come in pieces; others come again whole."""
    fragments = [
        event.fields
        for event in choice.events
        if isinstance(event, Extra)
        and (event.protocol, event.place, event.call_index) == (FAMILY, place, call_index)
    ]
    if fragments and place == "message":
        whole: Json = merged(fragments)
        return whole
    fields: Json = {}
    for key, value in (item for fragment in fragments for item in fragment.items()):
        if place == "choice" and isinstance(value, list) and isinstance(fields.get(key), list):
            fields[key] += value
        else:
            fields[key] = copy.copy(value)
    return fields


def whole_reply(request: Request, head: Json, result: Result, bodies: Iterable[Json]) -> Json:
    choices = [
        extras(choice, "choice")
        | {"index": index, **body}
        | finish_fields(request, choice.ending, called=bool(choice.tool_calls))
        for index, (choice, body) in enumerate(zip(result.choices, bodies, strict=True))
    ]
    found = reply_fields(event for choice in result.choices for event in choice.events)
    return (
        extras(result, "reply")
        | head
        | found
        | {"choices": choices, "usage": usage_body(result.usage)}
    )


class ChunkWriter(ABC):
    """The order of a stream: for each choice its text and then its finish; usage; `[DONE]`."""

    def __init__(self, request: Request, head: Json) -> None:
        self._request = request
        self._head = head
        self._once: Json = {}
        """An upstream's large fields of the whole reply, which go on the next chunk alone."""
        self._usage = Usage()
        self._logprobs: dict[int, list[TokenLogprob]] = {}
        self._called: set[int] = set()
        self._detections: list[Detections | Notice] = []
        """They go out with the next chunk."""
        self._opened = self._failed = False

    @abstractmethod
    def _opening(self) -> Json | None:
        """The body of each choice's first chunk, if it needs one."""

    @abstractmethod
    def _body(self, event: Event) -> Json | None:
        """The part of a chunk that carries an event."""

    @abstractmethod
    def _empty(self) -> Json: ...

    @abstractmethod
    def _logprobs_body(self, choice: int, entries: list[TokenLogprob]) -> Json: ...

    def write(self, events: Iterable[Event]) -> bytes:
        frames = []
        for event in events:
            if isinstance(event, Usage):
                self._usage = event
                continue
            if self._failed:
                continue
            if not self._opened:
                frames += self._open()
            body = self._body(event)
            frames.append(self._other(event) if body is None else self._chunk(event.choice, body))
            if type(event) is CallStart:
                self._called.add(event.choice)
        return b"".join(frames)

    def _open(self) -> list[bytes]:
        self._opened = True
        opening = self._opening()
        return (
            [self._chunk(index, opening) for index in range(self._request.choices)]
            if opening
            else []
        )

    def _other(self, event: Event) -> bytes:
        """An event that is no part of the message itself."""
        match event:
            case End(ending=Failure(error=error)):
                self._failed = True
                return self._error(error)
            case End():
                finish = finish_fields(
                    self._request, event.ending, called=event.choice in self._called
                )
                return self._chunk(event.choice, self._empty() | finish)
            case Logprobs():
                self._logprobs.setdefault(event.choice, []).extend(event.entries)
            case Detections() | Notice():
                self._detections.append(event)
            case Extra(place="choice") if event.protocol == FAMILY:
                return self._chunk(event.choice, event.fields | self._empty())
            case Extra(place="reply") if event.protocol == FAMILY:
                for key, value in event.fields.items():  # Only what is small goes on every chunk.
                    (self._once if isinstance(value, list | dict) else self._head)[key] = value
        return b""

    def close(self) -> bytes:
        last = self._closing_fields()
        if self._failed or not last:
            return DONE
        return frame(self._head | {"choices": [], **last}) + DONE

    def name_model(self, name: str) -> None:
        self._head["model"] = name

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def _closing_fields(self) -> Json:
        """Those of a last chunk that has no choices, if there is need for one."""
        if not self._request.delivery.final_usage:
            return self._once
        return self._once | {"usage": usage_body(self._usage)}

    def _detection_fields(self, events: list[Detections | Notice]) -> Json:
        return reply_fields(events)

    def _error(self, error: RequestError) -> bytes:
        return frame(error_body(error))

    def _chunk(self, index: int, body: Json) -> bytes:
        entries = self._logprobs.pop(index, None)
        logprobs = self._logprobs_body(index, entries) if entries else None
        choice = {"index": index, "logprobs": logprobs, "finish_reason": None, **body}
        chunk = {**self._head, "choices": (choice,)}
        if self._once:
            chunk, self._once = chunk | self._once, {}
        if self._detections:
            chunk |= self._detection_fields(self._detections)
            self._detections.clear()
        if self._request.delivery.running_usage:
            chunk["usage"] = usage_body(self._usage)
        return frame(chunk)
