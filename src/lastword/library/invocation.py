"""One library call: Python arguments to a request, and its events to a result."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import msgspec

from lastword.core.errors import RequestError
from lastword.core.events import Event, Json, Text, Token
from lastword.core.fold import Choice, Fold, Result
from lastword.core.limits import Limits
from lastword.core.request import Request
from lastword.protocols import chat, completions
from lastword.protocols.detections import with_detectors

Input: TypeAlias = str | Sequence[int] | Sequence[Any]
"""Text or token ids to continue, or Chat messages to answer."""
OnText: TypeAlias = Callable[[str], object] | None
OnToken: TypeAlias = Callable[[int], object] | None


class Call:
    """Its options are read by the server's own codecs, so the two cannot differ."""

    def __init__(
        self,
        prompt: Input,
        options: Json,
        limits: Limits,
        on_text: OnText = None,
        on_token: OnToken = None,
        *,
        live: bool = True,
    ) -> None:
        body = dict(options)
        self._type: Any = body.get("response_format")
        if self._type is None or isinstance(self._type, dict):
            self._type = None
        else:
            named = {"name": "answer", "schema": _schema_of(self._type)}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        request = with_detectors(_read(prompt, body))
        self.request = msgspec.structs.replace(request, token_ids=True, stream=live)
        if on_token:  # Then ids are not merely nice to have, and a guard that hides must refuse.
            request.origin.body["return_token_ids"] = True
        limits.check(self.request)
        self.fold = Fold(self.request.choices)
        self._on_text, self._on_token = on_text, on_token

    def add(self, batch: list[Event]) -> None:
        self.fold.add(batch)
        for event in batch:
            if self._on_text and isinstance(event, Text) and not event.choice:
                self._on_text(event.text)
            elif self._on_token and isinstance(event, Token) and not event.choice:
                self._on_token(event.id)

    def finish(self, result: Result) -> Result:
        if self._type is None:
            return result
        first, *_ = choices = list(map(self._parse, result.choices))
        return dataclasses.replace(
            result, parsed=first.parsed, parse_error=first.parse_error, choices=choices
        )

    def _parse(self, choice: Choice) -> Choice:
        """One answer that a validator refuses must not lose the rest of a batch."""
        if not choice.ending.cause.finished or not choice.text:
            return choice
        parse = getattr(
            self._type,
            "model_validate_json",
            partial(msgspec.json.decode, type=self._type, strict=False),
        )
        try:
            return dataclasses.replace(choice, parsed=parse(choice.text))
        except (ValueError, msgspec.DecodeError) as error:
            return dataclasses.replace(choice, parse_error=error)


def _schema_of(kind: Any) -> Json:
    if hasattr(kind, "model_json_schema"):
        return dict(kind.model_json_schema())
    try:
        return msgspec.json.schema(kind)
    except TypeError as error:
        raise RequestError(f"response_format: {error}", "response_format") from None


def _read(prompt: Input, options: Json) -> Request:
    raw = isinstance(prompt, str) or all(isinstance(item, int) for item in prompt)
    wire = completions.CompletionRequest if raw else chat.ChatRequest
    for name in options.keys() - {*wire.__struct_fields__, "detectors"} | options.keys() & {
        "prompt",
        "messages",
    }:
        raise RequestError(f"{name} is not an option for {'text' if raw else 'messages'}", name)
    try:
        given = {**options, "prompt" if raw else "messages": prompt}
        body = msgspec.json.decode(msgspec.json.encode(given, enc_hook=_plain))
    except (TypeError, UnicodeEncodeError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None
    return completions.read(body) if raw else chat.read(body)


def _plain(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.model_dump()
