"""Building a schema's graph of values."""

from collections import deque
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import combinations
from typing import Any

from lastword.core.events import Json
from lastword.core.schemas.alternatives import (
    Alternatives,
    Conjunction,
    listed_values,
    property_schemas,
    required_names,
    type_of,
    types_of,
)
from lastword.core.schemas.schema import Gap, Schema, Subschema
from lastword.engine.grammar import scalars
from lastword.engine.grammar.characters import as_json
from lastword.engine.grammar.patterns import pattern_terminal
from lastword.engine.grammar.scalars import Constants, greatest, least, note_all
from lastword.engine.grammar.size import TooLargeError
from lastword.engine.grammar.strings import Verdict, text_terminal, verdict
from lastword.engine.grammar.values import Array, Object, Option, OtherKeys, Value, is_possible

_MAX_WORK = 20_000
"""One for each alternative of a value, and one for every `_TERMINAL_WORK` characters of a terminal."""
_TERMINAL_WORK = 200
_MAX_KEY_PATTERNS = 24
_MAX_COUNTED_KEYS = 500
"""Counting keys costs the parser more for each key than for the one before."""
_NEVER_ENFORCED = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_PERMISSIVE_NAMES: tuple[Json, ...] = ({}, {"type": ["string"]})
_AN_OBJECT: Json = {"type": ["object"]}


class Detail(IntEnum):
    """How much of a schema is enforced. Each is tried when the one before proves too large."""

    ALL = 0
    STRUCTURE = 1
    """Keys and types, but nothing about a string's or a number's value."""
    ROOT_TYPE = 2


class Graph:
    def __init__(self, schema: Schema, detail: Detail, *, object_only: bool) -> None:
        """`object_only` is for a tool, whose arguments are an object whatever its schema says."""
        self.gaps = list(schema.gaps)
        self._schema = schema
        self._detail = detail
        self._work = 0
        self._terminals: set[str] = set()
        self._alternatives = Alternatives(schema)
        self._values: dict[tuple[tuple[int, ...], ...], Value] = {}
        self._options: dict[tuple[int, ...], list[Option]] = {}
        self._pending: deque[tuple[Value, list[Conjunction]]] = deque()
        root = self._only_type(schema.root) if detail is Detail.ROOT_TYPE else schema.root
        self.root = self._value([_AN_OBJECT, root] if object_only else [root])
        while self._pending:
            value, alternatives = self._pending.popleft()
            value.options = [option for each in alternatives for option in self._options_of(each)]
        self.gaps += self._alternatives.gaps
        self._find_possible()

    def _only_type(self, root: Subschema) -> Json:
        self.gaps += [Gap(keyword, "") for keyword in root or ["not"] if keyword != "type"]
        return {"type": root["type"]} if root and "type" in root else {}

    def _note(self, keyword: str, holder: Json) -> None:
        self.gaps.append(Gap(keyword, self._schema.path_of(holder)))

    def _charge(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise TooLargeError("it has too many parts")

    def _charge_terminal(self, terminal: str) -> None:
        if terminal not in self._terminals:
            self._terminals.add(terminal)
            self._charge(len(terminal) // _TERMINAL_WORK)

    def _value(self, schemas: Iterable[Subschema]) -> Value:
        """Its options are filled in later, so that a schema can refer to itself."""
        alternatives = self._alternatives.of(schema for schema in schemas if schema != {})
        self._charge(len(alternatives))
        key = tuple(tuple(map(id, each)) for each in alternatives)
        if key not in self._values:
            self._values[key] = Value()
            self._pending.append((self._values[key], alternatives))
        return self._values[key]

    def _find_possible(self) -> None:
        """Values mostly refer to those made after them, so few passes are needed from the back."""
        unsure = list(reversed(self._values.values()))
        while True:
            for value in unsure:
                value.possible = any(map(is_possible, value.options))
            if not any(value.possible for value in unsure):
                return
            unsure = [value for value in unsure if not value.possible]

    def _options_of(self, conjunction: Conjunction) -> list[Option]:
        key = tuple(map(id, conjunction))
        if key not in self._options:
            self._options[key] = list(self._new_options(conjunction))
        return self._options[key]

    def _new_options(self, conjunction: Conjunction) -> Iterator[Option]:
        types = types_of(conjunction)
        self._note_unenforced(conjunction, types)
        if self._detail is not Detail.ALL:
            dropped = (*scalars.STRING_KEYWORDS, *scalars.NUMBER_KEYWORDS, "enum", "const")
            note_all(conjunction, dropped, self._note)
            yield from self._typed((), types - {"array", "object"})
            yield from self._typed(conjunction, types & {"array", "object"})
        elif (listed := listed_values(conjunction)) is None:
            yield from self._typed(conjunction, types)
        else:
            containers = [value for value in listed if isinstance(value, list | dict)]
            plain = [value for value in listed if not isinstance(value, list | dict)]
            yield from scalars.listed_scalars(conjunction, plain)
            for value in containers:
                yield from self._typed((*conjunction, _exactly(value)), types & {type_of(value)})

    def _note_unenforced(self, conjunction: Conjunction, types: set[str]) -> None:
        for schema in conjunction:
            keywords = [k for kind in types for k in _NEVER_ENFORCED.get(kind, ()) if k in schema]
            if "not" in schema:
                keywords.append("not")
            if "if" in schema and ("then" in schema or "else" in schema):
                keywords.append("if")
            if "object" in types and schema.get("propertyNames", {}) not in _PERMISSIVE_NAMES:
                keywords.append("propertyNames")
            for keyword in keywords:
                self._note(keyword, schema)

    def _typed(self, conjunction: Conjunction, types: set[str]) -> Iterator[Option]:
        if "object" in types:
            yield self._object(conjunction)
        if "array" in types:
            yield self._array(conjunction)
        if "string" in types and (strings := scalars.strings(conjunction, self._note)):
            self._charge_terminal(strings.terminal(as_json))
            yield strings
        is_numeric, is_integer = bool(types & {"integer", "number"}), "number" not in types
        if is_numeric and (numbers := scalars.numbers(conjunction, self._note, integer=is_integer)):
            if isinstance(numbers, scalars.Numbers):
                self._charge_terminal(numbers.terminal)
            yield numbers
        if "boolean" in types:
            yield Constants((True, False))
        if "null" in types:
            yield Constants((None,))

    def _array(self, conjunction: Conjunction) -> Array:
        def item(index: int) -> Value:
            schemas = []
            for schema in conjunction:
                prefix = schema.get("prefixItems", ())
                schemas.append(prefix[index] if index < len(prefix) else schema.get("items", {}))
            return self._value(schemas)

        length = max((len(schema.get("prefixItems", ())) for schema in conjunction), default=0)
        return Array(
            [item(index) for index in range(length)],
            item(length),
            greatest(conjunction, "minItems"),
            least(conjunction, "maxItems"),
        )

    def _object(self, conjunction: Conjunction) -> Object:
        required_in_order = required_names(conjunction)
        declared = [name for schema in conjunction for name in schema.get("properties", ())]
        values = {
            name: self._value(property_schemas(conjunction, name))
            for name in dict.fromkeys([*declared, *required_in_order])
        }
        required = set(required_in_order)
        fewest, most = greatest(conjunction, "minProperties"), least(conjunction, "maxProperties")
        if max(fewest, most or 0) - len(required) > _MAX_COUNTED_KEYS:
            note_all(conjunction, ("minProperties", "maxProperties"), self._note)
            fewest, most = 0, None
        mentions = ("additionalProperties", "patternProperties")
        return Object(
            required={name: value for name, value in values.items() if name in required},
            optional={name: value for name, value in values.items() if name not in required},
            others=self._other_keys(conjunction),
            invites_others=any(word in schema for schema in conjunction for word in mentions),
            least_extra=max(fewest - len(required), 0),
            most_extra=None if most is None else most - len(required),
        )

    def _other_keys(self, conjunction: Conjunction) -> list[OtherKeys]:
        """This is exact if no key can match two patterns. Otherwise such a key may follow either."""

        def value(pattern: str | None) -> Value:
            return self._value(
                schema.get("patternProperties", {}).get(
                    pattern, schema.get("additionalProperties", {})
                )
                for schema in conjunction
            )

        def overlap(*patterns: str) -> Verdict:
            return verdict(text_terminal(patterns, 0, None, as_json))

        patterns = list(
            dict.fromkeys(p for schema in conjunction for p in schema.get("patternProperties", ()))
        )
        are_usable = len(patterns) <= _MAX_KEY_PATTERNS and all(
            pattern_terminal(p, as_json) and overlap(p) is Verdict.USABLE for p in patterns
        )
        if patterns and not (are_usable and self._detail is Detail.ALL):
            note_all(conjunction, ("patternProperties",), self._note)
            return [OtherKeys(None, (), self._value([]))]
        if any(overlap(*pair) is not Verdict.EMPTY for pair in combinations(patterns, 2)):
            note_all(conjunction, ("patternProperties",), self._note)
        matching = [OtherKeys(pattern, (), value(pattern)) for pattern in patterns]
        return [*matching, OtherKeys(None, patterns, value(None))]


def _exactly(value: list[Any] | Json) -> Json:
    """A schema for just this array or object."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "minProperties": len(value), "additionalProperties": False}
