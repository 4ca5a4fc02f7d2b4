"""Bounds on a grammar's size, checked before llguidance sees it."""

import re

MAX_CHARACTERS = 4 << 20
MAX_RULE_DEPTH = 2000
"""llguidance compiles a rule within the first rule that names it, by recursion that has no bound.

Each rule and each pair of brackets is a level. A few thousand more overflow its stack, which ends
the whole process.
"""

_PIECE = re.compile(
    r'"(?:\\.|[^"\\\n])*"|/(?:\\.|[^/\\\n])+/'
    r"|^[ \t?!]*(?P<defined>[\w-]+)(?:::_)?(?:\[[^\]\n]*\])?[ \t]*:(?!:)"
    r"|(?P<used>[\w-]+)|(?P<open>[(\[])|(?P<close>[)\]])",
    re.MULTILINE,
)


class TooLargeError(Exception):
    """A schema or a grammar would take too much work to compile."""


def check_depth(lark: str) -> None:
    """Walks the rules in the order in which llguidance will."""
    uses = _uses(lark)
    path = [(0, iter([(name, 0) for name in ("start", *uses)]))]
    while path:
        depth, remaining = path[-1]
        if depth > MAX_RULE_DEPTH:
            raise TooLargeError(f"its rules nest more than {MAX_RULE_DEPTH} deep")
        name, brackets = next(remaining, (None, 0))
        if name is None:
            path.pop()
        elif name in uses:
            path.append((depth + 1 + brackets, iter(uses.pop(name))))


def _uses(lark: str) -> dict[str, list[tuple[str, int]]]:
    """For each rule, the names in it, each with the number of brackets around it."""
    uses: dict[str, list[tuple[str, int]]] = {}
    current: list[tuple[str, int]] = []
    brackets = 0
    for piece in _PIECE.finditer(lark):
        match piece.lastgroup:
            case "defined":
                current, brackets = uses.setdefault(piece["defined"], []), 0
            case "used":
                current.append((piece["used"], brackets))
            case "open":
                brackets += 1
            case "close":
                brackets = max(brackets - 1, 0)
    return uses
