"""Records that expire, kept apart for each caller: in this process, or in Redis for several.

Both stores keep these rules. `stores.lua` is their other half, which Redis runs atomically.

- An *entry* is a record that was put for its own sake. It lasts until it expires, is deleted, or
  is evicted to make room for a newer entry of the same caller.
- Any other record lasts exactly as long as some record needs it. So an entry is there with all
  that it needs, or not at all, and nothing of a deleted entry stays unless another needs it too.
- A name that records need always stands for the same value, which is stored once.
"""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

from lastword import logs
from lastword.core.errors import LastwordError, RequestError

RECORD_BYTES = 400
"""About what either store spends on a record, apart from its value and its needs."""
_NEED_BYTES = 48


class Record(NamedTuple):
    name: str
    """It holds no whitespace."""
    value: bytes
    needs: Sequence[str] = ()

    @property
    def size(self) -> int:
        return len(self.value) + RECORD_BYTES + _NEED_BYTES * len(self.needs)


class Put(Enum):
    STORED = 0
    INCOMPLETE = 1
    """A needed record was neither given nor in the store. Nothing was stored."""
    TOO_LARGE = 2


class Room(NamedTuple):
    seconds: float
    capacity: int
    """The most bytes of one entry. In memory, also of one caller."""
    shares: int
    """How many callers can fill their room at once."""


class Store(Protocol):
    room: Room

    async def get(self, caller: str, names: Sequence[str]) -> list[bytes | None]: ...

    async def put(self, caller: str, entry: Record, needed: Sequence[Record] = ()) -> Put:
        """`needed` may leave out what is stored already. Each comes after those that it needs."""

    async def delete(self, caller: str, name: str) -> bool: ...

    async def close(self) -> None: ...


@dataclass(slots=True)
class _Held:
    record: Record
    holders: int = 0


@dataclass(slots=True)
class _Share:
    """What one caller has in memory."""

    records: dict[str, _Held] = field(default_factory=dict)
    entries: OrderedDict[str, None] = field(default_factory=OrderedDict)
    """Oldest first."""
    size: int = 0


class MemoryStore:
    """If more callers fill it than it has shares for, the one that holds the most gives way."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self.size = 0
        self._shares: dict[str, _Share] = {}
        self._deadlines: OrderedDict[tuple[str, str], float] = OrderedDict()

    async def get(self, caller: str, names: Sequence[str]) -> list[bytes | None]:
        self._expire()
        records = self._shares[caller].records if caller in self._shares else {}
        return [held.record.value if held else None for held in map(records.get, names)]

    async def put(self, caller: str, entry: Record, needed: Sequence[Record] = ()) -> Put:
        self._expire()
        self._remove(caller, entry.name)
        share = self._shares.get(caller) or _Share()
        new = {each.name: each for each in (*needed, entry) if each.name not in share.records}
        needs = [name for record in new.values() for name in record.needs]
        if not all(name in new or name in share.records for name in needs):
            return Put.INCOMPLETE
        added = sum(record.size for record in new.values())
        if added > self.room.capacity:
            return Put.TOO_LARGE

        share.records.update((name, _Held(record)) for name, record in new.items())
        for name in (*needs, entry.name):
            share.records[name].holders += 1
        share.entries[entry.name] = None
        share.size += added
        self.size += added
        self._shares[caller] = share
        self._deadlines[caller, entry.name] = time.monotonic() + self.room.seconds

        while share.size > self.room.capacity:
            self._evict_oldest(caller)
        while self.size > self.room.capacity * self.room.shares:
            self._evict_oldest(max(self._shares, key=lambda each: self._shares[each].size))
        return Put.STORED if entry.name in share.entries else Put.TOO_LARGE

    async def delete(self, caller: str, name: str) -> bool:
        self._expire()
        return self._remove(caller, name)

    async def close(self) -> None:
        self._shares.clear()
        self._deadlines.clear()
        self.size = 0

    def _evict_oldest(self, caller: str) -> None:
        self._remove(caller, next(iter(self._shares[caller].entries)))

    def _expire(self) -> None:
        while self._deadlines:
            (caller, name), deadline = next(iter(self._deadlines.items()))
            if deadline > time.monotonic():
                return
            self._remove(caller, name)

    def _remove(self, caller: str, entry: str) -> bool:
        if self._deadlines.pop((caller, entry), None) is None:
            return False
        share = self._shares[caller]
        del share.entries[entry]
        released = [entry]
        while released:
            held = share.records[released.pop()]
            held.holders -= 1
            if not held.holders:
                del share.records[held.record.name]
                share.size -= held.record.size
                self.size -= held.record.size
                released += held.record.needs
        if not share.entries:
            del self._shares[caller]
        return True


def redis_client(url: str) -> tuple[Any, type[Exception]]:
    """A client whose callers queue for its connections, and the error that it raises."""
    try:
        import redis.asyncio
    except ImportError:
        raise LastwordError("redis is set, so install the extra: pip install '.[redis]'") from None
    pool = redis.asyncio.BlockingConnectionPool.from_url(
        url, max_connections=32, timeout=2, socket_timeout=2, socket_connect_timeout=2
    )
    return redis.asyncio.Redis.from_pool(pool), redis.RedisError


class RedisStore:
    """A caller's records are one hash, `PREFIX:CALLER`, bounded by a share of `maxmemory`."""

    def __init__(self, url: str, prefix: str, room: Room) -> None:
        self._redis, self._failure = redis_client(url)
        self.room = room
        self._prefix = prefix
        self._script = self._redis.register_script(
            files(__package__).joinpath("stores.lua").read_text()
        )

    async def get(self, caller: str, names: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = await self._run(caller, "get", " ".join(names))
        large = [index for index, value in enumerate(values) if isinstance(value, int)]
        if large:  # The script leaves these out, since Lua would copy and hash all their bytes.
            fields = [f"value:{names[index]}" for index in large]
            with self._reachable():
                found = await self._redis.hmget(self._key(caller), fields)
            for index, value in zip(large, found, strict=True):
                values[index] = value
        return values

    async def put(self, caller: str, entry: Record, needed: Sequence[Record] = ()) -> Put:
        milliseconds = max(1, int(self.room.seconds * 1000))
        arguments: list[str | bytes | int] = [milliseconds, self.room.capacity, self.room.shares]
        for record in (*needed, entry):
            arguments += record.name, record.value, " ".join(record.needs), record.size
        return Put(await self._run(caller, "put", *arguments))

    async def delete(self, caller: str, name: str) -> bool:
        return bool(await self._run(caller, "delete", name))

    async def get_key(self, key: str) -> bytes | None:
        """A plain Redis string, outside any caller's records."""
        with self._reachable():
            value: bytes | None = await self._redis.get(key)
        return value

    async def delete_key(self, key: str) -> bool:
        with self._reachable():
            return bool(await self._redis.delete(key))

    async def close(self) -> None:
        await self._redis.aclose()

    def _key(self, caller: str) -> str:
        return f"{self._prefix}:{caller}"

    async def _run(self, caller: str, *arguments: str | bytes | int) -> Any:
        with self._reachable():
            return await self._script([self._key(caller)], arguments)

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except self._failure as error:
            logs.warning("Redis failed", error=type(error).__name__)
            raise RequestError(
                "the Redis store cannot be reached, or is full", status=503
            ) from error
