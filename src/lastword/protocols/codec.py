"""What every protocol provides, and the JSON plumbing that they share."""

import codecs
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, TypeVar

import msgspec
from msgspec import Meta

from lastword.core.errors import LastwordError, RequestError
from lastword.core.events import Ending, Event, Json
from lastword.core.fold import Result
from lastword.core.request import Request
from lastword.protocols.json_text import without_lone_surrogates
from lastword.protocols.passages import Detokenize, Passage
from lastword.settings import in_words

T = TypeVar("T")

Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=100)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TopK = Annotated[int, Meta(ge=-1, le=2**31)]

encode = msgspec.json.Encoder().encode


class Writer(Protocol):
    """Writes one reply as server-sent events."""

    def write(self, events: Iterable[Event]) -> bytes:
        """The first call also opens the stream. After an error, all calls give nothing."""

    def close(self) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def name_model(self, name: str) -> None:
        """Before any event: the model that writes the reply, which may not be the one asked for."""


@dataclass(frozen=True)
class Reader:
    read: Callable[[Json], Request]
    passages: Callable[[Mapping[str, Any], Detokenize], Iterable[Passage]]
    """All the text in a body that `read` has accepted."""


@dataclass(frozen=True)
class Codec(Reader):
    writer: Callable[[Request], Writer]
    reply: Callable[[Request, Result], Json]
    error: Callable[[RequestError], Json]
    refuses_in_stream: Callable[[RequestError], bool] = lambda _: False
    """Whether this protocol's clients look for an error inside the stream, not in the HTTP status."""


def decode_body(data: bytes) -> Json:
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return msgspec.json.decode(data, type=Json)
        except msgspec.DecodeError:
            return msgspec.json.decode(without_lone_surrogates(data), type=Json)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body is not a JSON object: {error}", code="invalid_json") from None


def convert(value: Any, kind: type[T], param: str = "") -> T:
    """Check a value's shape. The error names the field, under `param` if that is given."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        path = (param + place.rpartition("`$")[2].rstrip("`")).lstrip(".")
        missing = re.search(r"missing required field `(\w+)`", problem)
        name = re.split(r"[.\[]", path)[0] or (missing and missing[1])
        message = f"{path}: {problem}" if path else problem
        raise RequestError(message, name, field_path=path) from None


def checked(value: Any, kind: type[T], key: str = "") -> T:
    """The same for an operator's settings."""
    try:
        return convert(value, kind, key)
    except RequestError as error:
        raise LastwordError(f"in the settings, {in_words(error.message)}") from None


def stops(value: str | list[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, [value] if isinstance(value, str) else value or ()))


def effort_fields(effort: str | None) -> Json:
    return {"thinking": effort and effort != "none", "reasoning_effort": effort}


def overlay(base: Json, top: Json) -> Json:
    """`top` over `base`, also within the objects that they hold."""
    nested = {
        key: base[key] | value
        for key, value in top.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | top | nested


def ending_body(ending: Ending) -> Json:
    """A failure's error has its own place in each protocol, so it is left out here."""
    body: Json = msgspec.to_builtins(ending, enc_hook=lambda _: None)
    body.pop("error", None)
    return body


class Frames:
    """Named server-sent events that wait to be written together."""

    def __init__(self) -> None:
        self._frames: list[bytes] = []

    def add(self, data: Json, event: str) -> None:
        self._frames.append(frame(data, event))

    def drain(self) -> bytes:
        data = b"".join(self._frames)
        self._frames.clear()
        return data


def frame(data: Any, event: str | None = None) -> bytes:
    """One server-sent event."""
    line = b"data: %s\n\n" % encode(data)
    return b"event: %s\n%s" % (event.encode(), line) if event else line
