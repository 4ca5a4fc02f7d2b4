"""Server-sent events, read as the standard and servers' real habits require."""

import codecs
import json
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import msgspec

from lastword.core.errors import RequestError

DONE = object()

_decode = msgspec.json.Decoder().decode
_ONE_EVENT = re.compile(rb"data: \{.*\}\n\n")
_KEEP_ALIVES = (b"ping", b"heartbeat", b"keepalive", b"keep-alive")
_SURROGATE = re.compile("[\ud800-\udfff]")


class EventReader:
    """Bytes in, each event's JSON value (or `DONE`) out. A body that is one JSON value also reads."""

    def __init__(self, limit: int) -> None:
        self.joiner = CharacterJoiner()
        self._limit = limit
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._size = 0
        self._name = b""
        """That of the event being read."""
        self._after_cr = False
        self._has_begun = False
        self._is_one_value = False
        """The body is plain JSON, with no events."""
        self._is_between_events = False

    def feed(self, chunk: bytes) -> Iterable[Any]:
        """Nearly every read is exactly one plain event, which needs no splitting into lines."""
        if self._is_between_events and len(chunk) <= self._limit and _ONE_EVENT.fullmatch(chunk):
            try:
                return (_decode(chunk[6:]),)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                pass
        return self._lines(chunk)

    def _lines(self, chunk: bytes) -> Iterator[Any]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            self._count(line)
            if self._line:
                self._line.append(line)
                line, self._line = b"".join(self._line), []
            if (value := self._take(line)) is not None:
                yield value
        if rest:
            self._count(rest)
            self._line.append(rest)
        pending = self._line or self._data or self._name or self._after_cr or self.joiner.holding
        self._is_between_events = self._has_begun and not (pending or self._is_one_value)

    def close(self) -> Iterator[Any]:
        """The last event often lacks its blank line."""
        self._after_cr = False
        yield from self.feed(b"\n")
        self._is_one_value = False
        yield from self.feed(b"\n")

    def _count(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > self._limit:
            message = f"the upstream sent an event larger than the limit of {self._limit} bytes"
            raise RequestError(message, status=502)

    def _take(self, line: bytes) -> Any:
        if not self._has_begun and (line := line.removeprefix(codecs.BOM_UTF8)).strip():
            self._has_begun, self._is_one_value = True, line.lstrip().startswith(b"{")
        if self._is_one_value:
            self._data.append(line)
        elif line.startswith(b"data:"):
            data = line[5:].strip()
            # An event's first line is nearly always whole. Some servers send no blank line after it.
            if not self._data and (value := self._parse(data, maybe_partial=True)) is not None:
                return value
            if self._name in _KEEP_ALIVES:
                self._name = b""
            else:
                self._data.append(data)
        elif line.startswith(b"error:"):
            return {"error": self._parse(line[6:])}
        elif line.startswith(b"event:"):
            self._name = line[6:].strip()
        elif not line:
            value = self._parse(b"\n".join(self._data))
            self._data, self._name, self._size = [], b"", 0
            return value
        if not self._data:
            self._size = 0
        return None

    def _parse(self, data: bytes, *, maybe_partial: bool = False) -> Any:
        if data == b"[DONE]":
            return DONE
        is_error = self._name == b"error"
        # An event with a name of its own and no object in it is no part of a reply.
        is_aside = self._name not in (b"", b"message", b"error") and not data.startswith(b"{")
        if not data or is_aside or self._name in _KEEP_ALIVES:
            return None
        try:
            value = self.joiner.mend(_decode(data)) if self.joiner.holding else _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            try:  # Half a character, or a number such as -Infinity.
                text = data.decode(errors="surrogateescape")
                value = self.joiner.mend(
                    json.loads(text, parse_constant=lambda _: -9999.0, strict=False)
                )
            except (ValueError, RecursionError):
                if maybe_partial:
                    return None
                if not is_error:
                    raise RequestError(
                        "the upstream sent an event that is not JSON", status=502
                    ) from None
                value = data.decode(errors="replace")
        self._size, self._name = 0, b""
        if is_error and not (isinstance(value, dict) and value.get("error")):
            return {"error": value}
        return value


class CharacterJoiner:
    """Rejoins a character whose halves came in different events, as surrogates or as raw bytes."""

    def __init__(self) -> None:
        self.holding: dict[tuple[Hashable, ...], str] = {}
        """The unfinished end of each string, by its place in the event."""

    def mend(self, value: Any, place: tuple[Hashable, ...] = ()) -> Any:
        if isinstance(value, dict):
            return {_whole(key): self.mend(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list):
            indexes = (item.get("index") if isinstance(item, dict) else None for item in value)
            return [
                self.mend(item, (*place, str(i or 0)))
                for item, i in zip(value, indexes, strict=True)
            ]
        if not isinstance(value, str):
            return value
        if "logprobs" in place:
            return _whole(value)
        text = self.holding.pop(place, "") + value
        if not _SURROGATE.search(text):
            return text
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if "\ud800" <= text[-1] <= "\udbff":
            text, self.holding[place] = text[:-1], text[-1]
        data = re.sub("[\ud800-\udc7f\udd00-\udfff]", "\ufffd", text).encode(
            errors="surrogateescape"
        )
        text, used = codecs.utf_8_decode(data, "replace", place in self.holding)
        if used < len(data):
            self.holding[place] = data[used:].decode(errors="surrogateescape")
        return text

    def unfinished_text(self, choice: int) -> bool:
        """Whether a choice's answer stopped inside a character."""
        places = [("choices", str(choice), "delta", "content"), ("choices", str(choice), "text")]
        return any(self.holding.pop(place, None) for place in (*places, ("delta", "text")))


def _whole(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)
