"""What every route shares: the models, detectors and stores, and the one path to a reply."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from lastword.backends import cache
from lastword.backends.registry import Lease, Registry
from lastword.backends.request_log import logged
from lastword.backends.stores import MemoryStore, RedisStore, Room, Store
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Request
from lastword.guard.catalog import Catalog
from lastword.guard.guard import Guard
from lastword.protocols.codec import Codec
from lastword.protocols.detections import with_detectors
from lastword.server import exchange, history, metrics
from lastword.server.admission import TICKET
from lastword.server.config import Config, Retention
from lastword.server.exchange import CALLER, REQUEST_ID

_PROTOCOL_HEADERS = ("anthropic-version", "anthropic-beta")


class Endpoint(NamedTuple):
    """How one route that generates differs from the others."""

    codec: Codec
    keeps_history: bool = False
    halts_on_report: bool = False
    """Even a detector that only reports keeps flagged input from the model."""


class Service:
    def __init__(self, registry: Registry, config: Config) -> None:
        self.registry = registry
        self.catalog = Catalog(config.detectors)
        for name, policy in registry.policies.items():
            self.catalog.check_policy(policy, f"models.{name}.detectors")
        self._config = config
        self._cache = self._store(cache.PREFIX, config.cache) if config.cache else None
        self.history = history.History(self._store(history.PREFIX, config.responses))

    async def generate(self, endpoint: Endpoint, http: web.Request) -> web.StreamResponse:
        ticket = http[TICKET]
        body, conversation = await self._body(endpoint, http)
        async with self._addressed(http, endpoint.codec.read(body)) as (request, lease):
            ticket.hold_choices(request.choices)
            guard = self._guard(endpoint, request, lease)
            observer = metrics.Observer(lease.entry, repairing=lease.model.repairs_endings)
            headers: dict[str, str] = {}
            cached = None
            if self._cache:
                asked = ",".join(http.headers.getall("Cache-Control", ()))
                cached = partial(cache.Cached, self._cache, asked, headers, observer.looked_up)
            stream = guard.generate(cached)
            if conversation:
                stream = self.history.recorded(
                    request, conversation, stream, lambda: guard.admitted
                )
            http[REQUEST_ID] = request.envelope.id
            stream = logged(request, stream, observer)
            return await exchange.respond(http, endpoint.codec, request, stream, headers)

    async def count_tokens(self, endpoint: Endpoint, http: web.Request) -> int:
        body, _ = await self._body(endpoint, http)
        async with self._addressed(http, endpoint.codec.read(body)) as (request, lease):
            return await self._guard(endpoint, request, lease).count_tokens()

    def passed_headers(self, http: web.Request) -> dict[str, str]:
        """The caller's headers that go on to upstreams and remote detectors."""
        passed = _headers(http, self._config.passthrough_headers)
        if (name := self._config.bearer_header) and name in passed:
            passed["authorization"] = f"Bearer {passed.pop(name)}"
        return passed

    async def try_store(self, _: web.Application) -> None:
        """So that a wrong Redis URL is logged at the start. It may yet come up, so it is no error."""
        with suppress(RequestError):
            await self.history.store.get("", ["probe"])

    async def interrupt(self) -> None:
        """Whatever waits for a detector or a model ends with an error."""
        await self.catalog.close()
        await self.registry.close()

    async def close(self) -> None:
        for store in filter(None, (self._cache, self.history.store)):
            await store.close()

    async def _body(
        self, endpoint: Endpoint, http: web.Request
    ) -> tuple[Json, history.Conversation | None]:
        """The body, with any stored items that it refers to written into it."""
        body = await http[TICKET].json()
        if not endpoint.keeps_history:
            return body, None
        conversation = await self.history.conversation(body, http[CALLER], http[TICKET])
        return conversation.written_into(body), conversation

    @asynccontextmanager
    async def _addressed(
        self, http: web.Request, request: Request
    ) -> AsyncIterator[tuple[Request, Lease]]:
        """The request with its envelope filled in, and a lease on its model."""
        self._config.limits.check(request)
        async with self.registry.lease(request.envelope.model) as lease:
            origin = replace(
                request.envelope.origin,
                headers=_headers(http, _PROTOCOL_HEADERS),
                passed=self.passed_headers(http),
            )
            request = with_detectors(request)
            yield request.with_envelope(model=lease.name, caller=http[CALLER], origin=origin), lease

    def _guard(self, endpoint: Endpoint, request: Request, lease: Lease) -> Guard:
        halts = endpoint.halts_on_report
        return Guard(
            request, endpoint.codec, lease.model, self.catalog, lease.policy, halts_on_report=halts
        )

    def _store(self, prefix: str, retention: Retention) -> Store:
        room = Room(retention.seconds, retention.mib << 20, retention.shares)
        url = self._config.redis
        return RedisStore(url, prefix, room) if url else MemoryStore(room)


def _headers(http: web.Request, names: Sequence[str]) -> dict[str, str]:
    return {
        name.lower(): ",".join(http.headers.getall(name)) for name in names if name in http.headers
    }
