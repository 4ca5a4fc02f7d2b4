"""The server under test, over HTTP, and the tokens that it may still be asked for."""

import asyncio
import json
import re
import shlex
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import aiohttp

from lastword.check.apis import APIS, DONE, Api
from lastword.check.replies import Reply
from lastword.check.verdicts import Fault, Refused, ServerError, Skip
from lastword.core.errors import LastwordError
from lastword.core.events import Json
from lastword.http_client import Client, base_url, read_at_most

BUDGET_SPENT = "the token budget is spent"
_CONNECT_SECONDS = 10
_REPLY_SECONDS = 120
_PAUSE_SECONDS = 2.0
"""How long to wait before the one retry that a busy server gets."""
_MAX_REPLY_BYTES = 4 << 20
_MAX_EXCERPT_CHARACTERS = 300
_BUSY_STATUSES = (429, 502, 503, 504, 529)
_MALFORMED_REPLY_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
"""`Api.read` does not validate, so a reply of the wrong shape can raise any of these."""


class Endpoint:
    def __init__(self, url: str, key: str | None, budget: int) -> None:
        self.url = base_url(url)
        self.budget = budget
        self.spent = 0
        self._key = (key or "").strip()
        self._client = Client(_CONNECT_SECONDS, _REPLY_SECONDS, None)

    async def aclose(self) -> None:
        await self._client.close()

    async def first_model(self) -> str:
        # The two APIs send the key in different headers, and a server may read only one.
        for api in (APIS["chat"], APIS["messages"]):
            try:
                listing = json.loads(await self._send(api, "/models", None))
                return str(listing["data"][0]["id"])
            except (Skip, Fault) as error:
                reason = str(error)
            except (ValueError, LookupError, TypeError):
                reason = "it lists none"
        raise LastwordError(f"cannot find a model at {self.url} ({reason}). Try --model, --api-key")

    async def generate(self, api: Api, body: Json, max_tokens: int) -> Reply:
        """Send a request that may cost up to `max_tokens` of the budget.

        That much is charged first, and is corrected only when the true cost is known. So a request
        that times out or breaks is counted in full.
        """
        if self.spent + max_tokens > self.budget:
            raise Skip(BUDGET_SPENT)
        self.spent += max_tokens
        try:
            data = await self._send(api, api.path, json.dumps(body).encode())
        except Refused:
            self.spent -= max_tokens
            raise
        reply = self._read_reply(api, data, is_stream=bool(body.get("stream")))
        if reply.completion_tokens:
            self.spent += max(reply.completion_tokens, 0) - max_tokens
        return reply

    def _read_reply(self, api: Api, data: bytes, *, is_stream: bool) -> Reply:
        reply = Reply()
        try:
            events = _stream_events(data) if is_stream else [json.loads(data)]
            for event in events:
                if _is_error(event):
                    raise Fault("the server reported an error", "a reply", self._excerpt(event))
                api.read(reply, event)
            reply.normalize_usage()
        except _MALFORMED_REPLY_ERRORS:
            raise Fault("the reply cannot be read", "the API's JSON", self._excerpt(data)) from None
        return reply

    def curl(self, api: Api, body: Json) -> str:
        """A command that sends this body, with `$API_KEY` in place of the key."""
        words = ["curl", "-N", shlex.quote(self.url + api.path)]
        for name, value in _headers(api, key="").items():
            words += ["-H", shlex.quote(f"{name}: {value}")]
        if self._key:
            # Double quotes let the shell expand the variable.
            words += ["-H", f'"{api.key_header}: {api.key_prefix}$API_KEY"']
        words += ["-d", shlex.quote(json.dumps(body))]
        return " ".join(words)

    async def _send(self, api: Api, path: str, data: bytes | None) -> bytes:
        status, body = await self._exchange(api, path, data)
        if status in _BUSY_STATUSES:
            await asyncio.sleep(_PAUSE_SECONDS)
            status, body = await self._exchange(api, path, data)
        is_declined = 300 <= status < 500 or status == HTTPStatus.NOT_IMPLEMENTED
        if is_declined or status in _BUSY_STATUSES:
            raise Refused(status, self._excerpt(body))
        if status != HTTPStatus.OK:
            raise ServerError("the server failed", "HTTP 200", f"{status}: {self._excerpt(body)}")
        return body

    async def _exchange(self, api: Api, path: str, data: bytes | None) -> tuple[int, bytes]:
        headers = _headers(api, self._key)
        try:
            async with (
                asyncio.timeout(_REPLY_SECONDS),
                await self._client.send(self.url + path, headers, data) as response,
            ):
                return response.status, await read_at_most(response, _MAX_REPLY_BYTES)
        except aiohttp.ClientConnectorError as error:
            raise LastwordError(f"cannot reach {self.url}: {error.os_error}") from None
        except TimeoutError:
            raise Skip(f"no whole reply came in {_REPLY_SECONDS} seconds") from None
        except aiohttp.ClientError as error:
            raise Fault("the connection broke", "a whole reply", type(error).__name__) from None

    def _excerpt(self, sent: object) -> str:
        """One short line of what the server sent, without the key, which an error may quote."""
        text = sent.decode(errors="replace") if isinstance(sent, bytes) else str(sent)
        if self._key:
            text = text.replace(self._key, "$API_KEY")
        return " ".join(text.split())[:_MAX_EXCERPT_CHARACTERS]


def _headers(api: Api, key: str) -> dict[str, str]:
    headers = {"content-type": "application/json"} | api.headers
    if key:
        headers[api.key_header] = api.key_prefix + key
    return headers


def _is_error(event: Any) -> bool:
    if event == DONE:
        return False
    return bool(event.get("error")) or event.get("type") == "error"


def _stream_events(data: bytes) -> Iterator[Any]:
    """The data of each server-sent event.

    Bytes that are not UTF-8 become lone surrogates, so that a probe can tell them from U+FFFD.
    """
    text = data.decode("utf-8-sig", "surrogateescape")
    for event in re.sub(r"\r\n?", "\n", text).split("\n\n"):
        lines = re.findall(r"^data: ?(.*)", event, re.MULTILINE)
        payload = "\n".join(lines).strip()
        if payload == DONE:
            yield DONE
        elif payload:
            yield json.loads(payload)
