"""The HTTP client for upstreams and remote detectors."""

import asyncio
import ssl
from collections.abc import Mapping
from weakref import WeakSet

import aiohttp

from lastword.core.errors import LastwordError
from lastword.settings import Tls

_HEALTH_SECONDS = 5


class Closed(aiohttp.ClientError):
    """This side ended the exchange, as it shut down."""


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
        self, url: str, headers: Mapping[str, str], data: bytes | None
    ) -> aiohttp.ClientResponse:
        """A POST, or a GET if there is no data."""
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=self._tls)
            jar = aiohttp.DummyCookieJar()
            self._session = aiohttp.ClientSession(
                connector=connector, timeout=self._timeout, cookie_jar=jar
            )
        try:
            return await self._send(self._session, url, headers, data)
        except aiohttp.ServerDisconnectedError:  # It had closed an idle connection.
            return await self._send(self._session, url, headers, data)

    async def _send(
        self,
        session: aiohttp.ClientSession,
        url: str,
        headers: Mapping[str, str],
        data: bytes | None,
    ) -> aiohttp.ClientResponse:
        if session.closed:
            raise Closed
        send = session.post if data else session.get
        response = await send(url, data=data, headers=headers, allow_redirects=False)
        self._responses.add(response)
        return response

    async def health_status(self, root: str) -> int | None:
        """The status of a server's `/health`, or None if it cannot be reached."""
        url = f"{root.rstrip('/')}/health"
        try:
            async with asyncio.timeout(_HEALTH_SECONDS), await self.send(url, {}, None) as response:
                return response.status
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def close(self) -> None:
        for response in self._responses:
            response.content.set_exception(Closed())
        if self._session:
            await self._session.close()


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
