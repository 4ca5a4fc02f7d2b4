"""The server under test, over HTTP, and the tokens that it may still be asked for."""

import asyncio
import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

import aiohttp
from yarl import URL

from lastword.check.apis import APIS, DONE, Api
from lastword.check.replies import Reply
from lastword.check.verdicts import Failed, Fault, Refused, Skip
from lastword.core.errors import LastwordError
from lastword.core.events import Json
from lastword.http_client import Client, read_at_most

BUDGET_SPENT = "the token budget is spent"
_SECONDS = 120
_BYTES = 4 << 20
_BUSY = (429, 502, 503, 504, 529)
_PAUSE_SECONDS = 2.0


class Endpoint:
    def __init__(self, url: str, key: str | None, budget: int) -> None:
        try:
            parts = URL(url if "://" in url else f"http://{url}")
        except ValueError as error:
            raise LastwordError(f"the URL cannot be read: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.host:
            raise LastwordError("the URL must start with http:// or https://, and name a host")
        if parts.user or parts.query:
            raise LastwordError("the URL cannot hold a password or a query: use --api-key")
        self.url = str(parts).rstrip("/")
        if not re.search(r"/v\d", parts.path):
            self.url += "/v1"
        self.budget, self.spent = budget, 0
        self._key = (key or "").strip()
        self._client = Client(10, _SECONDS, None)

    async def aclose(self) -> None:
        await self._client.close()

    async def first_model(self) -> str:
        for api in (APIS["chat"], APIS["messages"]):  # They send the key in different ways.
            try:
                return str(json.loads(await self._send(api, "/models", None))["data"][0]["id"])
            except (Skip, Fault, ValueError, LookupError, TypeError) as error:
                problem = error
        reason = problem if isinstance(problem, Skip | Fault) else "it lists none"
        raise LastwordError(f"cannot find a model at {self.url} ({reason}). Try --model, --api-key")

    async def ask(self, api: Api, body: Json, most_tokens: int) -> Reply:
        if self.spent + most_tokens > self.budget:
            raise Skip(BUDGET_SPENT)
        self.spent += most_tokens
        try:
            data = await self._send(api, api.path, json.dumps(body).encode())
        except Refused:
            self.spent -= most_tokens
            raise
        reply = Reply()
        try:
            for event in _events(data) if body.get("stream") else [json.loads(data)]:
                if event != DONE and (event.get("error") or event.get("type") == "error"):
                    raise Fault("the server reported an error", "a reply", self._shown(event))
                api.read(reply, event)
            reply.settle_counts()
            self.spent += max(reply.tokens or most_tokens, 0) - most_tokens
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            ArithmeticError,
            RecursionError,
        ):
            raise Fault("the reply cannot be read", "the API's JSON", self._shown(data)) from None
        return reply

    def curl(self, api: Api, body: Json) -> str:
        name, scheme = api.key_header
        headers = [shlex.quote(f"{k}: {v}") for k, v in self._headers(api, "").items()]
        headers += [f'"{name}: {scheme}$API_KEY"'] * bool(self._key)
        flags = " ".join(f"-H {header}" for header in headers)
        return (
            f"curl -N {shlex.quote(self.url + api.path)} {flags} -d {shlex.quote(json.dumps(body))}"
        )

    def _headers(self, api: Api, key: str) -> dict[str, str]:
        name, scheme = api.key_header
        return (
            {"content-type": "application/json"}
            | api.headers
            | ({name: scheme + key} if key else {})
        )

    async def _send(self, api: Api, path: str, data: bytes | None) -> bytes:
        status, body = await self._exchange(api, path, data)
        if status in _BUSY:
            await asyncio.sleep(_PAUSE_SECONDS)
            status, body = await self._exchange(api, path, data)
        if 300 <= status < 500 or status in (501, *_BUSY):
            raise Refused(status, self._shown(body))
        if status != 200:
            raise Failed("the server failed", "HTTP 200", f"{status}: {self._shown(body)}")
        return body

    async def _exchange(self, api: Api, path: str, data: bytes | None) -> tuple[int, bytes]:
        try:
            async with (
                asyncio.timeout(_SECONDS),
                await self._client.send(
                    self.url + path, self._headers(api, self._key), data
                ) as http,
            ):
                return http.status, await read_at_most(http, _BYTES)
        except aiohttp.ClientConnectorError as error:
            raise LastwordError(f"cannot reach {self.url}: {error.os_error}") from None
        except TimeoutError:
            raise Skip(f"no whole reply came in {_SECONDS} seconds") from None
        except aiohttp.ClientError as error:
            raise Fault("the connection broke", "a whole reply", type(error).__name__) from None

    def _shown(self, said: object) -> str:
        """A server may quote the key in an error."""
        text = said.decode(errors="replace") if isinstance(said, bytes) else str(said)
        return " ".join((text.replace(self._key, "$API_KEY") if self._key else text).split())[:300]


def _events(data: bytes) -> Iterator[Any]:
    text = data.decode("utf-8-sig", "surrogateescape")
    for event in re.sub(r"\r\n?", "\n", text).split("\n\n"):
        if payload := "\n".join(re.findall(r"^data: ?(.*)", event, re.MULTILINE)).strip():
            yield DONE if payload == DONE else json.loads(payload)
