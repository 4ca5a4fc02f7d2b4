"""The text before a candidate, which settles a shape that could be several things."""

import re

CONTEXT = 64
"""How many characters before a candidate a rule may read."""

_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")


def text_before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - CONTEXT, 0) : match.start()]


def words_before(match: re.Match[str]) -> list[str]:
    """In lower case, with names split: `homePhone` and `HOME_PHONE` are both two words."""
    return [word.lower() for word in _WORD.findall(text_before(match))]


def vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())
