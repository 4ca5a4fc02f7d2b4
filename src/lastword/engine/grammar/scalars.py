"""The strings, numbers and constants that one alternative of a schema allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from jsonschema_rs import Draft202012Validator

from lastword.core.events import Json
from lastword.core.schemas.alternatives import Conjunction
from lastword.engine.grammar.characters import Spelling, as_json
from lastword.engine.grammar.numbers import Bound, decimal_of, listed_regex, range_terminal
from lastword.engine.grammar.patterns import pattern_terminal
from lastword.engine.grammar.string_formats import FORMAT_PATTERNS
from lastword.engine.grammar.strings import Verdict, text_terminal, verdict

NoteGap: TypeAlias = Callable[[str, Json], None]
"""Takes a keyword that is not enforced, and the schema that holds it."""

STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
UNREACHABLE = 1 << 24
"""No reply is this long, so a greater limit on a length or a count needs no enforcing."""
_MAX_DECIMALS = 30
_MAX_STEP_DIGITS = 9
_SAFE_INTEGER = Fraction(2**53)


@dataclass(frozen=True)
class Strings:
    patterns: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None

    def terminal(self, spelling: Spelling) -> str:
        return text_terminal(self.patterns, self.least, self.most, spelling)


@dataclass(frozen=True)
class Words:
    """The strings of an `enum`."""

    texts: tuple[str, ...]


@dataclass(frozen=True)
class Constants:
    values: tuple[bool | None, ...]


@dataclass(frozen=True)
class Numbers:
    terminal: str


@dataclass(frozen=True, eq=False)
class Multiples:
    """Multiples of a step that is no power of ten. Only llguidance's own compiler can divide."""

    schemas: list[Json]
    allows_point: bool
    """The step is whole, and a number may end in `.0`."""


Scalar: TypeAlias = Strings | Words | Constants | Numbers | Multiples


def greatest(conjunction: Conjunction, keyword: str) -> int:
    return max((schema.get(keyword, 0) for schema in conjunction), default=0)


def least(conjunction: Conjunction, keyword: str) -> int | None:
    limit: int = min(
        (schema.get(keyword, UNREACHABLE) for schema in conjunction), default=UNREACHABLE
    )
    return limit if limit < UNREACHABLE else None


def listed_scalars(conjunction: Conjunction, values: list[Any]) -> Iterator[Scalar]:
    """Those of an `enum`'s scalars that also satisfy the keywords beside it."""
    kept = ("type", *STRING_KEYWORDS, *NUMBER_KEYWORDS)
    beside = [{key: schema[key] for key in kept if key in schema} for schema in conjunction]
    validator = Draft202012Validator({"allOf": beside}, validate_formats=True)
    values = [value for value in values if validator.is_valid(value)]
    if texts := tuple(dict.fromkeys(value for value in values if isinstance(value, str))):
        yield Words(texts)
    if constants := tuple(value for value in values if isinstance(value, bool | None)):
        yield Constants(constants)
    if numbers := [value for value in values if type(value) in (int, float)]:
        yield Numbers(f"/{listed_regex(numbers)}/")


def strings(conjunction: Conjunction, note: NoteGap) -> Strings | None:
    """None if no string fits. If all the keywords together are too costly, the lengths go first."""
    patterns = []
    for schema in conjunction:
        given = {
            "pattern": schema.get("pattern"),
            "format": FORMAT_PATTERNS.get(schema.get("format", "")),
        }
        for keyword in given.keys() & schema.keys():
            if (pattern := given[keyword]) and pattern_terminal(pattern, as_json):
                patterns.append(pattern)
            else:
                note(keyword, schema)
    exact = Strings(
        tuple(sorted(set(patterns))),
        greatest(conjunction, "minLength"),
        least(conjunction, "maxLength"),
    )
    if exact.most is not None and exact.least > exact.most:
        return None
    attempts = ((exact, ()), (Strings(exact.patterns), ("minLength", "maxLength")))
    for attempt, dropped in attempts:
        found = verdict(attempt.terminal(as_json))
        if found is not Verdict.TOO_COSTLY:
            note_all(conjunction, dropped, note)
            return attempt if found is Verdict.USABLE else None
    note_all(conjunction, STRING_KEYWORDS, note)
    return Strings()


def numbers(conjunction: Conjunction, note: NoteGap, *, integer: bool) -> Scalar | None:
    """None if no number fits."""
    lows = _bounds(conjunction, "minimum", "exclusiveMinimum")
    highs = _bounds(conjunction, "maximum", "exclusiveMaximum")
    low = max(lows, key=lambda bound: (bound.value, not bound.inclusive), default=None)
    high = min(highs, default=None)
    steps = [Fraction(decimal_of(s["multipleOf"])) for s in conjunction if "multipleOf" in s]
    step = _common_multiple([*steps, Fraction(1)] if integer else steps)
    decimals = None if step is None else _decimals(step)
    if step is not None and step != Fraction(1, 10 ** (decimals or 0)):
        if decimals is not None and step * 10**decimals < 10**_MAX_STEP_DIGITS:
            return _multiples(low, high, step, decimals, integer=integer)
        note_all(conjunction, ("multipleOf",), note)
    terminal = range_terminal(low, high, decimals)
    return Numbers(terminal) if terminal else None


def note_all(conjunction: Conjunction, keywords: tuple[str, ...], note: NoteGap) -> None:
    for schema in conjunction:
        for keyword in keywords:
            if keyword in schema:
                note(keyword, schema)


def _bounds(conjunction: Conjunction, inclusive: str, exclusive: str) -> list[Bound]:
    return [
        Bound(decimal_of(schema[keyword]), keyword == inclusive)
        for schema in conjunction
        for keyword in (inclusive, exclusive)
        if keyword in schema
    ]


def _decimals(step: Fraction) -> int | None:
    """How many digits the step has after its point, or None if that is too many."""
    return next((n for n in range(_MAX_DECIMALS) if 10**n % step.denominator == 0), None)


def _common_multiple(steps: list[Fraction]) -> Fraction | None:
    if not steps:
        return None
    numerators, denominators = zip(*(step.as_integer_ratio() for step in steps), strict=True)
    return Fraction(math.lcm(*numerators), math.gcd(*denominators))


def _multiples(
    low: Bound | None, high: Bound | None, step: Fraction, decimals: int, *, integer: bool
) -> Multiples | None:
    """llguidance wants as many decimals as the step has: 0.50 for a step of 0.25, and not 0.5.

    So each shorter spelling gets a schema of its own, with the coarser step that it can express.
    """
    schemas = []
    for written in range(decimals + 1):
        coarse = _common_multiple([step, Fraction(1, 10**written)]) or step
        first, last = _count(low, coarse, 1), _count(high, coarse, -1)
        if first is not None and last is not None and first > last:
            continue
        schema: Json = {"type": "number" if written else "integer", "multipleOf": _plain(coarse)}
        for keyword, count in (("minimum", first), ("maximum", last)):
            if count is not None:
                schema[keyword] = _plain(max(-_SAFE_INTEGER, min(count * coarse, _SAFE_INTEGER)))
        schemas.append(schema)
    return Multiples(schemas, not integer and not decimals) if schemas else None


def _count(bound: Bound | None, step: Fraction, inward: int) -> int | None:
    """Which multiple of a step is the outermost within a bound."""
    if bound is None:
        return None
    steps = Fraction(bound.value) / step
    count = math.ceil(steps) if inward > 0 else math.floor(steps)
    return count + inward if count == steps and not bound.inclusive else count


def _plain(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)
