"""The order of an object's members, for JSON and for tagged arguments alike.

Required keys come in the schema's order, since people put a rationale before a verdict. An optional
key can come at any point, once. An undeclared key can come at any point if the schema invites such
keys. If it only fails to forbid them, they wait until the required keys are written: a model that
has not seen the schema would otherwise write its own keys instead.

The rules are parametric: llguidance gives each a 64-bit state, which here holds

    | extra keys written | required keys written | a bit for each optional key |

Optional keys beyond the bits that are left have none, and so can be repeated.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from lastword.engine.grammar.lark import Lark
from lastword.engine.grammar.values import Object

_STATE_BITS = 64


class Members(NamedTuple):
    """Expressions for an object's members, each a key with its value, and for its punctuation."""

    required: Sequence[str]
    optional: Sequence[str]
    other: str | None
    """Any one undeclared member."""
    separator: str
    closer: str


def member_list(lark: Lark, shape: Object, members: Members) -> str:
    """All the members in any allowed order, and the closer."""
    if shape.most_extra == 0:
        members = members._replace(optional=(), other=None)
    required, optional, other, separator, closer = members
    is_counted = bool(shape.least_extra) or shape.most_extra is not None
    others_in_between = other and required and shape.invites_others
    if optional or others_in_between or (other and is_counted):
        return _ParametricRules(lark, shape, members).start()
    fixed = f" {separator} ".join(required)
    if not other:
        return f"{fixed} {closer}"
    more = f"({separator} {other})*"
    return f"{fixed} {more} {closer}" if required else f"({other} {more})? {closer}"


class _ParametricRules:
    """Each rule runs to the closer: llguidance misjudges a parametric rule that can be empty."""

    def __init__(self, lark: Lark, shape: Object, members: Members) -> None:
        self._lark, self._shape = lark, shape
        self._required, self._optional, self._other, self._separator, self._closer = members
        required, optional = members.required, members.optional
        # Each field has a bit at least, so that every condition on it is well formed.
        required_bits = len(required).bit_length() or 1
        extra_bits = max(shape.least_extra, shape.most_extra or 0).bit_length() or 1
        self._tracked = min(len(optional), _STATE_BITS - required_bits - extra_bits)
        middle = self._tracked + required_bits
        self._required_count = f"[{self._tracked}:{middle}]"
        self._extra_count = f"[{middle}:{middle + extra_bits}]"
        self._member, self._declared, self._after, self._after_extra = (
            lark.new_name() for _ in range(4)
        )

    def start(self) -> str:
        has_declared = bool(self._required or self._optional)
        members = [f"{self._declared}::_"] if has_declared else []
        if has_declared:
            self._lark.define(f"{self._declared}::_", *self._declared_members())
        self._lark.define(f"{self._member}::_", *members, *self._other_members())
        # The condition always holds. Without one, llguidance inlines the rule and loses the count.
        counted = f"{self._after}::incr({self._extra_count}) %if ge({self._extra_count}, 0)"
        self._lark.define(f"{self._after_extra}::_", counted)
        self._define_after(self._after, self._member, others_may_follow=bool(self._other))
        may_be_empty = not self._required and not self._shape.least_extra
        return f"({self._member}::0x0 | {self._closer})" if may_be_empty else f"{self._member}::0x0"

    @property
    def _has_room(self) -> str:
        most = self._shape.most_extra
        return "true" if most is None else f"lt({self._extra_count}, {most})"

    @property
    def _required_are_written(self) -> str:
        return f"eq({self._required_count}, {len(self._required)})"

    def _declared_members(self) -> list[str]:
        count = self._required_count
        members = [
            f"{member} {self._after}::incr({count}) %if eq({count}, {index})"
            for index, member in enumerate(self._required)
        ]
        for bit, member in enumerate(self._optional):
            if bit < self._tracked:
                is_open = _all(f"bit_clear({bit})", self._has_room)
                members.append(f"{member} {self._after_extra}::set_bit({bit}) %if {is_open}")
            else:
                members.append(f"{member} {self._after_extra}::_ %if {self._has_room}")
        return members

    def _other_members(self) -> list[str]:
        if not (other := self._other):
            return []
        in_turn = "true" if self._shape.invites_others else self._required_are_written
        counted = f"{other} {self._after_extra}::_"
        if self._shape.most_extra is not None:
            return [f"{counted} %if {_all(in_turn, self._has_room)}"]
        # Each parametric step makes the next cost more, so a long run of keys is a plain loop.
        too_few = f"lt({self._extra_count}, {self._shape.least_extra})"
        run, after_run = (
            self._lark.rule(f"{other} ({self._separator} {other})*"),
            self._lark.new_name(),
        )
        self._define_after(after_run, self._declared, others_may_follow=False)
        return [
            f"{counted} %if {_all(in_turn, too_few)}",
            f"{run} {after_run}::_ %if {_all(in_turn, f'not({too_few})')}",
        ]

    def _define_after(self, name: str, following: str, *, others_may_follow: bool) -> None:
        """What comes after a member. A separator is allowed only if some member can follow it."""
        has_enough = f"ge({self._extra_count}, {self._shape.least_extra})"
        alternatives = [f"{self._closer} %if {_all(self._required_are_written, has_enough)}"]
        if others_may_follow or self._tracked < len(self._optional):
            extra_is_left = self._has_room
        elif self._optional:
            extra_is_left = _all(f"not(is_ones([0:{self._tracked}]))", self._has_room)
        else:
            extra_is_left = "not(true)"
        if others_may_follow or self._required or self._optional:
            any_is_left = f"or(not({self._required_are_written}), {extra_is_left})"
            alternatives.append(f"{self._separator} {following}::_ %if {any_is_left}")
        self._lark.define(f"{name}::_", *alternatives)


def _all(*conditions: str) -> str:
    return reduce(lambda one, other: f"and({one}, {other})", conditions)
