"""Which of a runner's blocks are in use, and which hold something worth keeping.

Every block is in exactly one of four places:

- *in use* by one or more sequences, with a count in `_users`;
- *idle*: nobody uses it, but it still belongs to a cache entry, and can be adopted or evicted;
- *free*: it was used, and holds nothing;
- *untouched*: never used, or trimmed since, so it has no memory from the system.

An entry's blocks are used together and evicted together. They are never written to again.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import NamedTuple


class Entry(NamedTuple):
    blocks: tuple[int, ...]
    serial: int
    """Names what it holds. Unlike a block's number, it is never used again."""


class Allocator:
    def __init__(self, total: int, keep: int, warm: int) -> None:
        """While more than `keep` blocks are idle, a new block is taken from the oldest of them.

        The first `warm` blocks already have their memory.
        """
        self.total = total
        self.limit = total
        """How many may be in use. A sequence that is alone may go past it, so none is ever stuck."""
        self.held: Counter[str] = Counter()
        """How many are in use by each caller. No block is shared between two."""
        self._keep = keep
        self._touched = warm
        self._free = list(reversed(range(warm)))
        self._trimmed: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._users: dict[int, int] = {}
        self._entries: dict[Hashable, Entry] = {}
        self._keys: dict[int, Hashable] = {}
        self._serials = count()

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

    def trim(self, keep: int) -> list[int]:
        """Unused blocks whose memory is to be given back, so that at most `keep` have any."""
        count = min(self.resident - keep, self.resident - self.in_use)
        self._free.sort()  # Neighbours go together, which frees whole pages.
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._trimmed += blocks
        return blocks

    def forget(self) -> None:
        """Trust no cache entry, as after a step that failed halfway."""
        self._free += self._idle
        for index in (self._idle, self._entries, self._keys):
            index.clear()

    def _take(self, count: int, caller: str) -> list[int]:
        return self._use([self._unused() for _ in range(count)], caller)

    def _use(self, blocks: Iterable[int], caller: str) -> list[int]:
        blocks = list(blocks)
        for block in blocks:
            self._idle.pop(block, None)
            if block not in self._users:
                self.held[caller] += 1
            self._users[block] = self._users.get(block, 0) + 1
        return blocks

    def _drop(self, blocks: Iterable[int], caller: str) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self.held[caller] -= 1
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def _offer(self, key: Hashable, blocks: Sequence[int]) -> int:
        """Make blocks in use the entry for a key, unless others in use are. Returns its serial."""
        old = self._entries.get(key)
        if old and not self._is_idle(key):
            return old.serial
        if old:
            self._remove(key)
        self._entries[key] = Entry(tuple(blocks), old.serial if old else next(self._serials))
        self._keys.update(dict.fromkeys(blocks, key))
        return self._entries[key].serial

    def _is_idle(self, key: Hashable) -> bool:
        return key in self._entries and self._entries[key].blocks[0] in self._idle

    def _refresh(self, key: Hashable) -> None:
        """Make an idle entry the last to be evicted."""
        if self._is_idle(key):
            for block in self._entries[key].blocks:
                self._idle.move_to_end(block)

    def _remove(self, key: Hashable) -> None:
        for block in self._entries.pop(key).blocks:
            del self._keys[block]
            if block in self._idle:
                del self._idle[block]
                self._free.append(block)

    def _unused(self) -> int:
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
        self._remove(self._keys[next(iter(self._idle))])
        return self._free.pop()
