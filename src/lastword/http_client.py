"""The HTTP client for upstreams and remote detectors."""

import asyncio
import ipaddress
import math
import re
import ssl
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from lastword.core.errors import LastwordError
from lastword.settings import Tls

_HEALTH_SECONDS = 5
_ROUND_TRIP_SECONDS = 0.5
"""A connection that closes later than this was open when the request arrived."""
_was_reused = ContextVar("was_reused", default=False)


class Closed(aiohttp.ClientError):
    """This side ended the exchange, as it shut down."""


class _Connector(aiohttp.TCPConnector):
    """Tells the task that asks for a connection whether it has carried a request before."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._used: WeakSet[object] = WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        connection = await super().connect(*arguments, **options)
        _was_reused.set(connection.protocol in self._used)
        self._used.add(connection.protocol)
        return connection


class Client:
    """It keeps no cookies and follows no redirects. All its calls must be on one event loop."""

    def __init__(self, connect_seconds: float, silence_seconds: float, tls: Tls | None) -> None:
        self._timeout = aiohttp.ClientTimeout(
            sock_connect=connect_seconds, sock_read=silence_seconds
        )
        self._tls = _context(tls) if tls else True
        self._session: aiohttp.ClientSession | None = None
        self._responses: WeakSet[aiohttp.ClientResponse] = WeakSet()

    async def send(
        self,
        url: str | URL,
        headers: Mapping[str, str],
        data: bytes | None,
        proxy: str | None = None,
    ) -> aiohttp.ClientResponse:
        """A POST, or a GET if there is no data.

        It is sent again only if it went out on an idle connection that the server was just closing.
        """
        session = self._session = self._session or self._new_session()
        method, began = "POST" if data else "GET", time.monotonic()
        while True:
            if session.closed:
                raise Closed
            _was_reused.set(False)
            try:
                response = await session.request(
                    method, url, data=data, headers=headers, proxy=proxy, allow_redirects=False
                )
            except aiohttp.ClientError as error:
                if session.closed:
                    raise Closed from error
                was_dropped = isinstance(
                    error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError
                )
                at_once = time.monotonic() - began < _ROUND_TRIP_SECONDS
                if not (was_dropped and at_once and _was_reused.get()):
                    raise
                began = -math.inf  # Once is enough.
            else:
                self._responses.add(response)
                return response

    async def health_status(self, root: str) -> int | None:
        return await self.status(f"{root.rstrip('/')}/health")

    async def status(self, url: str | URL, proxy: str | None = None) -> int | None:
        """That of a GET, or None if the server cannot be reached."""
        try:
            async with (
                asyncio.timeout(_HEALTH_SECONDS),
                await self.send(url, {}, None, proxy) as got,
            ):
                return got.status
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def close(self) -> None:
        for response in self._responses:
            response.content.set_exception(Closed())
        if self._session:
            await self._session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=_Connector(limit=0, keepalive_timeout=4, ssl=self._tls),
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
        )


def base_url(url: str) -> str:
    """The URL that the APIs' paths are added to. It gets a scheme and `/v1` if it lacks them."""
    try:
        parts = URL(url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise LastwordError(f"the URL cannot be read: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.host:
        raise LastwordError("the URL must start with http:// or https://, and name a host")
    if parts.user or parts.query:
        raise LastwordError("the URL cannot hold a password or a query: use --api-key")
    base = str(parts).rstrip("/")
    has_version = re.search(r"/v\d", parts.path)
    return base if has_version else f"{base}/v1"


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return (address := address_of(host)) is not None and address.is_loopback


async def read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    data = bytearray()
    while len(data) < limit and (chunk := await response.content.readany()):
        data += chunk
    return bytes(data)


def _context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_path)
        if tls.cert_path and tls.key_path:
            context.load_cert_chain(tls.cert_path, tls.key_path)
    except OSError as error:
        files = ", ".join(filter(None, (tls.ca_path, tls.cert_path, tls.key_path)))
        raise LastwordError(f"cannot load the TLS files {files}: {error}") from None
    if tls.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
