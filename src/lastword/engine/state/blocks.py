"""Which blocks belong to which sequence, and the prefix cache. There are no tensors here.

A sequence holds up to three kinds of block, as its runner's `Capacity` says:

- KV blocks, for all its positions. A full one is published under its own tokens and the prefix
  before it. Only full blocks are ever shared, so a shared block is never written to.
- Window blocks, for the sliding layers. They are published with the KV block of their positions, and
  let go once they are behind the window.
- State blocks, for the recurrent layers. They change with every token, so what is published is a
  *snapshot*: a copy, made after the step that reached a block's edge. Adopting one copies it again.

The three are evicted separately. A sequence can resume at any edge for which the cache has all the
KV blocks before it, the window blocks that it can see, and a snapshot.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from lastword.engine.state.allocator import Allocator
from lastword.runners.interface import Capacity, Segment, Variant

_WINDOW, _STATE = "window", "state"
"""With the serial of a prefix, these are the keys of its last window blocks and of its snapshot."""


def _no_blocks() -> "array[int]":
    return array("i")


@dataclass
class BlockTable:
    """One sequence's blocks. It shares prefixes only with the same caller and the same variant."""

    caller: str
    variant: Variant = field(default_factory=Variant)
    blocks: "array[int]" = field(default_factory=_no_blocks)
    window: "array[int]" = field(default_factory=_no_blocks)
    passed: int = 0
    """How many leading entries of `window` are no longer held."""
    state: "array[int]" = field(default_factory=_no_blocks)
    serials: list[int] = field(default_factory=list)
    """For each leading block that is full and published, that of the prefix which it ends."""
    branch: int = 0
    """Where its tokens were last seen to part from a cached prefix."""
    snapshots: list[Hashable] = field(default_factory=list)
    """Those that it has adopted or made, apart from `latest`."""
    latest: Hashable = None
    """A snapshot that its next one replaces."""

    @property
    def held(self) -> "array[int]":
        return self.blocks + self.window[self.passed :] + self.state

    def segment(
        self, tokens: Sequence[int], start: int, wanted: int, sequence_id: int, drafts: int = 0
    ) -> Segment:
        blocks, variant = self.blocks, self.variant
        return Segment(
            tokens, start, blocks, wanted, sequence_id, variant, self.window, self.state, drafts
        )


class BlockPool(Allocator):
    def __init__(
        self,
        capacity: Capacity,
        cached_tokens: int,
        copy: Callable[[Sequence[int], Sequence[int]], None],
    ) -> None:
        """The cache of past prompts grows to `cached_tokens`. `copy` is `Runner.copy`."""
        total = capacity.block_count
        keep = total if capacity.reserved else capacity.cached_blocks(cached_tokens)
        super().__init__(total, keep, min(total, capacity.warm_blocks))
        self.size = capacity.block_size
        self._capacity = capacity
        self._copy = copy

    def needed(self, table: BlockTable, length: int, computed: int = 0) -> int:
        return sum(self._lacking(table, length, computed))

    def freed_by(self, tables: Iterable[BlockTable]) -> int:
        """How many blocks these tables use, and no others do."""
        uses = Counter(block for table in tables for block in table.held)
        return sum(self._users[block] == count for block, count in uses.items())

    def grow(self, table: BlockTable, length: int, computed: int = 0) -> bool:
        """Give a table room for `length` tokens, or return False and give it nothing.

        Its window moves up to `computed`, and gets room for as far as one step can go from there.
        """
        behind = self._window_start(computed) * self._capacity.window_blocks
        if behind > table.passed:
            self._drop(table.window[table.passed : behind], table.caller)
            table.passed = behind
        lacking = self._lacking(table, length, computed)
        if any(lacking):
            is_alone = self.in_use == len(table.held)
            if sum(lacking) > (self.total if is_alone else self.limit) - self.in_use:
                return False
            for held, count in zip((table.blocks, table.window, table.state), lacking, strict=True):
                held.extend(self._take(count, table.caller))
        if table.state and table.state[0] in self._keys:
            self._own_state(table)
        return True

    def release(self, table: BlockTable) -> None:
        # What depends on a prefix goes first, so that it is evicted first.
        self._drop(table.state, table.caller)
        for key in (*table.snapshots, table.latest):
            self._refresh(key)
        self._drop(table.window[table.passed :], table.caller)
        self._drop(reversed(table.blocks), table.caller)
        table.blocks, table.window, table.state = _no_blocks(), _no_blocks(), _no_blocks()
        table.passed, table.branch, table.latest = 0, 0, None
        table.serials, table.snapshots = [], []

    def adopt(self, table: BlockTable, tokens: Sequence[int]) -> int:
        """Share what comes next in the cache. Returns the position to resume at, or 0.

        The last token is never covered, since it has to be run to give logits. After this, the table
        must `grow` before it is used.
        """
        own = len(table.serials)
        found: list[int] = []
        while (len(table.serials) + 1) * self.size < len(tokens):
            if not (entry := self._entries.get(self._next_key(table, tokens))):
                break
            table.serials.append(entry.serial)
            found += entry.blocks
        if not found:
            return 0
        end = self._last_resumable(table.serials, own)
        if len(table.serials) > end + 2:  # Any nearer, and a snapshot would save little.
            table.branch = len(table.serials) * self.size
        del table.serials[end:]
        if end == own:
            return 0
        replaced = table.blocks[own:end] + table.window[table.passed :] + table.state
        table.blocks[own:end] = array("i", self._use(found[: end - own], table.caller))
        if self._capacity.window_blocks:
            start = self._window_start(end * self.size)
            table.passed = start * self._capacity.window_blocks
            table.window = array("i", [0]) * table.passed
            for serial in table.serials[start:]:
                table.window.extend(self._use(self._entries[_WINDOW, serial].blocks, table.caller))
        if self._capacity.state_blocks:
            table.snapshots.append(key := (_STATE, table.serials[-1]))
            table.state = array("i", self._use(self._entries[key].blocks, table.caller))
        self._drop(replaced, table.caller)
        return end * self.size

    def publish(self, table: BlockTable, tokens: Sequence[int], length: int) -> None:
        """Offer the full blocks within the first `length` tokens to other sequences."""
        each = self._capacity.window_blocks
        while self._capacity.paged and (len(table.serials) + 1) * self.size <= length:
            index = len(table.serials)
            serial = self._offer(self._next_key(table, tokens), [table.blocks[index]])
            table.serials.append(serial)
            if each and index * each >= table.passed:
                self._offer((_WINDOW, serial), table.window[index * each : (index + 1) * each])

    def snapshot(self, table: BlockTable, position: int, *, lasting: bool) -> None:
        """If there is room, copy a state that can resume at the edge of a published block."""
        key = _STATE, table.serials[position // self.size - 1]
        if self._is_idle(table.latest):
            self._remove(table.latest)
        table.latest = None
        if key in self._entries or self.available < len(table.state):
            return
        blocks = self._take(len(table.state), table.caller)
        self._copy(table.state, blocks)
        self._offer(key, blocks)
        self._drop(blocks, table.caller)
        if lasting:
            table.snapshots.append(key)
        else:
            table.latest = key

    def _lacking(self, table: BlockTable, length: int, computed: int) -> tuple[int, int, int]:
        """How many more KV blocks, window blocks and state blocks a table needs."""
        capacity = self._capacity
        reach = -(-min(length, computed + capacity.max_rows) // self.size)
        return (
            max(0, -(-length // self.size) - len(table.blocks)),
            max(0, reach * capacity.window_blocks - len(table.window)),
            capacity.state_blocks - len(table.state),
        )

    def _window_start(self, position: int) -> int:
        """The first block that the sliding layers see from a position."""
        return max(0, position + 1 - self._capacity.window) // self.size

    def _last_resumable(self, serials: list[int], own: int) -> int:
        """The most blocks of a cached prefix after which a sequence can resume; or else `own`."""
        capacity, end = self._capacity, len(serials)
        while end > own:
            seen = range(self._window_start(end * self.size), end) if capacity.window_blocks else ()
            if capacity.state_blocks and not self._is_idle((_STATE, serials[end - 1])):
                end -= 1
            elif gaps := [i for i in seen if (_WINDOW, serials[i]) not in self._entries]:
                end = gaps[0]
            else:
                return end
        return own

    def _own_state(self, table: BlockTable) -> None:
        """Copy an adopted snapshot. If there is no room for that, take it out of the cache."""
        snapshot = table.state
        if self.available < len(snapshot):
            self._remove(self._keys[snapshot[0]])
            return
        table.state = array("i", self._take(len(snapshot), table.caller))
        self._copy(snapshot, table.state)
        self._drop(snapshot, table.caller)

    def _next_key(self, table: BlockTable, tokens: Sequence[int]) -> Hashable:
        start = len(table.serials) * self.size
        before = table.serials[-1] if table.serials else (table.caller, table.variant)
        return before, tuple(tokens[start : start + self.size])
