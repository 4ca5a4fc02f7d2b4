"""Which KV block belongs to whom, and which prefixes the blocks still hold. No tensors here."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeAlias

Key: TypeAlias = tuple[Hashable, tuple[int, ...]]
"""What came before a block, and its tokens."""


class _Entry(NamedTuple):
    block: int
    serial: int
    """Names this prefix. Unlike a block's number, it is never used again."""


@dataclass
class Table:
    """One sequence's blocks."""

    scope: str
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    far: bool = False
    """As in `Segment`. Near and far sequences cannot share blocks."""
    published: int = 0
    """How many leading blocks are full and known to the pool."""
    parent: Hashable = None


class BlockPool:
    def __init__(self, total: int, size: int, keep: int, *, sharing: bool = True) -> None:
        """While more than `keep` idle blocks are cached, a new block is the oldest of them."""
        self.total = total
        self.size = size
        self._keep = keep
        self._sharing = sharing
        self._untouched = 0
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._entries: dict[Key, _Entry] = {}
        self._keys: dict[int, Key] = {}
        self._serials = count()

    @property
    def in_use(self) -> int:
        return len(self._users)

    def counts(self) -> dict[str, int]:
        used, cached = self.in_use, len(self._idle)
        return {"used": used, "cached": cached, "free": self.total - used - cached}

    def grow(self, table: Table, length: int) -> bool:
        """Give a table room for `length` tokens, or return False and change nothing."""
        needed = -(-length // self.size) - len(table.blocks)
        if needed > self.total - self.in_use:
            return False
        for _ in range(needed):
            block = self._take()
            self._users[block] = 1
            table.blocks.append(block)
        return True

    def release(self, table: Table) -> None:
        for block in reversed(table.blocks):  # So a prefix outlives what follows it.
            self._drop(block)
        table.blocks, table.published, table.parent = array("i"), 0, None

    def adopt(self, table: Table, tokens: Sequence[int]) -> int:
        """Share the cached blocks that come next, short of the last token. Returns their end, or 0."""
        end = 0
        while (table.published + 1) * self.size < len(tokens):
            entry = self._entries.get(self._next_key(table, tokens))
            if entry is None:
                break
            self._idle.pop(entry.block, None)
            self._users[entry.block] = self._users.get(entry.block, 0) + 1
            if table.published < len(table.blocks):
                self._drop(table.blocks[table.published])
                table.blocks[table.published] = entry.block
            else:
                table.blocks.append(entry.block)
            table.published, table.parent = table.published + 1, entry.serial
            end = table.published * self.size
        return end

    def publish(self, table: Table, tokens: Sequence[int], length: int) -> None:
        """Offer the full blocks within the first `length` tokens to other sequences."""
        while self._sharing and (table.published + 1) * self.size <= length:
            key, block = self._next_key(table, tokens), table.blocks[table.published]
            if key not in self._entries:
                self._entries[key], self._keys[block] = _Entry(block, next(self._serials)), key
            table.published, table.parent = table.published + 1, self._entries[key].serial

    def forget(self) -> None:
        """Trust no cached prefix, as after a step that failed halfway."""
        self._free += self._idle
        for index in (self._idle, self._entries, self._keys):
            index.clear()

    def _next_key(self, table: Table, tokens: Sequence[int]) -> Key:
        start = table.published * self.size
        before = table.parent if table.published else (table.scope, table.far)
        return before, tuple(tokens[start : start + self.size])

    def _take(self) -> int:
        if len(self._idle) <= self._keep:
            if self._free:
                return self._free.pop()
            if self._untouched < self.total:
                self._untouched += 1
                return self._untouched - 1
        block, _ = self._idle.popitem(last=False)
        del self._entries[self._keys.pop(block)]
        return block

    def _drop(self, block: int) -> None:
        self._users[block] -= 1
        if not self._users[block]:
            del self._users[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)
