"""HTTP to one replica: its URLs, its headers and its proxy. Every failure is a `RequestError`."""

import asyncio
import contextlib
import re
import urllib.request
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace

import aiohttp
import msgspec
from yarl import URL

from lastword.core.errors import LastwordError, RequestError
from lastword.core.events import Json
from lastword.http_client import Client, Closed, is_loopback, read_at_most
from lastword.protocols.codec import encode
from lastword.upstream import errors

QUESTION_SECONDS = 2.0
"""How long a server may take over a question about itself, which we can do without."""
_ERROR_BYTES = 1 << 20


@dataclass(frozen=True)
class Link:
    client: Client
    base: URL
    proxy: str | None
    headers: Mapping[str, str]
    reply_bytes: int

    @classmethod
    def to(cls, url: str, client: Client, headers: Mapping[str, str], reply_bytes: int) -> "Link":
        """The URL may hold a password, so no error shows it."""
        if re.search(r",\s*https?://", url):
            raise LastwordError("an upstream has several URLs in one: give a list, or repeat it")
        try:
            base = URL(url)
        except ValueError as error:
            raise LastwordError(f"an upstream's URL is not valid: {error}") from None
        if credentials := aiohttp.BasicAuth.from_url(base, encoding="utf-8"):
            if "authorization" in headers:
                raise LastwordError("an upstream has both a key and a password in its URL")
            headers = {**headers, "authorization": credentials.encode()}
        return cls(client, base.with_user(None), _proxy(base), headers, reply_bytes)

    def with_headers(self, *, under: Mapping[str, str], over: Mapping[str, str]) -> "Link":
        return replace(self, headers={**under, **self.headers, **over})

    def api(self, path: str) -> URL:
        return self._at(self.base.raw_path.rstrip("/") + path)

    def root(self, path: str) -> URL:
        """Of a route that lies beside `/v1`."""
        return self._at(self.base.raw_path.rstrip("/").removesuffix("/v1") + path)

    @contextlib.asynccontextmanager
    async def open(self, url: URL, data: bytes | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """A GET if there is no data. Leaving before the body's end closes the connection."""
        try:
            async with await self.client.send(url, self.headers, data, self.proxy) as response:
                if response.status != 200:
                    body = await read_at_most(response, _ERROR_BYTES)
                    retry_after = response.headers.get("Retry-After")
                    raise errors.from_body(response.status, body, retry_after)
                yield response
        except (aiohttp.ClientError, TimeoutError) as failure:
            raise explained(failure) from failure

    async def json(self, url: URL, body: Json | None = None) -> Json:
        async with self.open(url, None if body is None else encode(body)) as response:
            return await self.read_json(response)

    async def ask(self, url: URL, body: Json | None = None) -> Json:
        async with briefly():
            return await self.json(url, body)

    async def read_json(self, response: aiohttp.ClientResponse) -> Json:
        try:
            return msgspec.json.decode(await read_at_most(response, self.reply_bytes), type=Json)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            route = response.url.name
            raise RequestError(f"the upstream's /{route} is not JSON", status=502) from None

    def _at(self, path: str) -> URL:
        return self.base.with_path(path, encoded=True, keep_query=True)


@contextlib.asynccontextmanager
async def briefly() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(QUESTION_SECONDS):
            yield
    except TimeoutError as failure:
        raise explained(failure) from failure


def explained(failure: Exception) -> RequestError:
    """Callers are not told the upstream's address."""
    if isinstance(failure, Closed):
        return RequestError("the server is stopping", status=503)
    if isinstance(failure, TimeoutError):
        return errors.Interrupted("the upstream timed out", status=504)
    if isinstance(failure, aiohttp.ClientConnectorError):
        return errors.Unreachable("the upstream cannot be reached", status=502)
    return errors.Interrupted("the connection to the upstream broke", status=502)


def _proxy(base: URL) -> str | None:
    proxies, host = urllib.request.getproxies_environment(), base.host or ""
    proxy = proxies.get(base.scheme) or proxies.get("all")
    if not proxy or is_loopback(host) or urllib.request.proxy_bypass(f"{host}:{base.port}"):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise LastwordError(f"the proxy for {host} is not an HTTP one: list the host in NO_PROXY")
    return proxy
