"""One use of the library: Python arguments to a request, and its events to a result."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import msgspec

from lastword.core.errors import RequestError
from lastword.core.events import Event, Json, Text, Token
from lastword.core.fold import Choice, Fold, Result
from lastword.core.limits import RequestLimits
from lastword.core.request import Request
from lastword.core.spellings import advised, field_advice
from lastword.protocols import chat, completions
from lastword.protocols.chat.request import ChatRequest
from lastword.protocols.codec import Codec
from lastword.protocols.completions.request import CompletionRequest
from lastword.protocols.detections import with_detectors

PromptOrMessages: TypeAlias = str | Sequence[int] | Sequence[Any]
"""Text or token ids to continue, or Chat messages to answer."""
OnText: TypeAlias = Callable[[str], object] | None
OnToken: TypeAlias = Callable[[int], object] | None


@runtime_checkable
class _Pydantic(Protocol):
    """A pydantic model or its class, recognized without importing pydantic."""

    def model_json_schema(self) -> Json: ...

    def model_validate_json(self, text: str, /) -> Any: ...

    def model_dump(self) -> Any: ...


class Invocation:
    """Its options are read by the server's own codecs, so the two cannot differ."""

    def __init__(
        self,
        prompt: PromptOrMessages,
        options: Json,
        limits: RequestLimits,
        on_text: OnText = None,
        on_token: OnToken = None,
        *,
        live: bool = True,
    ) -> None:
        wanted = options.get("response_format")
        self._answer_type: Any = None if isinstance(wanted, dict) else wanted
        if self._answer_type is not None:
            named = {"name": "answer", "schema": _schema_of(self._answer_type)}
            options = options | {"response_format": {"type": "json_schema", "json_schema": named}}
        self.codec, request = _read(prompt, options)
        self.request = with_detectors(request).with_delivery(
            stream=live, token_ids=True, needs_token_ids=on_token is not None
        )
        limits.check(self.request)
        self.fold = Fold(self.request.choices)
        self._on_text = on_text
        self._on_token = on_token

    def add(self, batch: list[Event]) -> None:
        self.fold.add(batch)
        for event in batch:
            if self._on_text and isinstance(event, Text) and event.choice == 0:
                self._on_text(event.text)
            elif self._on_token and isinstance(event, Token) and event.choice == 0:
                self._on_token(event.id)

    def finish(self, result: Result) -> Result:
        if self._answer_type is None:
            return result
        choices = [self._parsed(choice) for choice in result.choices]
        return dataclasses.replace(
            result, parsed=choices[0].parsed, parse_error=choices[0].parse_error, choices=choices
        )

    def _parsed(self, choice: Choice) -> Choice:
        """One answer that a validator refuses must not lose the rest of a batch."""
        if not choice.ending.cause.finished or not choice.text:
            return choice
        try:
            if isinstance(self._answer_type, _Pydantic):
                value = self._answer_type.model_validate_json(choice.text)
            else:  # Unless it is lax, msgspec refuses 1e3 for an integer.
                value = msgspec.json.decode(choice.text, type=self._answer_type, strict=False)
        except (ValueError, msgspec.DecodeError) as error:
            return dataclasses.replace(choice, parse_error=error)
        return dataclasses.replace(choice, parsed=value)


def _schema_of(kind: Any) -> Json:
    if isinstance(kind, _Pydantic):
        return kind.model_json_schema()
    try:
        return msgspec.json.schema(kind)
    except TypeError as error:
        raise RequestError(f"response_format: {error}", "response_format") from None


def _read(prompt: PromptOrMessages, options: Json) -> tuple[Codec, Request]:
    if not isinstance(prompt, Collection) or isinstance(prompt, Mapping | bytes):
        kind = type(prompt).__name__
        raise RequestError(
            f"a prompt is text, token ids or a list of messages, not {kind}", "prompt"
        )
    is_raw = isinstance(prompt, str) or all(isinstance(item, int) for item in prompt)
    wire = CompletionRequest if is_raw else ChatRequest
    known = {*wire.__struct_fields__, "detectors"} - {"prompt", "messages"}
    if unknown := options.keys() - known:
        name = min(unknown)
        problem = f"{name} is not an option for {'text' if is_raw else 'messages'}"
        raise RequestError(advised(problem, field_advice(name, "chat")), name)
    codec = completions.CODEC if is_raw else chat.CODEC
    return codec, codec.read(as_body({**options, "prompt" if is_raw else "messages": prompt}))


def as_body(given: Json) -> Json:
    try:
        return msgspec.json.decode(msgspec.json.encode(given, enc_hook=_plain), type=Json)
    except (TypeError, UnicodeEncodeError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, str):  # Such as NumPy's, which is a subclass.
        return str(value)
    if not isinstance(value, _Pydantic):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.model_dump()
