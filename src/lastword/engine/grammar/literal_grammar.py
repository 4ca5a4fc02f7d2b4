"""The grammar of a call's arguments in Python's notation or Gemma's.

Numbers and arrays are JSON's. Strings, constants and keys are spelled in the notation's own way.
"""

import json
from collections.abc import Callable, Iterable
from functools import partial

from lastword.core.scanning import PYTHON_WORDS
from lastword.core.syntax import Literals
from lastword.engine.grammar.characters import (
    Spelling,
    as_python,
    as_text,
    characters,
    either,
    literal,
)
from lastword.engine.grammar.json_grammar import JsonGrammar, other_key
from lastword.engine.grammar.lark import Lark, choice, string
from lastword.engine.grammar.members import Members, member_list
from lastword.engine.grammar.scalars import Constants, Strings, Words
from lastword.engine.grammar.values import Object, Option, OtherKeys, Value

_PYTHON_SPELLINGS: dict[str, Spelling] = {quote: partial(as_python, quote) for quote in "'\""}


class LiteralGrammar(JsonGrammar):
    def __init__(self, lark: Lark, notation: Literals) -> None:
        super().__init__(lark, notation.comma)
        self._notation = notation
        self._arguments: dict[Value, str] = {}

    def arguments(self, root: Value, closer: str) -> str:
        """The arguments, and then the expression `closer`."""
        if root not in self._arguments:
            shapes = [option for option in root.possible_options if isinstance(option, Object)]
            self._arguments[root] = self._lark.rule(choice(map(self._with_bare_keys, shapes)))
            self._write_values()
        return f"{self._arguments[root]} {closer}"

    def _option(self, option: Option) -> str:
        match option:
            case Strings():
                return self._string(option.terminal)
            case Words(texts):
                return self._words(texts)
            case Constants(values):
                return constants(values)
            case _:
                return super()._option(option)

    def _object(self, shape: Object) -> str:
        if self._notation.quote:
            return self._with_bare_keys(shape)

        def other(keys: OtherKeys) -> str:
            return self._string(lambda way: other_key(shape, keys, way, partial(_spelled, way)))

        return self._members(shape, ("{", ": ", "}"), lambda name: self._words([name]), other)

    def _with_bare_keys(self, shape: Object) -> str:
        notation = self._notation

        def declared(name: str) -> str:
            return string(name) if notation.key(name) == name else self._words([name])

        def other(keys: OtherKeys) -> str:
            condition = other_key(shape, keys, as_text, literal)
            return self._lark.terminal(rf"/{notation.bare_key}/ & ~/.* / & {condition}")

        punctuation = notation.opener, notation.assign, notation.closer
        return self._members(shape, punctuation, declared, other)

    def _members(
        self,
        shape: Object,
        punctuation: tuple[str, str, str],
        declared: Callable[[str], str],
        other: Callable[[OtherKeys], str],
    ) -> str:
        opener, assign, closer = map(string, punctuation)

        def member(key: str, value: Value) -> str:
            return f"{key} {assign} {self._value(value)}"

        others = [member(other(keys), keys.value) for keys in shape.possible_others]
        members = Members(
            [member(declared(name), value) for name, value in shape.required.items()],
            [member(declared(name), value) for name, value in shape.possible_optional.items()],
            self._lark.rule(choice(others)) if others else None,
            self._comma,
            closer,
        )
        return f"{opener} {member_list(self._lark, shape, members)}"

    def _words(self, texts: Iterable[str]) -> str:
        return self._string(lambda way: f"/(?:{either(_spelled(way, text) for text in texts)})/")

    def _string(self, inside: Callable[[Spelling], str]) -> str:
        """A string in its quotes. `inside` gives the terminal for its text, in some spelling."""
        lark, raw = self._lark, self._notation.quote
        if raw:
            return lark.rule(f"{lark.text(raw)} {lark.text_until(inside(as_text), raw)}")
        ways = _PYTHON_SPELLINGS.items()
        return lark.terminal(choice(f"{string(q)} {inside(way)} {string(q)}" for q, way in ways))


def constants(values: Iterable[bool | None]) -> str:
    """Each in JSON's word or in Python's."""
    words = {json.dumps(value) for value in values}
    words |= {python for python, word in PYTHON_WORDS.items() if word in words}
    return choice(map(string, sorted(words)))


def _spelled(spelling: Spelling, text: str) -> str:
    return "".join(spelling(characters(character)) for character in text)
