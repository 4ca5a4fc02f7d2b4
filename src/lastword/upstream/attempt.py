"""One request to one replica."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import aiohttp
from msgspec.structs import replace

from lastword.backends.model import Stream
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage
from lastword.core.events import Event, Extra, Json, Usage
from lastword.core.markup import Markup
from lastword.core.repetition.settings import RepetitionDetection
from lastword.core.request import Request
from lastword.formats.records import format_named
from lastword.protocols.codec import encode
from lastword.settings import UpstreamSettings
from lastword.upstream import errors
from lastword.upstream.body import Body, Target
from lastword.upstream.dialect import Dialect
from lastword.upstream.link import Link, briefly, explained
from lastword.upstream.overseer import Room
from lastword.upstream.relay import Relay, Trust
from lastword.upstream.replicas import Replica
from lastword.upstream.reply_reader import ReplyReader
from lastword.upstream.servers import Finish, Server

USAGE_WAIT_SECONDS = 3.0
"""How long a stream that has finished may take to send its usage."""
CALL_WAIT_SECONDS = 30.0
"""The same, where the finish may only have been that of one call."""


class Setup(NamedTuple):
    """What all requests to one upstream share."""

    settings: UpstreamSettings
    dialect: Dialect
    key: str | None
    event_bytes: int

    def link(self, replica: Replica, request: Request | None) -> Link:
        """The replica's own, with the headers of a request."""
        passed = request.envelope.origin.passed if request else {}
        name = replica.server.key_header
        key = {name: self.key} if name and self.key else {}
        return replica.link.with_headers(
            under={**self.dialect.headers(request), **passed}, over=key
        )

    def model(self, request: Request) -> str:
        return self.settings.model or request.envelope.model

    def body(self, request: Request, target: Target) -> Body:
        body = self.dialect.body(request, target)
        if name := self.model(request):
            body.fields["model"] = name
        _pass_repetition_detection(body.fields, request, target.server)
        return body

    def reader(
        self, request: Request, server: Server, room: Room | None = None, *, is_capped: bool = False
    ) -> ReplyReader:
        is_exact = self.dialect.has_true_finishes
        trust = Trust(
            finish=Finish.TRUE if is_exact else server.finish,
            infers_cuts=not self.settings.trust_finish_reason,
            keeps_limit=is_exact or server.keeps_limit,
            applies_stops=server.applies_stops,
            room=room or Room(),
            limit_is_context=is_capped,
        )
        if server.ends_loops:
            request = request.with_generation(repetition_detection=False)
        relay = Relay(request, self._markup(request), trust)
        return ReplyReader(self.dialect, relay, self.event_bytes)

    def _markup(self, request: Request) -> Markup:
        if not self.settings.format or request.input.prompts:
            return Markup()
        arguments = request.input.template_arguments
        switches = (arguments.get(name) for name in ("enable_thinking", "thinking"))
        thinks = False not in (request.generation.thinking, *switches) and not request.input.prefill
        starts_open = self.settings.reasoning_starts_open and thinks
        format_ = format_named(self.settings.format)
        return Markup.of(request, format_, may_reason=True, starts_open=starts_open)


class Attempt:
    def __init__(self, setup: Setup, replica: Replica, request: Request, seed: int | None) -> None:
        self.reader: ReplyReader | None = None
        self._setup = setup
        self._replica = replica
        self._request = request
        self._seed = seed
        self._model = setup.model(request)
        self._link = setup.link(replica, request)

    async def batches(self) -> Stream:
        """The first holds something to show. Any failure is raised, even after that."""
        self._replica.load += 1  # Before any wait, or a whole burst would choose this replica.
        try:
            await self._replica.identify(self._link)
            async with AsyncExitStack() as stack:
                response, reader = await self._open(stack)
                self.reader = reader
                batch = await _first_batch(response, reader)
                while not reader.done:
                    if batch:
                        yield batch
                    batch = await _next_batch(response, reader)
            if not reader.failure:
                yield await self._with_prompt_counted(batch, reader.relay)
                return
            if _has_content(batch):
                yield batch
            raise reader.failure
        except errors.Interrupted as error:
            overseer = self._replica.server.overseer
            if overseer and error.status == 504:
                await overseer.recover(self._link, self._model)
            raise
        finally:
            self._replica.load -= 1

    async def _open(self, stack: AsyncExitStack) -> tuple[aiohttp.ClientResponse, ReplyReader]:
        """A refusal that names something we added is answered by asking without it."""
        setup, server = self._setup, self._replica.server
        known = refused = self._replica.refused(self._model)
        request, room = await self._fitted(Target(setup.settings, server, known))
        url = self._link.api(setup.dialect.path(request))
        while True:
            seed = self._seed if server.is_deterministic else None
            target = Target(setup.settings, server, refused, seed)
            body = setup.body(request, target)
            setup.dialect.ask_for_stream(body, request, target)
            try:
                response = await stack.enter_async_context(
                    self._link.open(url, encode(body.fields))
                )
            except RequestError as error:
                if not (blamed := body.blamed(error)):
                    raise
                refused |= blamed
                continue
            if refused != known:  # Only now is it clear that they were the cause.
                self._replica.remember(self._model, refused)
            is_capped = request is not self._request
            return response, setup.reader(request, server, room, is_capped=is_capped)

    async def _fitted(self, target: Target) -> tuple[Request, Room]:
        """The request, with a limit that keeps its reply within the context."""
        request, overseer = self._request, target.server.overseer
        if not overseer or self._setup.settings.protocol != "chat":
            return request, Room()
        fields = self._setup.body(request, target).fields
        room = await overseer.admit(self._link, fields, len(encode(fields)))
        if not room.context:
            return request, room
        prompt = room.prompt or estimate_usage(request, None, 0, 0).prompt_tokens
        left, limit = max(0, room.context - prompt), request.generation.max_tokens
        fits = limit is not None and limit <= left
        return request if fits else request.with_generation(max_tokens=left), room

    async def _with_prompt_counted(self, last: list[Event], relay: Relay) -> list[Event]:
        """The upstream's usage is lost when we close its stream, but it may still count a prompt."""
        if relay.usage is not None:
            return last
        prompt_tokens = await counted(self._setup, self._replica, self._request)
        if prompt_tokens and isinstance(usage := last[-1], Usage):
            last[-1] = replace(usage, prompt_tokens=prompt_tokens)
        return last


def _pass_repetition_detection(fields: Json, request: Request, server: Server) -> None:
    """Any other server is sent only the form in tokens, and only as the caller's own field."""
    setting = request.generation.repetition_detection
    if server.ends_loops and setting is not None:
        fields["repetition_detection"] = setting
    elif not (isinstance(setting, RepetitionDetection) and setting.is_in_tokens):
        fields.pop("repetition_detection", None)


def prompt_body(setup: Setup, replica: Replica, request: Request) -> Json:
    """The body for a route that only reads the prompt."""
    request = request.with_generation(max_tokens=None, stop=())
    return setup.body(request, Target(setup.settings, replica.server)).fields


async def counted(setup: Setup, replica: Replica, request: Request) -> int | None:
    """The tokens of a prompt, if the replica can count them quickly and without generating."""
    tokenizer = replica.server.tokenizer
    if tokenizer and setup.settings.protocol == "chat" and len(request.input.prompts) <= 1:
        with suppress(RequestError):
            async with briefly():
                body = prompt_body(setup, replica, request)
                return len(await tokenizer.tokenize(setup.link(replica, request), body))
    return None


async def _next_batch(response: aiohttp.ClientResponse, reader: ReplyReader) -> list[Event]:
    try:
        if not reader.relay.is_complete:
            return reader.feed(await response.content.readany())
        seconds = CALL_WAIT_SECONDS if reader.relay.may_go_on else USAGE_WAIT_SECONDS
        async with asyncio.timeout(seconds):
            return reader.feed(await response.content.readany())
    except (aiohttp.ClientError, TimeoutError) as failure:
        return reader.fail(explained(failure))


async def _first_batch(response: aiohttp.ClientResponse, reader: ReplyReader) -> list[Event]:
    events: list[Event] = []
    while True:
        events += (batch := await _next_batch(response, reader))
        if reader.done or _has_content(batch):
            return events


def _has_content(batch: list[Event]) -> bool:
    return any(not isinstance(event, Usage | Extra) for event in batch)
