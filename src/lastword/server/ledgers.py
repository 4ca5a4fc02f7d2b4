"""The counts behind keys' limits: in this process, or in Redis for several.

A *bucket* has a level that drains evenly, by its limit in each minute. So a key may spend a whole
minute's limit at once, and then goes on at the limit's rate. A *seat* is one running request.
Each operation is atomic, and in Redis uses Redis's clock.
"""

import asyncio
import time
from collections import defaultdict
from typing import Any, Protocol

from lastword import logs
from lastword.backends.stores import redis_client

SEAT_SECONDS = 30.0
"""In Redis a seat lapses after this long unless renewed, so a killed process does not keep it."""
_RETRY_SECONDS = 5.0
"""How long Redis is left alone after it failed."""
_PREFIX = "lastword:limit:1:"


class Ledger(Protocol):
    async def fill(
        self, bucket: str, limit: int, amount: int, room_needed: int = 0
    ) -> tuple[bool, float]:
        """Add to a bucket, unless it lacks the room needed. Gives whether it did, and the level."""

    async def take_seat(self, group: str, limit: int, seat: str) -> bool: ...

    async def leave_seat(self, group: str, seat: str) -> None: ...

    async def close(self) -> None: ...


class MemoryLedger:
    def __init__(self) -> None:
        self.seats: defaultdict[str, set[str]] = defaultdict(set)
        self._buckets: dict[str, tuple[float, float]] = {}
        """Each level, and when it was so."""

    async def fill(
        self, bucket: str, limit: int, amount: int, room_needed: int = 0
    ) -> tuple[bool, float]:
        now = time.monotonic()
        level, since = self._buckets.get(bucket, (0.0, now))
        level = max(0.0, level - (now - since) * limit / 60)
        if room_needed and level + room_needed > limit:
            return False, level
        level = max(0.0, level + amount)
        self._buckets[bucket] = level, now
        return True, level

    async def take_seat(self, group: str, limit: int, seat: str) -> bool:
        if len(self.seats[group]) >= limit:
            return False
        self.seats[group].add(seat)
        return True

    async def leave_seat(self, group: str, seat: str) -> None:
        self.seats[group].discard(seat)

    async def close(self) -> None:
        pass


_NOW = "local clock = redis.call('TIME'); local now = clock[1] + clock[2] / 1e6"
_FILL = f"""{_NOW}
local limit, amount, room_needed = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local was = redis.call('HMGET', KEYS[1], 'level', 'since')
local level = math.max(0, (was[1] or 0) - math.max(0, now - (was[2] or now)) * limit / 60)
if room_needed > 0 and level + room_needed > limit then return {{0, tostring(level)}} end
level = math.max(0, level + amount)
redis.call('HSET', KEYS[1], 'level', level, 'since', now)
redis.call('EXPIRE', KEYS[1], math.ceil(level * 60 / limit) + 1)
return {{1, tostring(level)}}
"""
_TAKE_SEAT = f"""{_NOW}
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[2]) then return 0 end
redis.call('ZADD', KEYS[1], now + ARGV[1], ARGV[3])
redis.call('EXPIRE', KEYS[1], math.ceil(ARGV[1]))
return 1
"""
_RENEW_SEATS = f"""{_NOW}
for i = 2, #ARGV do redis.call('ZADD', KEYS[1], 'XX', now + ARGV[1], ARGV[i]) end
return redis.call('EXPIRE', KEYS[1], math.ceil(ARGV[1]))
"""
_LEAVE_SEAT = "return redis.call('ZREM', KEYS[1], ARGV[1])"


class RedisLedger:
    """While Redis is down, this process counts by itself: limits loosen, but still hold."""

    def __init__(self, url: str) -> None:
        self._redis, self._failure = redis_client(url)
        self._local = MemoryLedger()
        """It has all of this process's seats, and the buckets of times when Redis was down."""
        self._retry_at = 0.0
        self._renewing: asyncio.Task[None] | None = None

    async def fill(
        self, bucket: str, limit: int, amount: int, room_needed: int = 0
    ) -> tuple[bool, float]:
        if reply := await self._run(_FILL, bucket, limit, amount, room_needed):
            return bool(reply[0]), float(reply[1])
        return await self._local.fill(bucket, limit, amount, room_needed)

    async def take_seat(self, group: str, limit: int, seat: str) -> bool:
        self._renewing = self._renewing or asyncio.create_task(self._renew_seats())
        if await self._run(_TAKE_SEAT, group, SEAT_SECONDS, limit, seat) == 0:
            return False
        return await self._local.take_seat(group, limit, seat)

    async def leave_seat(self, group: str, seat: str) -> None:
        await self._local.leave_seat(group, seat)
        await self._run(_LEAVE_SEAT, group, seat)

    async def close(self) -> None:
        if self._renewing:
            self._renewing.cancel()
        await self._redis.aclose()

    async def _renew_seats(self) -> None:
        while True:
            await asyncio.sleep(SEAT_SECONDS / 3)
            for group, seats in list(self._local.seats.items()):
                if seats:
                    await self._run(_RENEW_SEATS, group, SEAT_SECONDS, *seats)

    async def _run(self, script: str, name: str, *arguments: Any) -> Any:
        """None if Redis is down."""
        if time.monotonic() < self._retry_at:
            return None
        try:
            return await self._redis.eval(script, 1, _PREFIX + name, *arguments)
        except self._failure as error:
            logs.warning(
                "Redis failed, so limits count in each process", error=type(error).__name__
            )
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return None
