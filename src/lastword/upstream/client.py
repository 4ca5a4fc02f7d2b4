"""An upstream, as a model."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from lastword.backends.model import Embedding, Health, Model, RemoteTokenizing, Reranking, Stream
from lastword.backends.streams import collect
from lastword.backends.validation import validated
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Control, Request
from lastword.core.retrieval import Embed, Ranking, Rerank, Vectors
from lastword.http_client import Client
from lastword.settings import UpstreamSettings
from lastword.upstream import (
    messages_reply,
    messages_request,
    openai_reply,
    openai_request,
    retrieval,
)
from lastword.upstream.attempt import Setup, counted, prompt_body
from lastword.upstream.body import Target
from lastword.upstream.dialect import Dialect
from lastword.upstream.failover import Failover, note_failure
from lastword.upstream.fields import count_of, present, without
from lastword.upstream.link import Link
from lastword.upstream.replicas import Replica, Replicas, context_of, listed_models
from lastword.upstream.servers import OTHER, SERVERS, Server
from lastword.upstream.tokenizers import PromptTokenizer, Tokenizer

T = TypeVar("T")

_DIALECTS = {
    "chat": Dialect(
        openai_request.path,
        openai_request.body,
        openai_request.ask_for_stream,
        openai_request.key_headers,
        openai_request.headers,
        openai_reply.Reader,
        openai_reply.Chunk,
        has_true_finishes=False,
    ),
    "messages": Dialect(
        messages_request.path,
        messages_request.body,
        messages_request.ask_for_stream,
        messages_request.key_headers,
        messages_request.headers,
        messages_reply.Reader,
        messages_reply.StreamEvent,
        has_true_finishes=True,
    ),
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
        dialect = _DIALECTS[settings.protocol]
        self.setup = Setup(settings, dialect, key, event_bytes)
        self._on_failure = on_failure
        self._client = Client(settings.connect_seconds, settings.silence_seconds, settings.tls)
        headers = {"content-type": "application/json", **(dialect.key_headers(key) if key else {})}
        headers |= settings.extra_headers()
        links = [Link.to(url, self._client, headers, event_bytes) for url in settings.urls]
        stated = SERVERS[settings.server] if settings.server else None
        self._replicas = Replicas([Replica(link, stated) for link in links], settings.rest_seconds)

    @property
    def remote_tokenizing(self) -> RemoteTokenizing | None:
        return self if self.setup.settings.protocol == "chat" else None

    @property
    def embedding(self) -> Embedding | None:
        """Whether its server has such a route is for that server to say."""
        return self if self.setup.settings.protocol == "chat" else None

    @property
    def reranking(self) -> Reranking | None:
        return self if self.setup.settings.protocol == "chat" else None

    async def embed(self, request: Request, task: Embed) -> Vectors:
        return await self._retrieve(request, partial(retrieval.embed, request, task))

    async def rerank(self, request: Request, task: Rerank) -> Ranking:
        return await self._retrieve(request, partial(retrieval.rerank, request, task))

    def generate(self, request: Request, control: Control) -> Stream:
        return validated(request, self._unvalidated(request))

    def fingerprint(self, request: Request) -> object:
        setup = self.setup
        body = setup.body(request, Target(setup.settings, OTHER)).fields
        body["messages"] = [sorted(message.items()) for message in body.get("messages", ())]
        origin = request.envelope.origin
        headers = {**origin.passed, **setup.dialect.headers(request)}
        own = (request.text_stops, request.generation.include_stop, headers)
        return setup.settings, sorted(body.items()), own, request.generation.repetition_detection

    async def count_tokens(self, request: Request) -> int:
        async def by_messages(replica: Replica, link: Link) -> int:
            body = without(prompt_body(self.setup, replica, request), "max_tokens")
            reply = await link.json(link.api("/messages/count_tokens"), body)
            return count_of(reply, "input_tokens")

        async def by_tokenizer(replica: Replica, _: Link) -> int | None:
            return await counted(self.setup, replica, request)

        if self.setup.settings.protocol == "messages":
            return await self._on_any_replica(request, by_messages)
        if count := await self._on_any_replica(request, by_tokenizer):
            return count
        # Chat itself has no way to count, but a reply of one token comes with the exact figure.
        shortest = request.with_generation(max_tokens=1, stop=())
        return (await collect(shortest, self._unvalidated(shortest))).usage.prompt_tokens

    async def tokenize_remotely(self, request: Request) -> list[int]:
        async def ask(replica: Replica, link: Link) -> list[int]:
            body = prompt_body(self.setup, replica, request)
            return await _tokenizer(replica).tokenize(link, body)

        return await self._on_any_replica(request, ask)

    async def detokenize_remotely(self, request: Request, tokens: list[int]) -> str:
        async def ask(replica: Replica, link: Link) -> str:
            return await _tokenizer(replica).detokenize(link, self.setup.model(request), tokens)

        return await self._on_any_replica(request, ask)

    async def passed_models(self) -> dict[str, int | None]:
        async def ask(replica: Replica, link: Link) -> dict[str, int | None]:
            listed = await listed_models(link)
            if replica.server.overseer:
                contexts = await asyncio.gather(*(context_of(replica, link, n) for n in listed))
                return dict(zip(listed, contexts, strict=True))
            return listed

        return await self._on_any_replica(None, ask)

    async def context_length(self, name: str) -> int | None:
        replica = self._replicas.order(None)[0]
        link = self.setup.link(replica, None)
        return await context_of(replica, link, self.setup.settings.model or name)

    async def health(self) -> Health:
        """That of its best replica."""

        async def of(link: Link) -> Health:
            if root := self.setup.settings.health_url:
                return Health(await self._client.health_status(root))
            return Health(await self._client.status(link.root("/health"), link.proxy))

        results = await asyncio.gather(*(of(replica.link) for replica in self._replicas.all))
        return max(results, key=lambda health: health.is_good)

    async def close(self) -> None:
        await self._client.close()

    def _unvalidated(self, request: Request) -> Stream:
        request = request.with_default_repetition(self.setup.settings.repetition_detection)
        return Failover(self.setup, self._replicas, request, self._on_failure).batches()

    async def _retrieve(
        self, request: Request, ask: Callable[[Link, Server, Json], Awaitable[T]]
    ) -> T:
        body = without(request.envelope.origin.body, "model")
        body |= present(model=self.setup.model(request) or None)
        untried = list(self._replicas.order(request))
        while True:
            replica = untried.pop(0)
            link = self.setup.link(replica, request)
            replica.load += 1
            try:
                return await ask(link, await replica.identify(link), body)
            except RequestError as error:
                is_its_own = note_failure(self._replicas, replica, request, error, self._on_failure)
                if not (is_its_own and untried):
                    raise
            finally:
                replica.load -= 1

    async def _on_any_replica(
        self, request: Request | None, ask: Callable[[Replica, Link], Awaitable[T]]
    ) -> T:
        async def on(replica: Replica) -> T:
            link = self.setup.link(replica, request)
            await replica.identify(link)
            return await ask(replica, link)

        *others, last = self._replicas.order(request)
        for replica in others:
            with suppress(RequestError):
                return await on(replica)
        return await on(last)


def _tokenizer(replica: Replica) -> Tokenizer:
    if replica.server is OTHER:
        return PromptTokenizer()
    if not replica.server.tokenizer:
        raise RequestError("this model's upstream has no route for its tokenizer", "model")
    return replica.server.tokenizer
