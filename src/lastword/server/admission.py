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


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.room = limits.request_memory_bytes
        self.stopping = False
        self._open = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @contextmanager
    def ticket(self, http: web.Request) -> Iterator["Ticket"]:
        if self._open >= self.limits.open_requests:
            raise _overloaded(f"open_requests is {self.limits.open_requests}")
        self._open += 1
        self._idle.clear()
        ticket = Ticket(self, http)
        try:
            yield ticket
        finally:
            self._open -= 1
            self.room += ticket.charged
            if not self._open:
                self._idle.set()

    async def drain(self, seconds: float) -> None:
        self.stopping = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds)


def _overloaded(limit: str) -> RequestError:
    return RequestError(f"the server is full: its {limit}", status=429, retry_after="1")


class Ticket:
    """One open request's share of the memory, and the only way to its body."""

    def __init__(self, admission: Admission, http: web.Request) -> None:
        self.charged = 0
        self._admission, self._limits, self._http = admission, admission.limits, http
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

    def hold_stored(self, data: bytes) -> None:
        self._charge(_COPIES * len(data))

    def hold_choices(self, count: int) -> None:
        self._charge(_CHOICE_BYTES * (count - 1))

    def _charge(self, size: int) -> None:
        limit = self._limits.request_memory_bytes
        if self.charged + size > limit:
            raise RequestError(
                f"the request needs more memory than the limit of {limit} bytes", status=413
            )
        if size > self._admission.room:
            raise _overloaded(f"request_memory_bytes is {limit}")
        self._admission.room -= size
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
