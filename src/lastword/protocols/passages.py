"""Where a request's body holds text, so that a guard can read all of it and rewrite any of it.

Each protocol describes its body with a `BodyLayout`, which names what it knows. The default is to check:
a key that the layout does not name, or a value of a shape that it does not expect, is listed whole as
JSON. So a field that is new to us can reach an upstream, but not unread.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, TypeAlias

import msgspec

from lastword.core.events import Json

Path: TypeAlias = tuple[str | int, ...]
Detokenize: TypeAlias = Callable[[list[int]], str]

_KEYWORD = re.compile(r"[a-z_.]{1,40}")
_OTHER = "other"


class Part(NamedTuple):
    """One place in a body."""

    path: Path
    text: str
    stored: Callable[[str], Any] | None = str
    """Turns new text into the value for that place. If None, the text is a whole object member."""


@dataclass(frozen=True)
class Passage:
    """Parts that a model reads as one text."""

    SEPARATOR: ClassVar[str] = "\n"

    message: int
    field: str | None
    """As a detection names it. None for a message's own text."""
    parts: list[Part]
    is_json: bool = False

    @property
    def text(self) -> str:
        return self.SEPARATOR.join(part.text for part in self.parts)


class Skip(Enum):
    ALWAYS = auto()
    """A value that the protocol's reader has checked, or an opaque one such as a signature."""
    KEYWORD = auto()
    """One of the protocol's own words, such as a type. Anything else there is checked."""
    DATA_URL = auto()
    """Inline binary data. Any other URL is checked."""


@dataclass(frozen=True)
class Prose:
    """A string, or a list of them. A message's strings of one field are read together."""

    field: str | None = None


@dataclass(frozen=True)
class Data:
    """Any JSON value, with its keys and numbers. With `may_be_text`, a string holds JSON text."""

    field: str
    may_be_text: bool = False


@dataclass(frozen=True)
class Encoded:
    """A string that stands for prose. `read` gives that prose and its `stored`, or None."""

    field: str
    read: Callable[[str], tuple[str, Callable[[str], str]] | None]


@dataclass(frozen=True)
class Fields:
    """An object, or a list of them. A string may stand in an object's place."""

    known: Mapping[str, "BodyLayout"]
    string: Prose = Prose(_OTHER)


BodyLayout: TypeAlias = "Skip | Prose | Data | Encoded | Fields | Callable[[Any], BodyLayout]"
"""A function chooses the layout of an object by what it holds."""


def skipped(*names: str) -> dict[str, BodyLayout]:
    return dict.fromkeys(names, Skip.ALWAYS)


def passages_of(message: int, *values: tuple[Path, Any, BodyLayout]) -> Iterator[Passage]:
    """The passages of some values that belong to one message."""
    prose: dict[str | None, list[Part]] = {}
    for path, value, layout in values:
        for field, part, is_json in _parts(path, value, layout):
            if is_json:
                yield Passage(message, field, [part], is_json=True)
            elif part.text:
                prose.setdefault(field, []).append(part)
    yield from (Passage(message, field, parts) for field, parts in prose.items())


def rewritten(body: Mapping[str, Any], changes: Iterable[tuple[Part, str]]) -> Json:
    copy: Json = msgspec.json.decode(msgspec.json.encode(body))
    for part, text in changes:
        *steps, last = part.path
        holder: Any = copy
        for step in steps:
            holder = holder[step]
        if part.stored:
            holder[last] = part.stored(text)
        else:
            del holder[last]
            holder.update(msgspec.json.decode(text))
    return copy


def _parts(path: Path, value: Any, layout: BodyLayout) -> Iterator[tuple[str | None, Part, bool]]:
    """Each part with its field, and whether it is JSON."""
    if value is None or layout is Skip.ALWAYS:
        return
    if isinstance(layout, Data):
        is_text = layout.may_be_text and isinstance(value, str)
        yield layout.field, Part(path, value) if is_text else _as_json(path, value), True
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _parts((*path, index), item, layout)
    elif callable(layout):
        yield from _parts(path, value, layout(value))
    elif isinstance(value, str):
        yield from _string_parts(path, value, layout)
    elif isinstance(value, dict) and isinstance(layout, Fields):
        for key, item in value.items():
            if key in layout.known:
                yield from _parts((*path, key), item, layout.known[key])
            else:
                yield _OTHER, Part((*path, key), _encoded({key: item}), None), True
    elif not isinstance(value, bool):
        yield _OTHER, _as_json(path, value), True


def _string_parts(
    path: Path, text: str, layout: Skip | Prose | Encoded | Fields
) -> Iterator[tuple[str | None, Part, bool]]:
    match layout:
        case Prose(field) | Fields(string=Prose(field)):
            yield field, Part(path, text), False
        case Encoded(field, read):
            if decoded := read(text):
                yield field, Part(path, *decoded), False
        case Skip.KEYWORD if _KEYWORD.fullmatch(text):
            pass
        case Skip.DATA_URL if text.startswith("data:"):
            pass
        case _:
            yield _OTHER, Part(path, text), False


def _as_json(path: Path, value: Any) -> Part:
    return Part(path, _encoded(value), msgspec.json.decode)


def _encoded(value: Any) -> str:
    return msgspec.json.encode(value).decode()
