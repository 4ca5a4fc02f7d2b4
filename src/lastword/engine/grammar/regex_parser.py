"""Parsing a schema's `pattern`, which is an ECMAScript regular expression, into a tree.

The validator has already accepted the pattern, so this parser need not explain bad syntax.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import TypeAlias

import re2

from lastword.engine.grammar.characters import ALL, Ranges, characters, complement, union


class UnsupportedPatternError(Exception):
    """The pattern needs more than a finite automaton can do, or more than is built here."""


@dataclass(frozen=True)
class OneOf:
    """One character."""

    ranges: Ranges


@dataclass(frozen=True)
class Concatenation:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Alternation:
    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repetition:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    item: "Node"
    negative: bool


class Anchor(Enum):
    START = auto()
    END = auto()


Node: TypeAlias = OneOf | Concatenation | Alternation | Repetition | Lookahead | Anchor

_MAX_DEPTH = 50
_CLASSES = {
    "d": ((0x30, 0x39),),
    "w": union(((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))),
    "s": union(
        ((0x2000, 0x200A), *characters("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"))
    ),
}
_NOT_NEWLINE = complement(characters("\n\r\u2028\u2029"))
_CONTROLS = dict(zip("tnvfr0b", "\t\n\v\f\r\0\b", strict=True))

_FLAGS = re.compile(r"\(\?([isu]+)\)")
_GROUP = re.compile(r"\((?:\?(?::|P?<\w+>|(?P<look>[=!])))?(?!\?)")
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,6})(,(\d{0,6}))?\})\??")
_START, _END = re.compile(r"\^|\\A"), re.compile(r"\$|\\[zZ]")
_UNSUPPORTED = re.compile(r"[(*+?{]|\\[bBk1-9]")
_PROPERTY = re.compile(r"\\([pP])(?:\{(?:\w+=)?(\w+)\}|(\w))")
_SURROGATE_PAIR = re.compile(r"\\u([dD][89abAB]\w\w)\\u([dD][c-fC-F]\w\w)")
_CODE_POINT = re.compile(r"\\(?:[ux]\{([0-9a-fA-F]{1,6})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2}))")
_ESCAPE = re.compile(r"\\(.)", re.S)
_RANGE_DASH = re.compile(r"-(?!\])")
_POSIX_CLASS = re.compile(r"\[:\w+:\]")


def parse(pattern: str) -> Node:
    return _Parser(pattern).whole()


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0
        flags = self._take(_FLAGS)
        self._flags = flags[1] if flags else ""

    def whole(self) -> Node:
        node = self._alternation(0)
        if self._at < len(self._pattern):
            raise UnsupportedPatternError
        return node

    def _take(self, piece: re.Pattern[str]) -> re.Match[str] | None:
        if found := piece.match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _accept(self, character: str) -> bool:
        found = self._pattern.startswith(character, self._at)
        if found:
            self._at += 1
        return found

    def _alternation(self, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            raise UnsupportedPatternError
        options = [self._concatenation(depth)]
        while self._accept("|"):
            options.append(self._concatenation(depth))
        return options[0] if len(options) == 1 else Alternation(tuple(options))

    def _concatenation(self, depth: int) -> Node:
        items: list[Node] = []
        while self._pattern[self._at : self._at + 1] not in ("", "|", ")"):
            item = self._quantified(self._atom(depth))
            items += item.items if isinstance(item, Concatenation) else [item]
        return Concatenation(tuple(items))

    def _quantified(self, item: Node) -> Node:
        if not (quantifier := self._take(_QUANTIFIER)):
            return item
        sign, least, comma, most = quantifier.groups()
        if sign:
            return Repetition(item, 1 if sign == "+" else 0, 1 if sign == "?" else None)
        if not comma:
            return Repetition(item, int(least), int(least))
        return Repetition(item, int(least), int(most) if most else None)

    def _atom(self, depth: int) -> Node:
        if group := self._take(_GROUP):
            inner = self._alternation(depth + 1)
            if not self._accept(")"):
                raise UnsupportedPatternError
            return Lookahead(inner, group["look"] == "!") if group["look"] else inner
        if self._take(_START):
            return Anchor.START
        if self._take(_END):
            return Anchor.END
        if self._take(_UNSUPPORTED):
            raise UnsupportedPatternError
        if self._accept("."):
            return OneOf(ALL if "s" in self._flags else _NOT_NEWLINE)
        return OneOf(self._class() if self._accept("[") else self._cased(self._character()))

    def _class(self) -> Ranges:
        negated = self._accept("^")
        ranges: list[tuple[int, int]] = []
        while not self._accept("]"):
            if self._take(_POSIX_CLASS):
                raise UnsupportedPatternError
            first = self._character()
            if self._take(_RANGE_DASH):
                last = self._character()
                is_range = _is_single(first) and _is_single(last)
                first = ((first[0][0], last[0][0]),) if is_range else first + last + characters("-")
            ranges += first
        members = self._cased(union(ranges))
        return complement(members) if negated else members

    def _character(self) -> Ranges:
        """One character, or an escape that stands for a set of them."""
        if named := self._take(_PROPERTY):
            ranges = _unicode_property(named[2] or named[3])
            return ranges if named[1] == "p" else complement(ranges)
        if pair := self._take(_SURROGATE_PAIR):
            return characters(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if number := self._take(_CODE_POINT):
            code = int(number[1] or number[2] or number[3], 16)
            return ((code, code),)
        if escape := self._take(_ESCAPE):
            return _escaped(escape[1])
        if self._at == len(self._pattern):
            raise UnsupportedPatternError
        self._at += 1
        return characters(self._pattern[self._at - 1])

    def _cased(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        # A range of many thousand characters is a whole block, and already holds both cases.
        members = (
            chr(c) for low, high in ranges if high - low < 2048 for c in range(low, high + 1)
        )
        swapped = "".join(other for each in members if len(other := each.swapcase()) == 1)
        return union((*ranges, *characters(swapped)))


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _escaped(letter: str) -> Ranges:
    if ranges := _CLASSES.get(letter.lower()):
        return ranges if letter.islower() else complement(ranges)
    if letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
        raise UnsupportedPatternError
    return characters(_CONTROLS.get(letter, letter))


@lru_cache(maxsize=64)
def _unicode_property(name: str) -> Ranges:
    """RE2 has the tables of categories and scripts, so it is asked about every character."""
    options = re2.Options()
    options.log_errors = False
    try:
        runs = re2.compile(rf"\p{{{name}}}+".encode(), options)
    except re2.error:
        raise UnsupportedPatternError from None
    ranges = []
    for low, high in ALL:
        for run in runs.findall("".join(map(chr, range(low, high + 1))).encode()):
            text = run.decode()
            ranges.append((ord(text[0]), ord(text[-1])))
    return union(ranges)
