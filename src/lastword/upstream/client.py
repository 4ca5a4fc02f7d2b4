"""An upstream, as a backend."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
import msgspec

from lastword import logs
from lastword.backends.model import Health, Model, Stream
from lastword.backends.streams import collect
from lastword.backends.validation import validated
from lastword.core.errors import RequestError
from lastword.core.events import End, Event, Extra, Json, Usage
from lastword.core.markup import Markup
from lastword.core.request import Control, Request
from lastword.formats.records import format_named
from lastword.http_client import Client, Closed, read_at_most
from lastword.protocols.codec import encode
from lastword.settings import UpstreamSettings
from lastword.upstream import errors, messages_reply, messages_request, openai_reply, openai_request
from lastword.upstream.dialect import Dialect, count_of, without
from lastword.upstream.relay import Relay
from lastword.upstream.replicas import Replica, Replicas
from lastword.upstream.reply_reader import ReplyReader

USAGE_WAIT_SECONDS = 3.0
"""How long a stream that has finished may take to send its usage."""
_BODY_LIMIT = 1 << 20
_ADVICE = dict.fromkeys((401, 403), "it refused our key, which --upstream-key-env names") | {
    404: "check the model's name, and that the URL ends in /v1"
}


def _dialect(request: Any, reply: Any, *, mislabels: bool) -> Dialect:
    return Dialect(
        request.path, request.body, request.streaming, request.headers, reply.Reader, mislabels
    )


_DIALECTS = {
    "chat": _dialect(openai_request, openai_reply, mislabels=True),
    "messages": _dialect(messages_request, messages_reply, mislabels=False),
}


class Upstream(Model):
    """It is always read as a stream, and never sees the caller's key."""

    repairs_endings = True

    def __init__(
        self,
        settings: UpstreamSettings,
        key: str | None,
        event_bytes: int,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_failure = on_failure
        self.replicas = Replicas(settings.urls, settings.rest_seconds)
        self._settings = settings
        self._key = key
        self._event_bytes = event_bytes
        self._dialect = _DIALECTS[settings.protocol]
        self._format = format_named(settings.format) if settings.format else None
        self._client = Client(settings.connect_seconds, settings.silence_seconds, settings.tls)

    async def close(self) -> None:
        await self._client.close()

    async def health(self) -> Health:
        """That of its best replica."""
        urls = [self._settings.health_url or r.url.removesuffix("/v1") for r in self.replicas.all]
        results = map(Health, await asyncio.gather(*map(self._client.health_status, urls)))
        return max(results, key=lambda health: health.is_good)

    def fingerprint(self, request: Request) -> Any:
        body = self._body(request)
        body["messages"] = [sorted(message.items()) for message in body.get("messages", ())]
        headers = {**request.envelope.origin.passed, **self._dialect.headers(request, None)}
        own = (request.text_stops, request.generation.include_stop, headers)
        return self._settings, sorted(body.items()), own

    def reading(self, request: Request) -> ReplyReader:
        distrust = self._dialect.mislabels and not self._settings.trust_finish_reason
        relay = Relay(request, self._markup(request), distrust=distrust)
        return ReplyReader(self._dialect, relay, self._event_bytes)

    def generate(self, request: Request, control: Control) -> Stream:
        return validated(request, self._generate(request))

    async def _generate(self, request: Request) -> Stream:
        data = encode(self._body(request) | self._dialect.streaming(request))
        path, replicas = self._dialect.path(request), self.replicas.order(request)
        for replica in replicas:
            replica.load += 1
            try:
                async with self._post(replica, path, request, data) as response:
                    reading = self.reading(request)
                    yield await _first_batch(response, reading)  # The last chance to raise.
                    while not reading.done:
                        if batch := await _next_batch(response, reading):
                            yield batch
                return
            except RequestError as error:
                # A refusal would be the same anywhere. Overload and failure are the replica's own.
                refused = error.status < 500 and error.status != 429
                if not refused or error.status in _ADVICE:
                    index, why = self.replicas.all.index(replica), _why(error)
                    logs.warning(
                        "upstream failed",
                        id=request.envelope.id,
                        replica=index,
                        status=error.status,
                        why=why,
                    )
                if refused:
                    raise
                self.replicas.failed(replica)
                self._on_failure()
                if replica is replicas[-1]:
                    raise
            finally:
                replica.load -= 1

    async def count_tokens(self, request: Request) -> int:
        if self._settings.protocol == "messages":
            data = encode(without(self._body(request), "max_tokens", "stop_sequences"))
            return count_of(
                await self._fetch("/messages/count_tokens", request, data), "input_tokens"
            )
        # Chat has no way to count, but a reply of one token comes with the exact figure.
        request = request.with_generation(max_tokens=1, stop=())
        return (await collect(request, self._generate(request))).usage.prompt_tokens

    async def passed_names(self) -> list[str]:
        listed = (await self._fetch("/models", None, None)).get("data") or ()
        return [str(card.get("id")) for card in listed if isinstance(card, dict)]

    def _body(self, request: Request) -> Json:
        name = self._settings.model or request.envelope.model
        return ({"model": name} if name else {}) | self._dialect.body(request, self._settings)

    def _markup(self, request: Request) -> Markup:
        if not self._format or request.input.prompts:
            return Markup()
        switches = (
            request.input.template_arguments.get(name) for name in ("enable_thinking", "thinking")
        )
        thinks = False not in (request.generation.thinking, *switches) and not request.input.prefill
        starts_open = self._settings.reasoning_starts_open and thinks
        return Markup.of(request, self._format, may_reason=True, starts_open=starts_open)

    async def _fetch(self, path: str, request: Request | None, data: bytes | None) -> Json:
        *others, last = self.replicas.order(request)
        for replica in others:
            with contextlib.suppress(RequestError):
                return await self._fetch_from(replica, path, request, data)
        return await self._fetch_from(last, path, request, data)

    async def _fetch_from(
        self, replica: Replica, path: str, request: Request | None, data: bytes | None
    ) -> Json:
        async with self._post(replica, path, request, data) as response:
            try:
                return msgspec.json.decode(
                    await read_at_most(response, self._event_bytes), type=Json
                )
            except msgspec.DecodeError:
                raise RequestError(f"the upstream's {path} is not JSON", status=502) from None

    @contextlib.asynccontextmanager
    async def _post(
        self, replica: Replica, path: str, request: Request | None, data: bytes | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A GET if there is no data. Leaving before the body's end closes the connection."""
        own = {"content-type": "application/json", **self._dialect.headers(request, self._key)}
        headers = {**request.envelope.origin.passed, **own} if request else own
        try:
            response = await self._client.send(replica.url + path, headers, data)
            async with response:
                if response.status != 200:
                    body = await read_at_most(response, _BODY_LIMIT)
                    raise errors.from_body(
                        response.status, body, response.headers.get("Retry-After")
                    )
                yield response
        except (aiohttp.ClientError, TimeoutError) as failure:
            raise _explain(failure) from failure


def _why(error: RequestError) -> str | None:
    """For the operator. An upstream's own message is left out, since it may quote a prompt."""
    if isinstance(error.__cause__, aiohttp.ClientConnectorError):
        return str(error.__cause__)
    return error.message if error.__cause__ else _ADVICE.get(error.status)


def _explain(failure: Exception) -> RequestError:
    """Callers are not told the upstream's address."""
    if isinstance(failure, Closed):
        return RequestError("the server is stopping", status=503)
    if isinstance(failure, TimeoutError):
        return RequestError("the upstream timed out", status=504)
    if isinstance(failure, aiohttp.ClientConnectorError):
        return RequestError("the upstream cannot be reached", status=502)
    return RequestError("the connection to the upstream broke", status=502)


async def _next_batch(response: aiohttp.ClientResponse, reading: ReplyReader) -> list[Event]:
    try:
        if not reading.relay.finishing:
            return reading.feed(await response.content.readany())
        async with asyncio.timeout(USAGE_WAIT_SECONDS):
            return reading.feed(await response.content.readany())
    except (aiohttp.ClientError, TimeoutError) as failure:
        return reading.fail(_explain(failure))


async def _first_batch(response: aiohttp.ClientResponse, reading: ReplyReader) -> list[Event]:
    """Waits for something to show. A failure before that can still go to another replica."""
    events: list[Event] = []
    while True:
        events += (batch := await _next_batch(response, reading))
        first = next((event for event in batch if not isinstance(event, Usage | Extra)), None)
        if isinstance(first, End) and first.error:
            raise first.error
        if first:
            return events
