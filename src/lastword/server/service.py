"""What every route shares: the stores, and the one path to a reply."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from lastword.backends.cache import Cached
from lastword.backends.registry import Lease
from lastword.backends.request_log import logged
from lastword.backends.stores import MemoryStore, RedisStore, Store
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Request
from lastword.guard.guard import Guard
from lastword.protocols.codec import Codec
from lastword.protocols.detections import with_detectors
from lastword.server import exchange, metrics, replies
from lastword.server.admission import TICKET
from lastword.server.config import Config, Retention
from lastword.server.deployment import DEPLOYMENT, MODELS
from lastword.server.exchange import CALLER, REQUEST_ID
from lastword.server.history import History, with_earlier_items
from lastword.server.tracing import configured_tracer
from lastword.server.visit import VISIT

_PROTOCOL_HEADERS = ("anthropic-version", "anthropic-beta")


class Endpoint(NamedTuple):
    """How one route that generates differs from the others."""

    codec: Codec
    keeps_history: bool = False
    halts_on_report: bool = False
    """Even a detector that only reports keeps flagged input from the model."""


class Service:
    def __init__(self, config: Config) -> None:
        """Only what a reload cannot change is taken from this config."""
        self._config = config
        self._cache = self._store(config.cache) if config.cache else None
        self.history = History(self._store(config.responses))
        self._tracer = configured_tracer()

    async def generate(self, endpoint: Endpoint, http: web.Request) -> web.StreamResponse:
        ticket, visit = http[TICKET], http[VISIT]
        body = await _addressed_body(http)
        earlier = []
        if endpoint.keeps_history:
            earlier = await self.history.earlier_items(body, http[CALLER], ticket)
            body = with_earlier_items(body, earlier)
        asked = endpoint.codec.read(body)
        with self._tracer.span(visit, asked) as traced:
            async with self.addressed(http, asked) as (request, lease):
                await _reserve(http, request)
                guard = self.guard(endpoint, http, request, lease)
                observer = metrics.Observer(
                    lease.entry,
                    key=visit.key.name,
                    route=visit.route,
                    repairing=lease.model.repairs_endings,
                )
                cached = partial(Cached, self._cache, observer.looked_up) if self._cache else None
                stream = guard.generate(cached)
                if not request.delivery.stream or endpoint.keeps_history or self._cache:
                    stream = replies.charged(stream, ticket)
                if endpoint.keeps_history:
                    stream = self.history.recorded(request, earlier, stream, lambda: guard.admitted)
                if visit.quota:
                    stream = visit.quota.metered(request, stream)
                http[REQUEST_ID] = request.envelope.id
                stream = logged(request, stream, observer, traced, **visit.log_fields())
                if request.generation.echo:
                    stream = replies.in_small_batches(stream)
                return await exchange.respond(http, endpoint.codec, request, stream)

    async def count_tokens(self, endpoint: Endpoint, http: web.Request) -> int:
        body = await _addressed_body(http)
        async with self.addressed(http, endpoint.codec.read(body)) as (request, lease):
            return await self.guard(endpoint, http, request, lease).count_tokens()

    def passed_headers(self, http: web.Request) -> dict[str, str]:
        """The caller's headers that go on to upstreams and remote detectors."""
        config = http[DEPLOYMENT].config
        passed = _headers(http, config.passthrough_headers) | http[VISIT].trace_headers
        if (name := config.bearer_header) and name in passed:
            passed["authorization"] = f"Bearer {passed.pop(name)}"
        return passed

    async def try_store(self, _: web.Application) -> None:
        """So that a wrong Redis URL is logged at the start. It may yet come up, so it is no error."""
        with suppress(RequestError):
            await self.history.store.get("lastword:probe")

    async def close(self) -> None:
        await self._tracer.close()
        for store in filter(None, (self._cache, self.history.store)):
            await store.close()

    @asynccontextmanager
    async def addressed(
        self, http: web.Request, request: Request
    ) -> AsyncIterator[tuple[Request, Lease]]:
        """The request with its envelope filled in, and a lease on its model."""
        self._config.limits.check(request)
        async with http[MODELS].lease(request.envelope.model) as lease:
            origin = replace(
                request.envelope.origin,
                headers=_headers(http, _PROTOCOL_HEADERS),
                passed=self.passed_headers(http),
            )
            request = with_detectors(request)
            yield request.with_envelope(model=lease.name, caller=http[CALLER], origin=origin), lease

    def guard(self, endpoint: Endpoint, http: web.Request, request: Request, lease: Lease) -> Guard:
        catalog, halts = http[DEPLOYMENT].catalog, endpoint.halts_on_report
        return Guard(
            request, endpoint.codec, lease.model, catalog, lease.policy, halts_on_report=halts
        )

    def _store(self, retention: Retention) -> Store:
        if self._config.redis:
            return RedisStore(self._config.redis, retention.seconds, retention.mib << 20)
        return MemoryStore(retention.seconds, retention.mib << 20)


async def _addressed_body(http: web.Request) -> Json:
    """The model is noted at once, so that the log can name it if the rest of the body is refused."""
    body = await http[TICKET].json()
    if isinstance(name := body.get("model") or "", str):
        http[VISIT].model = http[MODELS].entry_for(name) or ""
    return body


async def _reserve(http: web.Request, request: Request) -> None:
    """The memory and the tokens that a request is known to need, before any work is done for it."""
    http[TICKET].hold_choices(request.choices)
    http[TICKET].hold_reply(replies.echo_bytes(request))
    if quota := http[VISIT].quota:
        await quota.reserve_prompt(request)


def _headers(http: web.Request, names: Sequence[str]) -> dict[str, str]:
    return {
        name.lower(): ",".join(http.headers.getall(name)) for name in names if name in http.headers
    }
