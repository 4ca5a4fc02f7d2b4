"""Refusing settings under which an operator's regex would miss matches in silence."""

import re
import warnings
from re import _parser  # type: ignore[attr-defined]  # Nothing public gives a match's length.

from lastword.core.errors import LastwordError
from lastword.guard.settings import RegexSettings

_UNBOUNDED = 1 << 30
_RE2_CLASS = re.compile(r"\\[pP](?:\{\^?\w+\}|\w)|\\x\{\w+\}|\[:\^?\w+:\]")
"""RE2's own ways to write one character, which Python does not read."""


def check_reach(settings: RegexSettings, key: str) -> None:
    if problem := _problem(settings):
        raise LastwordError(f"in the settings, {key}{problem}")


def _problem(settings: RegexSettings) -> str | None:
    if settings.max_match and settings.chunker:
        return " can have max_match or chunker, but not both"
    shortest, longest = _match_lengths(settings.pattern)
    if longest == 0:
        return ".pattern can match only empty text"
    needed = longest if longest < _UNBOUNDED else shortest
    if settings.max_match and needed > settings.max_match:
        return f".max_match is {settings.max_match}, but a match can have {needed} characters"
    if settings.chunker == "sentence" and needed > settings.max_chunk // 2:
        return f".max_chunk must be twice the {needed} characters that a match can have"
    return None


def _match_lengths(pattern: str) -> tuple[int, int]:
    """The fewest and most characters of a match, as far as they can be told."""
    try:
        with warnings.catch_warnings(action="ignore"):
            shortest, longest = _parser.parse(_RE2_CLASS.sub("a", pattern)).getwidth()
    except re.error:
        return 0, _UNBOUNDED
    return shortest, longest
