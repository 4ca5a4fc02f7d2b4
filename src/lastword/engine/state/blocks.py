"""Which KV block belongs to which sequence, and the prefix cache. There are no tensors here.

Every block is in exactly one of four places:

- *in use* by one or more sequences, with a count in `_users`;
- *idle*: nobody uses it, but it still holds a published prefix, and can be adopted or evicted;
- *free*: it was used, and holds nothing;
- *untouched*: never used, so the system has not yet given its memory.

A full block is published under its own tokens and the prefix before it. Only full blocks are ever
shared, so a shared block is never written to.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeAlias

from lastword.runners.interface import Variant

PrefixKey: TypeAlias = tuple[Hashable, tuple[int, ...]]
"""What came before a block, and its tokens."""


class _Prefix(NamedTuple):
    block: int
    serial: int
    """Names this prefix. Unlike a block's number, it is never used again."""


@dataclass
class BlockTable:
    """One sequence's blocks. It shares prefixes only with the same caller and the same variant."""

    caller: str
    variant: Variant = field(default_factory=Variant)
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    published: int = 0
    """How many leading blocks are full and known to the prefix cache."""
    last_serial: int | None = None
    """That of the prefix which ends with the last published block."""


class BlockPool:
    def __init__(self, total: int, size: int, keep: int, *, sharing: bool = True) -> None:
        """While more than `keep` blocks are idle, a new block is taken from the oldest of them."""
        self.total = total
        self.size = size
        self._keep = keep
        self._sharing = sharing
        self._touched = 0
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._prefixes: dict[PrefixKey, _Prefix] = {}
        self._keys: dict[int, PrefixKey] = {}
        self._serials = count()

    @property
    def in_use(self) -> int:
        return len(self._users)

    def counts(self) -> dict[str, int]:
        used, cached = self.in_use, len(self._idle)
        return {"used": used, "cached": cached, "free": self.total - used - cached}

    def grow(self, table: BlockTable, length: int) -> bool:
        """Give a table room for `length` tokens, or return False and change nothing."""
        needed = -(-length // self.size) - len(table.blocks)
        if needed > self.total - self.in_use:
            return False
        for _ in range(needed):
            block = self._take()
            self._users[block] = 1
            table.blocks.append(block)
        return True

    def release(self, table: BlockTable) -> None:
        # Last block first, so that a prefix is evicted later than what follows it.
        for block in reversed(table.blocks):
            self._drop(block)
        table.blocks, table.published, table.last_serial = array("i"), 0, None

    def adopt(self, table: BlockTable, tokens: Sequence[int]) -> int:
        """Share the cached blocks that come next. Returns the position where they end, or 0.

        The last token is never covered, since it has to be run to give logits.
        """
        end = 0
        while (table.published + 1) * self.size < len(tokens):
            prefix = self._prefixes.get(self._next_key(table, tokens))
            if prefix is None:
                break
            self._idle.pop(prefix.block, None)
            self._users[prefix.block] = self._users.get(prefix.block, 0) + 1
            if table.published < len(table.blocks):
                self._drop(table.blocks[table.published])
                table.blocks[table.published] = prefix.block
            else:
                table.blocks.append(prefix.block)
            table.published, table.last_serial = table.published + 1, prefix.serial
            end = table.published * self.size
        return end

    def publish(self, table: BlockTable, tokens: Sequence[int], length: int) -> None:
        """Offer the full blocks within the first `length` tokens to other sequences."""
        while self._sharing and (table.published + 1) * self.size <= length:
            key, block = self._next_key(table, tokens), table.blocks[table.published]
            if key not in self._prefixes:
                self._prefixes[key], self._keys[block] = _Prefix(block, next(self._serials)), key
            table.published, table.last_serial = table.published + 1, self._prefixes[key].serial

    def forget(self) -> None:
        """Trust no cached prefix, as after a step that failed halfway."""
        self._free += self._idle
        for index in (self._idle, self._prefixes, self._keys):
            index.clear()

    def _next_key(self, table: BlockTable, tokens: Sequence[int]) -> PrefixKey:
        start = table.published * self.size
        before = table.last_serial if table.published else (table.caller, table.variant)
        return before, tuple(tokens[start : start + self.size])

    def _take(self) -> int:
        if len(self._idle) <= self._keep:
            if self._free:
                return self._free.pop()
            if self._touched < self.total:
                self._touched += 1
                return self._touched - 1
        block, _ = self._idle.popitem(last=False)
        del self._prefixes[self._keys.pop(block)]
        return block

    def _drop(self, block: int) -> None:
        self._users[block] -= 1
        if not self._users[block]:
            del self._users[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)
