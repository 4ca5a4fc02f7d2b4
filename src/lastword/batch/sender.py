"""Sending one line to a server, again if need be, and making a record of what comes back."""

import asyncio
import random
from typing import Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from lastword.batch.lines import Line
from lastword.batch.records import Problem, Record, Response
from lastword.core.errors import LastwordError, RequestError
from lastword.http_client import Client
from lastword.protocols.codec import encode
from lastword.upstream import errors, messages_request, openai_request
from lastword.upstream.link import Link, explained

_CONNECT_SECONDS = 10
_REPLY_SECONDS = 3600
"""A whole reply is silent until it ends, and may first wait behind the batch's other lines."""
_PAUSES = (0.5, 1, 2, 4)
"""Seconds before each further try."""
_RATE_LIMIT_TRIES = 20
_LONGEST_PAUSE = 60
_PASSING_STATUSES = (408, 500, 502, 503, 504, 529)


class _Reply(NamedTuple):
    response: Response | None
    error: RequestError | None


class Sender:
    def __init__(self, url: str, key: str | None, model: str | None) -> None:
        """`model` takes the place of each line's own."""
        if not url.startswith(("http://", "https://")):
            raise LastwordError("--url must start with http:// or https://")
        headers = {"content-type": "application/json", **messages_request.headers(None)}
        if key:
            headers |= openai_request.key_headers(key) | messages_request.key_headers(key)
        self._client = Client(_CONNECT_SECONDS, _REPLY_SECONDS, None)
        self._link = Link.to(url, self._client, headers, 0)
        self._override = {"model": model} if model else {}

    async def answer(self, line: Line, record_id: str) -> Record:
        """Raises `LastwordError` for a fault that every other line would meet too."""
        response, error = await self._patiently(line)
        if isinstance(error, errors.Unreachable):
            raise LastwordError("the server cannot be reached")
        if error and error.status == 401:
            raise LastwordError(f"the server wants another key (--api-key): {error.message}")
        if not error:
            return Record(record_id, line.custom_id, response, None)
        problem = Problem(error.code or "request_failed", error.message, line.number)
        return Record(record_id, line.custom_id, response, problem)

    async def close(self) -> None:
        await self._client.close()

    async def _patiently(self, line: Line) -> _Reply:
        url, data = self._url_of(line), encode(line.body | self._override)
        pauses, rate_limits = iter(_PAUSES), 0
        while (reply := await self._once(url, data)).error:
            if reply.error.status == 429 and rate_limits < _RATE_LIMIT_TRIES:
                rate_limits += 1
                backoff = max(_seconds(reply.error.retry_after), 2**rate_limits / 8)
                await asyncio.sleep(min(backoff, _LONGEST_PAUSE) * random.uniform(1, 1.5))
            elif reply.error.status in _PASSING_STATUSES and (pause := next(pauses, None)):
                await asyncio.sleep(pause)
            else:
                break
        return reply

    def _url_of(self, line: Line) -> URL:
        """A base URL with a path, such as `/v1` or `/v1beta/openai`, stands for a line's `/v1`."""
        has_path = self._link.base.path.strip("/")
        return self._link.api(line.url.removeprefix("/v1") if has_path else line.url)

    async def _once(self, url: URL, data: bytes) -> _Reply:
        link = self._link
        try:
            async with await self._client.send(url, link.headers, data, link.proxy) as http:
                text = await http.read()
        except (aiohttp.ClientError, TimeoutError) as failure:
            return _Reply(None, explained(failure))
        response = Response(http.status, http.headers.get("x-request-id"), _decoded(text))
        if http.status != 200:
            return _Reply(
                response, errors.from_body(http.status, text, http.headers.get("Retry-After"))
            )
        if not isinstance(response.body, dict):
            return _Reply(response, RequestError("the reply is not a JSON object", status=502))
        if response.body.get("error"):  # Some servers send their status before they know it.
            return _Reply(response, errors.from_value(response.body))
        return _Reply(response, None)


def _decoded(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return data[:500].decode(errors="replace")


def _seconds(retry_after: str | None) -> float:
    """A date, which the header may also hold, is left to the backoff."""
    return float(retry_after) if retry_after and retry_after.isdecimal() else 0
