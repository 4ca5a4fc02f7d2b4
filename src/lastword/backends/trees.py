"""A list of records in a store, as a tree whose nodes are named by what they hold.

Lists that start alike therefore share their nodes. Adding to a list costs one new node on each
level, and reading one costs a lookup for each level. With three names to a node:

    [a b c d]      top ─┬─ (a b c)        [a b c d e]    top' ─┬─ (a b c), the same record
                        └─ (d)                                 └─ (d e)
"""

import hashlib
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from typing import NamedTuple

from lastword.backends.stores import Record, Store

_FAN_OUT = 16


class Tree(NamedTuple):
    top: str
    levels: int


def named_by_content(value: bytes, kind: str = "", needs: Sequence[str] = ()) -> Record:
    digest = urlsafe_b64encode(hashlib.sha256(value).digest()[:18]).decode()
    return Record(kind + digest, value, needs)


def build(names: Sequence[str]) -> tuple[Tree, list[Record]]:
    """The tree of a list, and its nodes from the bottom up."""
    nodes: list[Record] = []
    levels = 0
    while not levels or len(names) > 1:
        groups = [names[at : at + _FAN_OUT] for at in range(0, len(names), _FAN_OUT)] or [[]]
        level = [named_by_content(" ".join(group).encode(), "node:", group) for group in groups]
        nodes += level
        names = [node.name for node in level]
        levels += 1
    return Tree(names[0], levels), nodes


async def read(store: Store, caller: str, tree: Tree) -> tuple[list[str], set[str]] | None:
    """The list and the names of its nodes, or None if it is no longer stored."""
    names, nodes = [tree.top], set[str]()
    for _ in range(tree.levels):
        nodes.update(names)
        values = await store.get(caller, names)
        if None in values:
            return None
        names = b" ".join(filter(None, values)).decode().split()
    return names, nodes
