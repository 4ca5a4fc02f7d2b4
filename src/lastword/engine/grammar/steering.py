"""What to write when a JSON grammar refuses the token with which a model ended a value.

A model that wants `"Ada",⏎` has finished its string, and one that wants `36⏎` its number. If such a
token were simply struck out, the next likeliest could go on with the value: `"Ada Jr`, or `360`. So
the value is ended where the model ended it, and only the layout after it is the grammar's.
"""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

_PUNCTUATION = re.compile(r"""["'{}\[\]),:]""")
_OPEN_NUMBER = re.compile(
    rb"(?:\A|[:,] |[a-z_][:=]|[\[\n>])-?\d+(?P<fraction>\.\d+)?(?:[eE][+-]?\d+)?\Z"
)
_ENDERS = (",", "}", "]", ")")
_MOST_SHIFT = 9


def ends_number(piece: bytes, written: bytes) -> bool:
    """Whether a refused token came after the digits of a number, and has no more of them."""
    return bool(_OPEN_NUMBER.search(written)) and not piece[:1].isdigit()


def tokens_after_numbers(pieces: Sequence[bytes]) -> int:
    """A bit for each token, set if the token cannot go on with a number."""
    allowed = [piece[:1] not in b"0123456789.eE" for piece in pieces]
    return int.from_bytes(np.packbits(allowed, bitorder="little").tobytes(), "little")


def substitute(piece: bytes, written: bytes, accepts: Callable[[str], bool]) -> str | None:
    """Text to force in place of a refused token, or None to draw again.

    `written` is the end of the text so far, and `accepts` asks the grammar about what could follow.
    """
    text = piece.decode(errors="ignore")
    if kept := next(filter(accepts, _starts(text)), None):
        return kept
    if not ends_number(piece, written):
        return None
    if any(map(accepts, _ENDERS)):
        # A line break with no comma before it is how indented JSON closes an array or an object.
        return next(filter(accepts, "}]"), None) if text[:1] in ("\n", "\r") else None
    # The number is out of range, and was allowed only because an exponent or a further digit could
    # still bring it in. Left to itself, the model would add zeros for ever.
    repairs = [f"e-{shift}" for shift in range(1, _MOST_SHIFT + 1)]
    if (number := _OPEN_NUMBER.search(written)) and number["fraction"]:
        repairs.append("1")
    for repair in repairs:
        if enders := [ender for ender in _ENDERS if accepts(repair + ender)]:
            return repair + text[0] if text[:1] in enders else repair
    return None


def _starts(text: str) -> Iterator[str]:
    """The parts of a token that end in punctuation, longest first."""
    for mark in reversed(list(_PUNCTUATION.finditer(text))):
        if mark.end() < len(text):
            yield text[: mark.end()]
