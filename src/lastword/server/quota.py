"""One request against its key's limits, and the rate limit headers of OpenAI and Anthropic.

A request takes a seat and one request from its key as it arrives, and its prompt's estimated tokens
once it has been read. When it ends, the estimate is corrected to its usage. A running reply is never
cut, so a key can go into debt, and then waits until that has drained.

A request is settled before its last bytes are sent. So a client that sends its next request at
once, even to another process, finds the seat free and the tokens counted.
"""

import asyncio
import math
import secrets
import time
from contextlib import aclosing
from typing import Literal, NoReturn

from lastword.backends.model import Stream
from lastword.backends.request_log import RequestRecord
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage
from lastword.core.events import CallArguments, End, Reasoning, Text, Usage
from lastword.core.request import Request
from lastword.server import metrics
from lastword.server.keys import Key
from lastword.server.ledgers import Ledger

Unit = Literal["requests", "tokens"]

HEADER_NAMES = [
    name
    for unit in ("requests", "tokens")
    for part in ("limit", "remaining", "reset")
    for name in (f"x-ratelimit-{part}-{unit}", f"anthropic-ratelimit-{unit}-{part}")
]


class Quota:
    def __init__(self, key: Key, ledger: Ledger) -> None:
        self.headers: dict[str, str] = {}
        self.is_handed_over = False
        """Work that outlives the connection will settle it."""
        self._key = key
        self._ledger = ledger
        self._limits: dict[Unit, int | None] = {
            "requests": key.settings.requests_per_minute,
            "tokens": key.settings.tokens_per_minute,
        }
        self._seat: str | None = None
        self._reserved_tokens = 0
        self._unsettled_tokens = 0
        """What the request used, less what it has been charged."""
        self._settling: asyncio.Future[None] | None = None

    async def admit(self) -> None:
        """Call `settle` afterwards, even if this raised. A refusal here costs the key nothing."""
        if wait := await self._spend("tokens", 0, room_needed=1):
            await self._spend("requests", 0)  # For its headers.
            self._refuse("tokens_per_minute", wait)
        if limit := self._key.settings.concurrent_requests:
            self._seat = secrets.token_hex(8)
            if not await self._ledger.take_seat(f"seats:{self._key.name}", limit, self._seat):
                await self._spend("requests", 0)
                self._refuse("concurrent_requests", 1)
        if wait := await self._spend("requests", 1, room_needed=1):
            self._refuse("requests_per_minute", wait)

    async def reserve_prompt(self, request: Request) -> None:
        """A prompt that is larger than the whole limit is let in once the bucket is empty."""
        if not (limit := self._limits["tokens"]):
            return
        estimate = estimate_usage(request, None, 0, 0).prompt_tokens
        if wait := await self._spend("tokens", estimate, room_needed=min(estimate, limit)):
            self._refuse("tokens_per_minute", wait)
        self._reserved_tokens = estimate

    async def metered(self, request: Request, stream: Stream) -> Stream:
        """An upstream reports its usage last, so a caller who hangs up is charged an estimate."""
        usage, deltas, size, unended = Usage(), 0, 0, request.choices
        reserved, accepted = self._reserved_tokens, False
        try:
            async with aclosing(stream):
                async for batch in stream:
                    accepted = True
                    for event in batch:
                        if isinstance(event, Usage):
                            usage = event
                        elif isinstance(event, Text | Reasoning | CallArguments):
                            deltas, size = deltas + 1, size + len(event.text)
                        elif isinstance(event, End):
                            unended = 0 if event.error else unended - 1
                    prompt = usage.prompt_tokens or reserved
                    completion = usage.completion_tokens
                    if unended or not completion:
                        completion = max(completion, deltas, size // 8)
                    self._unsettled_tokens = prompt + completion - reserved
                    if not unended:
                        await self.settle()
                    yield batch
        except RequestError:
            if not accepted:
                self._unsettled_tokens = -reserved
            raise

    def count(self, record: RequestRecord) -> None:
        """For a request with no stream. One that was refused costs nothing."""
        used = record.usage.prompt_tokens
        if used or record.status:  # Or else the caller hung up, and the estimate stands.
            self._unsettled_tokens = used - self._reserved_tokens

    async def settle(self) -> None:
        """This happens once, and goes on if the caller hangs up meanwhile."""
        self._settling = self._settling or asyncio.ensure_future(self._settle())
        await asyncio.shield(self._settling)

    async def _settle(self) -> None:
        if self._unsettled_tokens:
            await self._spend("tokens", self._unsettled_tokens)
        if self._seat:
            await self._ledger.leave_seat(f"seats:{self._key.name}", self._seat)

    async def _spend(self, unit: Unit, amount: int, room_needed: int = 0) -> int:
        """Gives 0, or else the seconds until there will be the room needed."""
        if not (limit := self._limits[unit]):
            return 0
        spent, level = await self._ledger.fill(
            f"{unit}:{self._key.name}", limit, amount, room_needed
        )
        self.headers |= _headers(unit, limit, level)
        return 0 if spent else max(1, math.ceil((level + room_needed - limit) * 60 / limit))

    def _refuse(self, setting: str, seconds: int) -> NoReturn:
        metrics.KEY_REFUSALS.labels(self._key.name, setting).inc()
        limit = getattr(self._key.settings, setting)
        message = f"the key {self._key.name} is at its limit: its {setting} is {limit}"
        raise RequestError(
            message, status=429, code="rate_limit_exceeded", retry_after=str(seconds)
        )


def _headers(unit: Unit, limit: int, level: float) -> dict[str, str]:
    """A reset is when the whole limit is back: a duration for OpenAI, and a time for Anthropic."""
    remaining, seconds = str(max(0, math.floor(limit - level))), level * 60 / limit
    minutes, rest = divmod(math.ceil(seconds), 60)
    reset_at = time.gmtime(math.ceil(time.time() + seconds))
    return {
        f"x-ratelimit-limit-{unit}": str(limit),
        f"x-ratelimit-remaining-{unit}": remaining,
        f"x-ratelimit-reset-{unit}": f"{minutes}m{rest}s" if minutes else f"{rest}s",
        f"anthropic-ratelimit-{unit}-limit": str(limit),
        f"anthropic-ratelimit-{unit}-remaining": remaining,
        f"anthropic-ratelimit-{unit}-reset": time.strftime("%Y-%m-%dT%H:%M:%SZ", reset_at),
    }
