"""Work on a body's JSON text before it is decoded. None of it loops over values in Python."""

import re
from typing import NamedTuple

_ESCAPED_BACKSLASH = b"\\\\"
_STAND_IN = b"\0"
"""It cannot be in JSON text, so it can take the place of an escaped backslash for a while."""
_LONE_SURROGATE = re.compile(
    rb"""\\u[dD](?:
        [89abAB] [0-9a-fA-F]{2} (?! \\u[dD][c-fC-F] )
      | [c-fC-F] [0-9a-fA-F]{2} (?<! \\u[dD][89abAB].. \\u.... )
    )""",
    re.VERBOSE,
)
_ESCAPE_OUTSIDE_A_PAIR = re.compile(rb"\\(?:(?!u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\))")
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b'"[{,'))
_SLICE = 1 << 16


class Punctuation(NamedTuple):
    brackets: int
    """Opening ones, of arrays and objects."""
    commas: int


def without_lone_surrogates(data: bytes) -> bytes:
    """Each becomes U+FFFD. JavaScript writes one when it has cut a string within an emoji."""
    if _STAND_IN in data:
        return data
    masked = data.replace(_ESCAPED_BACKSLASH, _STAND_IN)
    slices, start = [], 0
    while start < len(masked):  # In one piece, `sub` would hold 80 bytes for each match.
        edge = _ESCAPE_OUTSIDE_A_PAIR.search(masked, start + _SLICE)
        end = edge.start() if edge else len(masked)
        slices.append(_LONE_SURROGATE.sub("\ufffd".encode(), masked[start:end]))
        start = end
    return b"".join(slices).replace(_STAND_IN, _ESCAPED_BACKSLASH)


def punctuation(data: bytes, exact_above: int) -> Punctuation:
    """Counts what is outside strings. A count up to `exact_above` may include what is inside."""
    if max(rough := _counted(data)) <= exact_above:
        return rough
    unescaped = data.replace(_ESCAPED_BACKSLASH, b"").replace(b'\\"', b"")
    # Two quotes in a row leave what follows them on the same side, inside a string or outside.
    marks = unescaped.translate(None, _ALL_BUT_PUNCTUATION).replace(b'""', b"")
    outside, is_inside = [], False
    for start in range(0, len(marks), _SLICE):
        pieces = marks[start : start + _SLICE].split(b'"')
        outside.append(b"".join(pieces[1::2] if is_inside else pieces[::2]))
        is_inside ^= len(pieces) % 2 == 0
    return _counted(b"".join(outside))


def _counted(data: bytes) -> Punctuation:
    return Punctuation(data.count(b"[") + data.count(b"{"), data.count(b","))
