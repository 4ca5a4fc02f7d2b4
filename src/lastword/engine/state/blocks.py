"""Which KV block belongs to which sequence, and the prefix cache. There are no tensors here.

Every block is in exactly one of four places:

- *in use* by one or more sequences, with a count in `_users`;
- *idle*: nobody uses it, but it still holds a published prefix, and can be adopted or evicted;
- *free*: it was used, and holds nothing;
- *untouched*: never used, or trimmed since, so it has no memory from the system.

A full block is published under its own tokens and the prefix before it. Only full blocks are ever
shared, so a shared block is never written to.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeAlias

from lastword.runners.interface import Capacity, Variant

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
    def __init__(
        self, total: int, size: int, keep: int, *, sharing: bool = True, warm: int = 0
    ) -> None:
        """While more than `keep` blocks are idle, a new block is taken from the oldest of them.

        The first `warm` blocks already have their memory.
        """
        self.total = total
        self.limit = total
        """How many may be in use. A sequence that is alone may go past it, so none is ever stuck."""
        self.held: Counter[str] = Counter()
        """How many are in use by each caller. No block is shared between two."""
        self.size = size
        self._keep = keep
        self._sharing = sharing
        self._touched = warm
        self._free = list(reversed(range(warm)))
        self._trimmed: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._prefixes: dict[PrefixKey, _Prefix] = {}
        self._keys: dict[int, PrefixKey] = {}
        self._serials = count()

    @classmethod
    def of(cls, capacity: Capacity, cached_tokens: int) -> "BlockPool":
        """For a runner's blocks. Its cache of past prompts grows to `cached_tokens`."""
        total, size = capacity.block_count, capacity.block_size
        keep = total if capacity.reserved else cached_tokens // size
        return cls(total, size, keep, sharing=capacity.paged, warm=min(total, capacity.warm_blocks))

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.limit - len(self._users)

    @property
    def resident(self) -> int:
        return self._touched - len(self._trimmed)

    def counts(self) -> dict[str, int]:
        used, cached = self.in_use, len(self._idle)
        return {"used": used, "cached": cached, "free": self.total - used - cached}

    def needed(self, table: BlockTable, length: int) -> int:
        return -(-length // self.size) - len(table.blocks)

    def freed_by(self, tables: Iterable[BlockTable]) -> int:
        """How many blocks these tables use, and no others do."""
        uses = Counter(block for table in tables for block in table.blocks)
        return sum(self._users[block] == count for block, count in uses.items())

    def grow(self, table: BlockTable, length: int) -> bool:
        """Give a table room for `length` tokens, or return False and change nothing."""
        needed = self.needed(table, length)
        if needed <= 0:
            return True
        is_alone = self.in_use == len(table.blocks)
        if needed > (self.total if is_alone else self.limit) - self.in_use:
            return False
        for _ in range(needed):
            table.blocks.append(self._use(self._take(), table))
        return True

    def trim(self, keep: int) -> list[int]:
        """Unused blocks whose memory is to be given back, so that at most `keep` have any."""
        count = min(self.resident - keep, self.resident - self.in_use)
        self._free.sort()  # Neighbours go together, which frees whole pages.
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._trimmed += blocks
        return blocks

    def release(self, table: BlockTable) -> None:
        # Last block first, so that a prefix is evicted later than what follows it.
        for block in reversed(table.blocks):
            self._drop(block, table)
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
            self._use(prefix.block, table)
            if table.published < len(table.blocks):
                self._drop(table.blocks[table.published], table)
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
            if self._trimmed:
                return self._trimmed.pop()
            if self._touched < self.total:
                self._touched += 1
                return self._touched - 1
        return self._evict()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._prefixes[self._keys.pop(block)]
        return block

    def _use(self, block: int, table: BlockTable) -> int:
        if block not in self._users:
            self.held[table.caller] += 1
        self._users[block] = self._users.get(block, 0) + 1
        return block

    def _drop(self, block: int, table: BlockTable) -> None:
        self._users[block] -= 1
        if not self._users[block]:
            del self._users[block]
            self.held[table.caller] -= 1
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)
