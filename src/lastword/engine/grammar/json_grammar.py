"""The grammar of a graph of values, as JSON.

The separators are always `", "` and `": "`. Free whitespace lets a model pad to the limit and
leaves fewer tokens to force, and compact JSON makes some models answer wrongly.
"""

import json
from collections.abc import Callable, Collection
from typing import assert_never

from lastword.engine.grammar.characters import Spelling, as_json, either
from lastword.engine.grammar.lark import Lark, choice, repeated, string
from lastword.engine.grammar.members import Members, member_list
from lastword.engine.grammar.scalars import Constants, Multiples, Numbers, Strings, Words
from lastword.engine.grammar.strings import every_spelling, quoted, spellings, text_terminal
from lastword.engine.grammar.values import Array, Object, Option, OtherKeys, Value

_COLON = '": "'


class JsonGrammar:
    def __init__(self, lark: Lark, comma: str = ", ") -> None:
        self._lark = lark
        self._comma = string(comma)
        self._rules: dict[Value, str] = {}
        self._containers: dict[Array | Object, str] = {}
        self._unwritten: list[Value] = []

    def of(self, options: Collection[Option]) -> str:
        """An expression for any of some possible options."""
        expression = choice(map(self._option, options))
        self._write_values()
        return expression

    def _write_values(self) -> None:
        while self._unwritten:
            value = self._unwritten.pop()
            self._lark.define(self._rules[value], *map(self._option, value.possible_options))

    def _value(self, value: Value) -> str:
        """The rule is written later, so that values can nest to any depth, and in cycles."""
        if value not in self._rules:
            self._rules[value] = self._lark.new_name()
            self._unwritten.append(value)
        return self._rules[value]

    def _option(self, option: Option) -> str:
        lark = self._lark
        match option:
            case Strings():
                return lark.terminal(quoted(option.terminal(as_json)))
            case Words(texts):
                return lark.terminal(f'/"{either(spellings(texts).values())}"/')
            case Constants(values):
                return choice(f'"{json.dumps(value)}"' for value in values)
            case Numbers(terminal):
                return lark.terminal(terminal)
            case Multiples(schemas, allows_point):
                plain = {"x-guidance": {"whitespace_flexible": False}}
                number = choice(lark.rule(f"%json {json.dumps(each | plain)}") for each in schemas)
                return rf"{number} /\.0+/?" if allows_point else number
            case Array() | Object():
                if option not in self._containers:
                    inside = (
                        self._array(option) if isinstance(option, Array) else self._object(option)
                    )
                    self._containers[option] = lark.rule(inside)
                return self._containers[option]
            case _:
                assert_never(option)

    def _array(self, array: Array) -> str:
        room = array.room
        if room == 0:
            return '"[" "]"'
        # The first item has no comma before it, so it is written out like those of the prefix.
        leading = (array.prefix or [array.rest])[:room]
        items = ""
        if room is None or room > len(leading):
            fewest = max(array.least - len(leading), 0)
            most = None if room is None else room - len(leading)
            items = repeated(f"{self._comma} {self._value(array.rest)}", fewest, most)
        for index, item in reversed(list(enumerate(leading))):
            items = self._lark.rule(f"{self._comma if index else ''} {self._value(item)} {items}")
            if index >= array.least:
                items += "?"
        return f'"[" {items} "]"'

    def _object(self, shape: Object) -> str:
        lark, optional = self._lark, shape.possible_optional
        if optional or (shape.invites_others and shape.possible_others):
            keys = spellings([*shape.required, *optional])
        else:  # No key is ever chosen from among others.
            keys = {name: spellings([name])[name] for name in shape.required}

        def member(key: str, value: Value) -> str:
            return f"{lark.terminal(key)} {_COLON} {self._value(value)}"

        others = [
            member(quoted(other_key(shape, other, as_json, every_spelling)), other.value)
            for other in shape.possible_others
        ]
        members = Members(
            [member(f'/"{keys[name]}"/', value) for name, value in shape.required.items()],
            [member(f'/"{keys[name]}"/', value) for name, value in optional.items()],
            lark.rule(choice(others)) if others else None,
            self._comma,
            '"}"',
        )
        return f'"{{" {member_list(lark, shape, members)}'


def other_key(
    shape: Object, other: OtherKeys, spelling: Spelling, spell_name: Callable[[str], str]
) -> str:
    """The text of an undeclared key. No spelling of a declared key can pass for one."""
    conditions = [text_terminal([other.matching] if other.matching else [], 0, None, spelling)]
    conditions += [f"~{text_terminal([each], 0, None, spelling)}" for each in other.not_matching]
    if declared := [*shape.required, *shape.optional]:
        conditions.append(f"~/(?:{either(map(spell_name, declared))})/")
    return f"({' & '.join(conditions)})"
