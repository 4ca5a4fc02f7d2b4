"""A schema as a graph of the values that it allows, which is what a grammar is written from.

A `Value` is a choice between options, and arrays and objects refer to further values, so a
recursive schema is a cycle. The graph allows every value that the schema does. Where it allows
more, `gaps` says which keyword is not enforced.

A grammar must never lead a model where it cannot finish. So an option counts only if it is
`possible`: if some finite value fits it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from lastword.engine.grammar.scalars import Scalar


@dataclass(eq=False)
class Value:
    options: list["Option"] = field(default_factory=list)
    possible: bool = False

    @property
    def possible_options(self) -> list["Option"]:
        return [option for option in self.options if is_possible(option)]


@dataclass(eq=False)
class Array:
    prefix: list[Value]
    rest: Value
    least: int
    most: int | None

    @property
    def room(self) -> int | None:
        """The most items that it can have."""
        items = enumerate((*self.prefix, self.rest))
        limits = [index for index, item in items if not item.possible]
        return min(limits if self.most is None else [*limits, self.most], default=None)


@dataclass(eq=False)
class OtherKeys:
    """Keys that an object does not declare by name."""

    matching: str | None
    """A pattern that they match."""
    not_matching: Sequence[str]
    value: Value


@dataclass(eq=False)
class Object:
    required: dict[str, Value]
    """In the order in which they must be written."""
    optional: dict[str, Value]
    others: list[OtherKeys]
    invites_others: bool
    """The schema asks for other keys, as opposed to not mentioning them."""
    least_extra: int
    """The fewest keys beyond the required ones."""
    most_extra: int | None

    @property
    def possible_optional(self) -> dict[str, Value]:
        return {name: value for name, value in self.optional.items() if value.possible}

    @property
    def possible_others(self) -> list[OtherKeys]:
        return [other for other in self.others if other.value.possible]


Option: TypeAlias = Scalar | Array | Object


def is_possible(option: Option) -> bool:
    match option:
        case Array():
            return option.room is None or option.least <= option.room
        case Object(least_extra=least, most_extra=most):
            enough_keys = bool(option.possible_others) or least <= len(option.possible_optional)
            has_room = most is None or least <= most
            return enough_keys and has_room and all(v.possible for v in option.required.values())
        case _:
            return True
