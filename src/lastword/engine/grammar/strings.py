"""Lark terminals for the strings that a schema allows."""

import os
from collections.abc import Collection, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lastword.engine.grammar.characters import ALL, Spelling, as_json, characters, literal
from lastword.engine.grammar.patterns import pattern_terminal

_BYTES = LLTokenizer("byte")
_QUIET = LLParserLimits(verbose_errors=False)
_OFTEN_ESCAPED = frozenset("\"\\/<>&'\x7f")
"""The printable ASCII characters that some JSON encoder escapes."""


class Verdict(Enum):
    USABLE = auto()
    EMPTY = auto()
    TOO_COSTLY = auto()


def text_terminal(patterns: Sequence[str], least: int, most: int | None, spelling: Spelling) -> str:
    """Text that matches every pattern and has a length in a range. It has no quotes."""
    conditions = [terminal for p in patterns if (terminal := pattern_terminal(p, spelling))]
    if least or most is not None or not conditions:
        conditions.append(f"/{spelling(ALL)}{{{least},{'' if most is None else most}}}/")
    return f"({' & '.join(conditions)})"


def quoted(terminal: str) -> str:
    return f'"\\"" {terminal} "\\""'


@lru_cache(maxsize=1024)
def verdict(terminal: str) -> Verdict:
    """Whether any string matches, asked of the lexer that will have to run the terminal."""
    matcher = LLMatcher(_BYTES, f"start: T\nT: {quoted(terminal)}", log_level=0, limits=_QUIET)
    matcher.compute_bitmask()
    if not matcher.is_error():
        return Verdict.USABLE
    return Verdict.EMPTY if "NoExtension" in matcher.get_error() else Verdict.TOO_COSTLY


def every_spelling(text: str) -> str:
    return "".join(as_json(characters(character)) for character in text)


def spellings(texts: Collection[str]) -> dict[str, str]:
    """A regular expression for each of the strings that a model chooses between.

    A plain ASCII character may be escaped only where it tells one string from another. Anywhere
    else it is the only character possible, so one spelling changes no value, and can be forced.
    """
    forks = {os.path.commonprefix(pair) for pair in pairwise(sorted(texts))}  # noqa: RUF071
    fork_lengths = set(map(len, forks))

    def spelled(text: str, index: int) -> str:
        character = text[index]
        is_plain = " " <= character < "\x80" and character not in _OFTEN_ESCAPED
        is_fork = index in fork_lengths and text[:index] in forks
        return literal(character) if is_plain and not is_fork else every_spelling(character)

    return {text: "".join(spelled(text, i) for i in range(len(text))) for text in texts}
