"""A grammar in llguidance's dialect of Lark, written piece by piece.

llguidance's lexer is greedy and never backs up: while one terminal can take the next byte, those
that have already matched are dropped. So alternatives must be cut into terminals at the same
places. Here that is always at the edges of JSON's own tokens.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count

from lastword.core.syntax import ID, INDEX
from lastword.engine.grammar.size import MAX_CHARACTERS, TooLargeError, check_depth

ANY_TEXT = "/(?s:.*)/"
_JSON_TOKEN = r'"[^"]*"|[{}\[\]]|[,:] '
_SLOTS = {ID: "/[A-Za-z0-9_-]{1,64}/", INDEX: "/[0-9]{1,6}/"}


class Lark:
    """Each method returns an expression, and defines whatever that refers to."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.marker_ids = marker_ids
        longest_first = sorted([*marker_ids, *_SLOTS], key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._definitions: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: list[dict[str, str]] = []
        self._numbers = count()
        self._size = 0

    def grammar(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._definitions])}
        grammars = [main, *self._subgrammars]
        for grammar in grammars:
            check_depth(grammar["lark_grammar"])
        return json.dumps({"grammars": grammars})

    def new_name(self) -> str:
        return f"rule{next(self._numbers)}"

    def define(self, head: str, *alternatives: str) -> None:
        self._definitions.append(f"{head}: " + "\n  | ".join(alternatives))
        self._size += len(self._definitions[-1])
        if self._size > MAX_CHARACTERS:
            raise TooLargeError("it is too large")

    def rule(self, expression: str) -> str:
        return self._named("rule", "", expression)

    def terminal(self, expression: str) -> str:
        return self._named("TERMINAL", "", expression)

    def lazy_terminal(self, expression: str) -> str:
        """One that ends at its first match."""
        return self._named("lazy", "[lazy]", expression)

    def subgrammar(self, source: str) -> str:
        name = self.new_name()
        self._subgrammars.append({"name": name, "lark_grammar": source})
        return f"@{name}"

    def text(self, text: str) -> str:
        """A literal, in which a marker that is a token must be that token."""
        pieces = []
        for part in self._markers.split(text):
            if part in self.marker_ids:
                pieces.append(f"<[{self.marker_ids[part]}]>")
            elif part in _SLOTS:
                pieces.append(_SLOTS[part])
            else:
                pieces += map(string, filter(None, re.split(f"({_JSON_TOKEN})", part)))
        return " ".join(pieces)

    def text_until(self, text: str | None, closer: str) -> str:
        """What a terminal matches, or else any text, up to and including the first `closer`."""
        spelled, *from_token = self._markers.split(closer, maxsplit=1)
        if from_token:  # No terminal can take a marker token, so that is where this one ends.
            terminal = f"{text or ANY_TEXT} {string(spelled)}" if spelled else text or ANY_TEXT
            return f"{self.terminal(terminal)} {self.text(''.join(from_token))}"
        inside = f"({text} & ~({ANY_TEXT} {string(closer)} {ANY_TEXT}))" if text else ANY_TEXT
        return self.lazy_terminal(f"{inside} {string(closer)}")

    def _named(self, kind: str, options: str, expression: str) -> str:
        if (kind, expression) not in self._names:
            self._names[kind, expression] = name = f"{kind}{next(self._numbers)}"
            self.define(name + options, expression)
        return self._names[kind, expression]


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def choice(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def repeated(expression: str, least: int, most: int | None) -> str:
    if most is None:
        return f"({expression}){{{least},}}" if least else f"({expression})*"
    return f"({expression}){{{least},{most}}}" if most else ""
