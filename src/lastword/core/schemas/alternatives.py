"""The ways in which a value can satisfy a schema, with references and unions opened.

An alternative is a conjunction: a tuple of schemas, all of which must hold, and of which only their
own keywords are left to read. So `{"type": "object", "anyOf": [A, B]}` has two alternatives: the
outer schema with A, and the outer schema with B. No alternative at all means that no value fits.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations, product
from typing import Any, TypeAlias

from lastword.core.events import Json
from lastword.core.schemas.schema import TYPES, Gap, Schema, Subschema, pattern_validator

Conjunction: TypeAlias = tuple[Json, ...]

_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf")
_MAX_PRODUCT = 256
"""Alternatives that two unions may multiply into. Past this, the later union is not enforced."""
_MAX_DEPTH = 100
_MAX_PAIRS = 50_000
"""Comparisons that may go into showing that no value fits two branches of a `oneOf`."""


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


def types_of(conjunction: Conjunction) -> set[str]:
    """The types that a value may have. With "number" there is always "integer" too."""
    types = set(TYPES)
    for schema in conjunction:
        named = set(schema.get("type", TYPES))
        types &= named | {"integer"} if "number" in named else named
    listed = listed_values(conjunction)
    return types if listed is None else types & set(map(type_of, listed))


def listed_values(conjunction: Conjunction) -> list[Any] | None:
    """The values that every `enum` and `const` allows, or None if there is no such keyword."""
    lists = [schema["enum"] for schema in conjunction if "enum" in schema]
    lists += [[schema["const"]] for schema in conjunction if "const" in schema]
    if not lists:
        return None
    values: list[Any] = lists[0]
    for other in lists[1:]:
        allowed = set(map(_identity, other))
        values = [value for value in values if _identity(value) in allowed]
    return values


def _identity(value: Any) -> object:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return "array", tuple(map(_identity, value))
    if isinstance(value, dict):
        return "object", frozenset((key, _identity(item)) for key, item in value.items())
    return type_of(value), value


def required_names(conjunction: Conjunction) -> list[str]:
    return list(dict.fromkeys(name for each in conjunction for name in each.get("required", ())))


def property_schemas(conjunction: Conjunction, name: str) -> list[Subschema]:
    """All the schemas that the value of a key must satisfy."""
    found: list[Subschema] = []
    for schema in conjunction:
        own = [schema["properties"][name]] if name in schema.get("properties", ()) else []
        for pattern, subschema in schema.get("patternProperties", {}).items():
            if pattern_validator(pattern).is_valid(name):
                own.append(subschema)
        found += own or [schema.get("additionalProperties", {})]
    return found


class Alternatives:
    """Opens the subschemas of one schema. What it cannot open exactly, it loosens and lists."""

    def __init__(self, schema: Schema) -> None:
        self.gaps: list[Gap] = []
        self._schema = schema
        # Each entry holds its schema, so that the id cannot pass to another object.
        self._opened: dict[int, tuple[Json, list[Conjunction]]] = {}
        self._in_progress: set[int] = set()
        self._pairs_left = _MAX_PAIRS

    def of(self, schemas: Iterable[Subschema]) -> list[Conjunction]:
        """The alternatives for a value that must satisfy all of these."""
        alternatives: list[Conjunction] = [()]
        for schema in schemas:
            if schema is False:
                return []
            alternatives = self._both(alternatives, self._open(schema), "anyOf", schema)
        return alternatives

    def argument_types(self, name: str) -> set[str]:
        """The types that a key of the root object may have."""
        return {
            kind
            for parent in self.of([self._schema.root])
            for alternative in self.of(property_schemas(parent, name))
            for kind in types_of(alternative)
        }

    def _open(self, schema: Subschema) -> list[Conjunction]:
        if schema is False:
            return []
        if id(schema) in self._opened:
            return self._opened[id(schema)][1]
        if id(schema) in self._in_progress or len(self._in_progress) > _MAX_DEPTH:
            self._note("$ref", schema)  # It refers to itself without going into the value.
            return [()]
        self._in_progress.add(id(schema))
        alternatives: list[Conjunction] = [()]
        for keyword, options in self._parts(schema):
            alternatives = self._both(alternatives, options, keyword, schema)
        self._in_progress.remove(id(schema))
        self._opened[id(schema)] = schema, alternatives
        return alternatives

    def _parts(self, schema: Json) -> Iterator[tuple[str, list[Conjunction]]]:
        """What must all hold, in the order in which it is written, since keys keep that order."""
        own_keywords = [keyword for keyword in schema if keyword not in _IN_PLACE]
        own_place = "properties" if "properties" in schema else next(iter(own_keywords), None)
        for keyword, value in schema.items():
            if keyword == own_place:
                yield "allOf", [(schema,)]
            elif keyword == "$ref":
                yield keyword, self._open(self._schema.target(value))
            elif keyword == "allOf":
                yield from ((keyword, self._open(part)) for part in value)
            elif keyword in ("anyOf", "oneOf"):
                branches = [self._open(branch) for branch in value]
                if keyword == "oneOf" and not self._are_exclusive(schema, branches):
                    self._note(keyword, schema)
                yield keyword, _distinct(each for branch in branches for each in branch)

    def _both(
        self, left: list[Conjunction], right: list[Conjunction], keyword: str, holder: Json
    ) -> list[Conjunction]:
        if min(len(left), len(right)) > 1 and len(left) * len(right) > _MAX_PRODUCT:
            self._note(keyword, holder)
            return left
        joined = (
            tuple({id(schema): schema for schema in (*one, *other)}.values())
            for one, other in product(left, right)
        )
        return _distinct(conjunction for conjunction in joined if types_of(conjunction))

    def _are_exclusive(self, holder: Json, branches: list[list[Conjunction]]) -> bool:
        """Whether no value can fit two branches, so that `oneOf` means the same as `anyOf`."""
        return all(
            self._are_disjoint((holder, *one), (holder, *other), depth=2)
            for first, second in combinations(branches, 2)
            for one, other in product(first, second)
        )

    def _are_disjoint(self, one: Conjunction, other: Conjunction, depth: int) -> bool:
        """False where it cannot be shown."""
        self._pairs_left -= 1
        if self._pairs_left < 0:
            return False
        shared = types_of(one + other)
        if shared != {"object"} or not depth:
            return not shared
        return any(
            all(
                self._are_disjoint(left, right, depth - 1)
                for left in self.of(property_schemas(one, name))
                for right in self.of(property_schemas(other, name))
            )
            for name in required_names(one + other)
        )

    def _note(self, keyword: str, holder: Json) -> None:
        self.gaps.append(Gap(keyword, self._schema.path_of(holder)))


def _distinct(conjunctions: Iterable[Conjunction]) -> list[Conjunction]:
    return list({tuple(map(id, each)): each for each in conjunctions}.values())
