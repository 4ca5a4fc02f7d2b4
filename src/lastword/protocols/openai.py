"""What OpenAI's Chat and Completions protocols share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.events import (
    CallStart,
    Cause,
    Detections,
    End,
    Ending,
    Event,
    Extra,
    Json,
    Logprobs,
    TokenLogprob,
    Usage,
)
from lastword.core.fold import Choice, Result
from lastword.core.request import Constraint, Origin, Request, Sampling
from lastword.protocols.codec import (
    Count,
    Fraction,
    Positive,
    Temperature,
    TopK,
    frame,
    overlay,
    stops,
)
from lastword.protocols.detections import reply_fields

Penalty = Annotated[float, Meta(ge=-2, le=2)]
FAMILY = "openai"
"""Chat and Completions carry the same usage and the same extra fields."""
DONE = b"data: [DONE]\n\n"

_FOREIGN = {
    # Other servers' fields that change a reply, with the value at which they do nothing.
    "best_of": 1,
    "suffix": "",
    "use_beam_search": False,
    "length_penalty": 1,
    "typical_p": 1,
    "mirostat": 0,
    "repeat_penalty": 1,
    "skip_special_tokens": True,
    "modalities": ["text"],
    **dict.fromkeys(["audio", "web_search_options", "functions", "function_call", "documents"]),
    **dict.fromkeys(
        ["chat_template", "truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"]
    ),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"]),
    **dict.fromkeys(["grammar", "json_schema", "bad_words", "allowed_token_ids", "n_predict"]),
    "reasoning_budget_message": "",
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class _StructuredOutputs(Struct):
    json: Json | str | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Options(Struct, kw_only=True):
    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count | None = None
    n: Positive | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Count] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    echo: bool | None = None

    def request(self, origin: Origin, foreign: Sequence[str] = (), **fields: Any) -> Request:
        body = origin.body
        usage = self.stream_options or _StreamOptions()
        limit = self.max_completion_tokens
        changing = [name for name in body if name in _FOREIGN and body[name] not in (None, [])]
        return Request(
            origin=origin,
            model=self.model or "",
            max_tokens=self.max_tokens if limit is None else limit,
            min_tokens=self.min_tokens or 0,
            n=self.n or 1,
            stop=stops(self.stop),
            stop_token_ids=tuple(self.stop_token_ids or ()),
            include_stop=bool(self.include_stop_str_in_output),
            ignore_eos=bool(self.ignore_eos),
            stream=bool(self.stream),
            final_usage=bool(usage.include_usage),
            running_usage=bool(usage.include_usage and usage.continuous_usage_stats),
            sampling=Sampling(*(getattr(self, name) for name in Sampling.__struct_fields__)),
            constraint=self._constraint(),
            foreign=(*foreign, *(name for name in changing if body[name] != _FOREIGN[name])),
            **fields,
        )

    def _constraint(self) -> Constraint | None:
        found = _structured(self.structured_outputs) if self.structured_outputs else []
        if (format_ := self.response_format) and format_.type != "text":
            found.append(schema_constraint(format_.type, format_.json_schema, "response_format"))
        if len(found) > 1:
            message = "give only one of response_format and the kinds of structured_outputs"
            raise RequestError(message, "structured_outputs")
        return found[0] if found else None


def schema_constraint(kind: str, named: NamedSchema | None, param: str) -> Constraint:
    if kind == "json_object":
        return Constraint("json", {"type": "object"}, param=param)
    if named is None or named.schema is None:
        raise RequestError(f"{param} of type json_schema needs a schema", param)
    return Constraint("json", named.schema, bool(named.strict), param)


def _structured(outputs: _StructuredOutputs) -> list[Constraint]:
    param, schema = "structured_outputs", outputs.json
    try:
        schema = msgspec.json.decode(schema) if isinstance(schema, str) else schema
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"{param}.json is not JSON: {error}", param) from None
    options = [
        Constraint("json", schema, param=param),
        Constraint("json", {"type": "object"} if outputs.json_object else None, param=param),
        Constraint("regex", outputs.regex, param=param),
        Constraint("choice", outputs.choice, param=param),
        Constraint("grammar", outputs.grammar, param=param),
    ]
    if not (found := [option for option in options if option.source is not None]):
        raise RequestError(f"{param} needs json, json_object, regex, choice or grammar", param)
    return found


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


def finish_fields(ending: Ending, *, called: bool) -> Json:
    if ending.cause.at_limit:
        reason = "length"  # Also after a call: a client runs any call that is reported as finished.
    elif ending.cause is Cause.GUARDRAIL:
        reason = "content_filter"
    else:
        reason = "tool_calls" if called else "stop"
    return {"finish_reason": reason, "stop_reason": ending.matched, "ending": ending}


def envelope(request: Request, prefix: str, kind: str) -> Json:
    identity = f"{prefix}-{request.id}"
    return {"id": identity, "object": kind, "created": request.created, "model": request.model}


def extras(choice: Choice, place: str) -> Json:
    """Streamed fields, added up as clients add them: within a choice, texts and lists grow."""
    fields: Json = {}
    for event in choice.events:
        if isinstance(event, Extra) and (event.protocol, event.place) == (FAMILY, place):
            for key, value in event.fields.items():
                grows = isinstance(value, list) or (place == "message" and isinstance(value, str))
                if grows and place != "reply" and type(fields.get(key)) is type(value):
                    fields[key] += value
                else:
                    fields[key] = copy.copy(value)
    return fields


def whole_reply(head: Json, result: Result, bodies: Iterable[Json]) -> Json:
    choices = [
        extras(choice, "choice")
        | {"index": index, **body, **finish_fields(choice.ending, called=bool(choice.tool_calls))}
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

    _empty_detections = False

    def __init__(self, request: Request, head: Json) -> None:
        self._request = request
        self._head = head
        self._once: Json = {}
        self._usage = Usage()
        self._logprobs: dict[int, list[TokenLogprob]] = {}
        self._called: set[int] = set()
        self._detections: list[Detections] = []
        self._last_detections: list[Detections] = []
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
            elif not self._failed:
                if not self._opened:
                    self._opened = True
                    if opening := self._opening():
                        frames += [self._chunk(i, opening) for i in range(self._request.choices)]
                body = self._body(event)
                frames.append(
                    self._other(event) if body is None else self._chunk(event.choice, body)
                )
                if type(event) is CallStart:
                    self._called.add(event.choice)
        return b"".join(frames)

    def _other(self, event: Event) -> bytes:
        """An event that is no part of the message itself."""
        match event:
            case End(error=RequestError() as error):
                self._failed = True
                return self._error(error)
            case End():
                finish = finish_fields(event.ending, called=event.choice in self._called)
                return self._chunk(event.choice, self._empty() | finish)
            case Logprobs():
                self._logprobs.setdefault(event.choice, []).extend(event.entries)
            case Detections():
                self._note(event)
            case Extra(place="choice") if event.protocol == FAMILY:
                return self._chunk(event.choice, event.fields | self._empty())
            case Extra(place="reply") if event.protocol == FAMILY:
                for key, value in event.fields.items():  # Only what is small goes on every chunk.
                    (self._once if isinstance(value, list | dict) else self._head)[key] = value
        return b""

    def close(self) -> bytes:
        last = self._once | reply_fields(self._last_detections, keep_empty=True)
        if self._request.final_usage:
            last["usage"] = usage_body(self._usage)
        return (
            frame(self._head | {"choices": [], **last}) + DONE
            if last and not self._failed
            else DONE
        )

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def _note(self, event: Detections) -> None:
        """They go out with the next chunk."""
        self._detections.append(event)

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
            chunk |= reply_fields(self._detections, keep_empty=self._empty_detections)
            self._detections.clear()
        if self._request.running_usage:
            chunk["usage"] = usage_body(self._usage)
        return frame(chunk)
