"""A schema's `pattern` as a Lark terminal that matches whole strings, in any spelling.

A pattern matches anywhere in a string, and a terminal matches all of it. So "any text" is added at
each end that has no anchor. A lookahead in the outermost sequence is an intersection with all that
follows it: `a(?=b.*)rest` becomes `a (rest & b.*)`.
"""

from functools import lru_cache

from lastword.engine.grammar.characters import ALL, Spelling, either
from lastword.engine.grammar.regex_parser import (
    Alternation,
    Anchor,
    Concatenation,
    Lookahead,
    Node,
    OneOf,
    Repetition,
    UnsupportedPatternError,
    parse,
)

_ANY_TEXT = Repetition(OneOf(ALL), 0, None)
_EMPTY = Concatenation(())


@lru_cache(maxsize=1024)
def pattern_terminal(pattern: str, spelling: Spelling) -> str | None:
    """None if the pattern cannot be enforced."""
    try:
        tree = _padded(_padded(parse(pattern), Anchor.START), Anchor.END)
        return _terminal(tree, spelling)
    except UnsupportedPatternError:
        return None


def _padded(node: Node, side: Anchor, *, anchored: bool = False) -> Node:
    """Take the anchors off one side of a node, and put any text there where it has none.

    `anchored` says that the node is already known to touch that side of the string.
    """
    padding = () if anchored else (_ANY_TEXT,)
    match node:
        case Anchor() if node is side:
            return _EMPTY
        case Alternation(options) if _has(node, side):
            return Alternation(tuple(_padded(each, side, anchored=anchored) for each in options))
        case Repetition(item, 0, 1) if _has(node, side):
            return _padded(Alternation((item, _EMPTY)), side, anchored=anchored)
        case Concatenation(items) if _has(node, side):
            inward = _inward(items, side)
            padded = _padded_items(inward, side, anchored=anchored)
        case Concatenation(items):
            padded = padding + _inward(items, side)
        case _:
            padded = (*padding, node)
    return Concatenation(_inward(padded, side))


def _inward(items: tuple[Node, ...], side: Anchor) -> tuple[Node, ...]:
    return items if side is Anchor.START else items[::-1]


def _padded_items(items: tuple[Node, ...], side: Anchor, *, anchored: bool) -> tuple[Node, ...]:
    """The same for a sequence, given from that side inward. Lookaheads take up no characters."""
    leading: list[Node] = []
    for index, item in enumerate(items):
        if item is side:
            anchored = True
        elif isinstance(item, Lookahead) and side is Anchor.START:
            leading.append(item)
        else:
            rest = (_padded(item, side, anchored=anchored), *items[index + 1 :])
            break
    else:
        rest = () if anchored else (_ANY_TEXT,)
    if leading and not anchored:
        raise UnsupportedPatternError
    lookaheads = (
        Lookahead(_padded(each.item, side, anchored=True), each.negative)
        for each in leading
        if isinstance(each, Lookahead)
    )
    return (*lookaheads, *rest)


def _has(node: Node, anchor: Anchor) -> bool:
    match node:
        case Concatenation(children) | Alternation(children):
            return any(_has(child, anchor) for child in children)
        case Repetition(item):
            return _has(item, anchor)
        case _:
            return node is anchor


def _terminal(node: Node, spelling: Spelling) -> str:
    """For a node that runs to the end of the string."""
    if isinstance(node, Alternation):
        return f"({' | '.join(_terminal(option, spelling) for option in node.options)})"
    items = _flattened(node)
    for index, item in enumerate(items):
        before, after = Concatenation(items[:index]), Concatenation(items[index + 1 :])
        if isinstance(item, Lookahead):
            seen = _terminal(_padded(item.item, Anchor.END), spelling)
            rest = f"({_terminal(after, spelling)} & {'~' if item.negative else ''}{seen})"
            return f"(/{_regex(before, spelling)}/ {rest})"
    return f"/{_regex(node, spelling)}/"


def _flattened(node: Node) -> tuple[Node, ...]:
    if not isinstance(node, Concatenation):
        return (node,)
    return tuple(part for item in node.items for part in _flattened(item))


def _regex(node: Node, spelling: Spelling) -> str:
    match node:
        case OneOf(ranges):
            return spelling(ranges)
        case Concatenation(items):
            return "".join(_regex(item, spelling) for item in items) or "(?:)"
        case Alternation(options):
            return either(_regex(option, spelling) for option in options)
        case Repetition(item, least, most):
            return f"(?:{_regex(item, spelling)}){{{least},{'' if most is None else most}}}"
        case Lookahead() | Anchor():
            raise UnsupportedPatternError
