"""Bytes that expire: in this process, or in Redis for several."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol

from lastword import logs
from lastword.core.errors import LastwordError, RequestError


class Store(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes) -> None: ...

    async def delete(self, key: str) -> bool: ...

    async def close(self) -> None: ...


class MemoryStore:
    """When it is full, the oldest entries go first."""

    def __init__(self, seconds: float, capacity: int) -> None:
        self._seconds = seconds
        self._room = self._capacity = capacity
        self._entries: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    async def get(self, key: str) -> bytes | None:
        self._trim()
        return self._entries[key][1] if key in self._entries else None

    async def put(self, key: str, value: bytes) -> None:
        self._remove(key)
        if len(value) <= self._capacity:
            self._entries[key] = time.monotonic() + self._seconds, value
            self._room -= len(value)
            self._trim()

    async def delete(self, key: str) -> bool:
        self._trim()
        return self._remove(key)

    async def close(self) -> None:
        self._entries.clear()

    def _remove(self, key: str) -> bool:
        entry = self._entries.pop(key, None)
        self._room += len(entry[1]) if entry else 0
        return entry is not None

    def _trim(self) -> None:
        while self._entries:
            key, (deadline, _) = next(iter(self._entries.items()))
            if self._room >= 0 and deadline > time.monotonic():
                return
            self._remove(key)


class RedisStore:
    """Redis's own `maxmemory` bounds the total. `capacity` bounds one entry."""

    def __init__(self, url: str, seconds: float, capacity: int) -> None:
        try:
            import redis.asyncio
        except ImportError:
            raise LastwordError(
                "redis is set, so install the extra: pip install '.[redis]'"
            ) from None
        self._failure = redis.RedisError
        self._redis = redis.asyncio.Redis.from_url(url, socket_timeout=2, socket_connect_timeout=2)
        self._milliseconds = max(1, int(seconds * 1000))
        self._capacity = capacity

    async def get(self, key: str) -> bytes | None:
        with self._reachable():
            value = await self._redis.get(key)
        return value if isinstance(value, bytes) else None

    async def put(self, key: str, value: bytes) -> None:
        if len(value) <= self._capacity:
            with self._reachable():
                await self._redis.set(key, value, px=self._milliseconds)

    async def delete(self, key: str) -> bool:
        with self._reachable():
            return bool(await self._redis.delete(key))

    async def close(self) -> None:
        await self._redis.aclose()

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except self._failure as error:
            logs.warning("Redis failed", error=type(error).__name__)
            raise RequestError("the Redis store cannot be reached", status=503) from error
