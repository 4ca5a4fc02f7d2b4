"""Letting requests in and reading their bodies, within bounds on their number, memory and time."""

import asyncio
import zlib
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.limits import within_depth
from lastword.protocols.codec import decode_body
from lastword.protocols.json_text import punctuation
from lastword.server.limits import Limits

_SLOWEST = 16 << 10
"""A sender gains a second for this many bytes."""
_COPIES = 4
"""A body's text is held as bytes, as strings, and as the prompt or request that is made of it."""
_VALUE_BYTES = 64
_CHOICE_BYTES = 4096
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS


class Pool:
    """Something that callers share. None can take it all: each leaves an eighth of what it could take.

    So one caller alone gets 7/8, a second one 7/8 of the rest, and a newcomer finds room.
    """

    def __init__(self, setting: str, size: int) -> None:
        self.most_for_one = _share(size)
        self._setting, self._size, self._free = setting, size, size
        self._held: dict[str, int] = {}

    @property
    def is_unused(self) -> bool:
        return self._free == self._size

    def take(self, caller: str, amount: int) -> None:
        held = self._held.get(caller, 0)
        if held + amount > _share(held + self._free):
            whom = "" if amount > self._free else " for this caller"
            message = f"the server is full{whom}: its {self._setting} is {self._size}"
            raise RequestError(message, status=429, retry_after="1")
        self._held[caller] = held + amount
        self._free -= amount

    def give_back(self, caller: str, amount: int) -> None:
        self._free += amount
        if still_held := self._held.pop(caller, 0) - amount:
            self._held[caller] = still_held


def _share(size: int) -> int:
    return size - size // 8


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.memory = Pool("request_memory_bytes", limits.request_memory_bytes)
        self.stopping = False
        self._places = Pool("open_requests", limits.open_requests)
        # The rest are left for the requests that read and cancel these.
        self.background = Pool("room for background responses", limits.open_requests // 2)
        self._idle = asyncio.Event()
        self._idle.set()

    @contextmanager
    def ticket(self, http: web.Request, caller: str) -> Iterator["Ticket"]:
        self._places.take(caller, 1)
        self._idle.clear()
        ticket = Ticket(self, http, caller)
        try:
            yield ticket
        finally:
            self._places.give_back(caller, 1)
            self.memory.give_back(caller, ticket.charged)
            self.background.give_back(caller, int(ticket.is_in_background))
            if self._places.is_unused:
                self._idle.set()

    async def drain(self, seconds: float) -> None:
        self.stopping = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)


class Ticket:
    """One open request's share of the memory, and the only way to its body."""

    def __init__(self, admission: Admission, http: web.Request, caller: str) -> None:
        self.charged = 0
        self.reply_bytes = 0
        """The part of that which is for the reply."""
        self.is_in_background = False
        self._memory, self._limits = admission.memory, admission.limits
        self._background = admission.background
        self._http, self._caller = http, caller
        self._size = 0
        self._patience = self._limits.client_seconds

    async def json(self) -> Json:
        self._check_size(self._http.content_length or 0)
        content, parts = self._http.content, []
        while not content.at_eof():
            parts.append(await self._receive(content.readany()))
        data = b"".join(parts)
        parts.clear()
        if encoding := self._http.headers.get("Content-Encoding"):
            data = self._expanded(data, encoding.lower())
        return self.decode(data)

    async def line(self) -> bytes:
        """For a body that is a stream of its own, where only silence is bounded."""
        self._patience = self._limits.client_seconds
        return await self._receive(
            self._http.content.readline(max_line_length=self._limits.body_bytes)
        )

    def decode(self, data: bytes) -> Json:
        """Tiny values take many times their size once decoded, so they are counted first."""
        lower_limit = min(self._limits.body_brackets, self._limits.body_commas)
        objects, commas = punctuation(data, exact_above=lower_limit)
        for count, limit, what in (
            (objects, self._limits.body_brackets, "opening brackets"),
            (commas, self._limits.body_commas, "commas"),
        ):
            if count > limit:
                raise RequestError(f"the body has {count} {what}; the limit is {limit}", status=413)
        self._charge((_COPIES - 1) * len(data) + _VALUE_BYTES * (objects + commas))
        body = decode_body(data)
        if objects > self._limits.body_depth:
            within_depth("the body", body, self._limits.body_depth)
        return body

    def hold_background_place(self) -> None:
        self._background.take(self._caller, 1)
        self.is_in_background = True

    def hold_stored(self, data: bytes) -> None:
        self._charge(_COPIES * len(data))

    def hold_choices(self, count: int) -> None:
        self._charge(_CHOICE_BYTES * (count - 1))

    def hold_reply(self, size: int) -> None:
        """`size` is all that the reply is known to hold so far, and not what it has added."""
        if size > self.reply_bytes:
            self._charge(size - self.reply_bytes, "with its reply, the request")
            self.reply_bytes = size

    def _charge(self, size: int, what: str = "the request") -> None:
        if self.charged + size > self._memory.most_for_one:
            message = (
                f"{what} needs at least {self.charged + size} bytes of memory; the limit is"
                f" {self._memory.most_for_one}, one caller's share of request_memory_bytes"
            )
            raise RequestError(message, status=413)
        self._memory.take(self._caller, size)
        self.charged += size

    async def _receive(self, reading: Awaitable[bytes]) -> bytes:
        clock = asyncio.get_running_loop().time
        began = clock()
        try:
            async with asyncio.timeout(None if self._http.content.is_eof() else self._patience):
                data = await reading
        except TimeoutError:
            message = (
                f"the body came too slowly; the limit is {self._limits.client_seconds:g} seconds"
            )
            raise RequestError(message, status=408) from None
        except LineTooLong:
            raise self._too_large() from None
        except web.RequestPayloadError:
            raise RequestError("the body's framing is broken") from None
        waited = clock() - began - len(data) / _SLOWEST
        self._patience = min(self._patience - waited, self._limits.client_seconds)
        self._size += len(data)
        self._check_size(self._size)
        self._charge(len(data))
        return data

    def _expanded(self, data: bytes, encoding: str) -> bytes:
        """Not left to aiohttp, which goes on expanding a body after its request is refused."""
        if encoding == "identity":
            return data
        if encoding not in ("gzip", "deflate"):
            raise RequestError("Content-Encoding must be gzip or deflate", status=415)
        try:
            data = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(
                data, self._limits.body_bytes + 1
            )
        except zlib.error:
            raise RequestError(f"the body is not {encoding}") from None
        self._check_size(len(data))
        return data

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise self._too_large()

    def _too_large(self) -> RequestError:
        message = f"the body is larger than the limit of {self._limits.body_bytes} bytes"
        return RequestError(message, status=413)


TICKET = web.RequestKey("ticket", Ticket)
