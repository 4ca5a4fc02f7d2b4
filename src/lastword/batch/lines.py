"""A batch's input: a request on each line. A line that is no request spoils no other."""

import codecs
import hashlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import msgspec

from lastword.core.errors import LastwordError, RequestError
from lastword.core.events import Json
from lastword.protocols.codec import convert, decode_body
from lastword.server.limits import Limits

_LONGEST_LINE = Limits().body_bytes
_DELIVERY_FIELDS = ("stream", "stream_options", "background")
"""They cannot change a reply, and a batch wants each one whole."""


class _Wire(msgspec.Struct):
    custom_id: str | int
    url: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
        "/v1/rerank",
    ]
    body: Json
    method: Literal["POST", "post"] | None = None


class Line(NamedTuple):
    number: int
    custom_id: str | int
    url: str
    body: Json

    def digest(self, salt: str) -> str:
        """The same wherever the line stands in its file, and however its JSON is spaced."""
        facts = msgspec.json.encode([salt, self.custom_id, self.url, self.body])
        return hashlib.sha256(facts).hexdigest()[:32]


class BadLine(NamedTuple):
    number: int
    custom_id: str | int | None
    code: str
    problem: str


def read_lines(path: Path) -> Iterator[Line | BadLine]:
    """Blank lines are skipped. Only one line is in memory at a time."""
    with path.open("rb") as file:
        if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise LastwordError(f"{path} is in UTF-16: save it as UTF-8")
        for number in count(1):
            if not (data := file.readline(_LONGEST_LINE + 1)):
                return
            if len(data) > _LONGEST_LINE:
                _skip_rest_of_line(file, data)
                problem = f"it is longer than the limit of {_LONGEST_LINE} bytes"
                yield BadLine(number, None, "line_too_long", problem)
            elif data := data.removeprefix(codecs.BOM_UTF8).strip():
                yield _parsed(number, data)


def _skip_rest_of_line(file: BinaryIO, data: bytes) -> None:
    while data and not data.endswith(b"\n"):
        data = file.readline(1 << 20)


def _parsed(number: int, data: bytes) -> Line | BadLine:
    try:
        fields = decode_body(data)
    except RequestError as error:
        return BadLine(number, None, "invalid_json", error.message.replace("the body", "it", 1))
    try:
        wire = convert(fields, _Wire)
    except RequestError as error:
        given_id = fields.get("custom_id")
        custom_id = given_id if isinstance(given_id, str | int) else None
        return BadLine(number, custom_id, "invalid_request", error.message)
    body = {name: value for name, value in wire.body.items() if name not in _DELIVERY_FIELDS}
    return Line(number, wire.custom_id, wire.url, body)
