"""Sets of characters, and regular expressions for every way to write them.

Inside a JSON string, `é` can also be `\\u00e9`, `/` can be `\\/`, and `😀` a surrogate pair. A grammar
that knew only one spelling would push a model that began another into a different character. So
each set is spelled in all of them. The expressions are in the syntax of Rust's regex crate.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypeAlias

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""Inclusive ranges of numbers: sorted, and neither overlapping nor touching."""
Spelling: TypeAlias = Callable[[Ranges], str]
"""Gives the expression for any one character of a set."""

ALL: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
NOTHING = r"[^\s\S]"

_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
_SHORT_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', b'"\\/bfnrt', strict=True))
_DIGITS = (*"0123456789", "aA", "bB", "cC", "dD", "eE", "fF")


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    return tuple(merged)


def intersection(one: Ranges, other: Ranges) -> Ranges:
    overlaps = ((max(a, c), min(b, d)) for a, b in one for c, d in other)
    return tuple((low, high) for low, high in overlaps if low <= high)


def complement(ranges: Ranges) -> Ranges:
    starts = (0, *(high + 1 for _, high in ranges))
    ends = (*(low - 1 for low, _ in ranges), 0x10FFFF)
    return intersection(tuple(zip(starts, ends, strict=True)), ALL)


def characters(text: str) -> Ranges:
    return union((ord(character), ord(character)) for character in text)


def either(options: Iterable[str]) -> str:
    listed = list(options)
    if len(listed) == 1:
        return listed[0]
    return f"(?:{'|'.join(listed)})" if listed else NOTHING


def literal(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


@lru_cache(maxsize=4096)
def as_text(ranges: Ranges) -> str:
    """The characters as themselves."""
    ranges = intersection(ranges, ALL)
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return literal(chr(ranges[0][0]))
    parts = [
        literal(chr(low)) if low == high else f"{literal(chr(low))}-{literal(chr(high))}"
        for low, high in ranges
    ]
    return f"[{''.join(parts)}]" if parts else NOTHING


@lru_cache(maxsize=4096)
def as_json(ranges: Ranges) -> str:
    """The characters in every spelling that a JSON string has for them."""
    ranges = intersection(ranges, ALL)
    options = []
    if unescaped := intersection(ranges, _UNESCAPED):
        options.append(as_text(unescaped))
    return _any_of([*options, *_escapes(ranges, _SHORT_ESCAPES)])


@lru_cache(maxsize=4096)
def as_python(quote: str, ranges: Ranges) -> str:
    """The same for a Python string between some quote. Models write line breaks raw in these."""
    ranges = intersection(ranges, ALL)
    options = []
    if unescaped := intersection(ranges, complement(characters(quote + "\\"))):
        options.append(as_text(unescaped))
    if one_byte := intersection(ranges, ((0, 0xFF),)):
        options.append(rf"\\x{numerals(one_byte, 2, 16)}")
    return _any_of([*options, *_escapes(ranges, _SHORT_ESCAPES | {ord("'"): ord("'")})])


def _any_of(options: list[str]) -> str:
    return f"(?:{'|'.join(options)})" if options else NOTHING


def _escapes(ranges: Ranges, letters: dict[int, int]) -> list[str]:
    options = []
    short = [
        chr(letter) for code, letter in letters.items() if intersection(ranges, ((code, code),))
    ]
    if short:
        options.append(rf"\\{as_text(characters(''.join(short)))}")
    if basic := intersection(ranges, ((0, 0xFFFF),)):
        options.append(rf"\\u{numerals(basic, 4, 16)}")
    astral = _shifted(intersection(ranges, ((0x10000, 0x10FFFF),)), -0x10000)
    for lows, highs in _by_block(astral, 1024).items():
        high, low = _shifted(highs, 0xD800), _shifted(lows, 0xDC00)
        options.append(rf"\\u{numerals(high, 4, 16)}\\u{numerals(low, 4, 16)}")
    return options


@lru_cache(maxsize=4096)
def numerals(ranges: Ranges, width: int, base: int) -> str:
    """The numbers in some ranges, each written with exactly `width` digits."""
    if not width:
        return ""
    options = []
    for rests, firsts in _by_block(ranges, base ** (width - 1)).items():
        digits = "".join("".join(_DIGITS[low : high + 1]) for low, high in firsts)
        options.append(as_text(characters(digits)) + numerals(rests, width - 1, base))
    return either(options)


def _shifted(ranges: Ranges, by: int) -> Ranges:
    return tuple((low + by, high + by) for low, high in ranges)


def _by_block(ranges: Ranges, size: int) -> dict[Ranges, Ranges]:
    """Cut the numbers into blocks. For each set of offsets, the blocks that hold just that set."""
    offsets: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for block in range(low // size, high // size + 1):
            start = block * size
            within = max(low - start, 0), min(high - start, size - 1)
            offsets.setdefault(block, []).append(within)
    blocks: dict[Ranges, list[tuple[int, int]]] = {}
    for block, held in offsets.items():
        blocks.setdefault(tuple(held), []).append((block, block))
    return {held: union(numbers) for held, numbers in blocks.items()}
