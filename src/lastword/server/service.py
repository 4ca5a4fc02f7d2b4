"""What every route shares: the stores, and the one path to a reply."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from lastword import logs
from lastword.backends import cache
from lastword.backends.fallback import first_to_begin
from lastword.backends.model import Stream
from lastword.backends.registry import Lease
from lastword.backends.request_log import RequestRecord, logged
from lastword.backends.stores import MemoryStore, RedisStore, Room, Store
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.fold import Result
from lastword.core.request import Request
from lastword.guard.guard import Guard
from lastword.protocols.codec import Codec
from lastword.protocols.detections import with_detectors
from lastword.server import exchange, history, metrics, replies
from lastword.server.admission import TICKET
from lastword.server.background import event_log
from lastword.server.background.responses import BackgroundResponses
from lastword.server.background.run import Work
from lastword.server.config import Config, Retention
from lastword.server.deployment import DEPLOYMENT, MODELS
from lastword.server.exchange import CALLER, REQUEST_ID
from lastword.server.holdings import HOLDINGS
from lastword.server.tracing import configured_tracer
from lastword.server.visit import VISIT

_PROTOCOL_HEADERS = ("anthropic-version", "anthropic-beta")


class Endpoint(NamedTuple):
    """How one route that generates differs from the others."""

    codec: Codec
    keeps_history: bool = False
    halts_on_report: bool = False
    """Even a detector that only reports keeps flagged input from the model."""


class _Job(NamedTuple):
    """One request for a reply, with all that does not depend on which model writes it."""

    endpoint: Endpoint
    http: web.Request
    request: Request
    conversation: history.Conversation | None
    heading: exchange.Heading
    observer: metrics.Observer
    leases: AsyncExitStack
    guards: list[Guard]
    """One for each model that has been tried."""

    @property
    def admitted(self) -> Request | None:
        return self.guards[-1].admitted if self.guards else None


class Service:
    def __init__(self, config: Config) -> None:
        """Only what a reload cannot change is taken from this config."""
        self._config = config
        self._cache = self._store(cache.PREFIX, config.cache) if config.cache else None
        self.history = history.History(self._store(history.PREFIX, config.responses))
        signals = Retention(event_log.LAPSE_SECONDS, shares=config.responses.shares)
        self.background = BackgroundResponses(
            event_log.Stores(
                self._store(event_log.EVENTS_PREFIX, config.responses),
                self._store(event_log.SIGNALS_PREFIX, signals),
            )
        )
        self.tracer = configured_tracer()

    async def generate(self, endpoint: Endpoint, http: web.Request) -> web.StreamResponse:
        visit = http[VISIT]
        body, conversation = await self._body(endpoint, http)
        asked = endpoint.codec.read(body)
        async with AsyncExitStack() as leases:
            traced = leases.enter_context(self.tracer.span(visit, asked))
            request = self.with_envelope(http, asked)
            await reserve(http, request)
            observer = metrics.Observer(visit.model, key=visit.key.name, route=visit.route)
            heading = exchange.Heading(request.envelope.model)
            job = _Job(endpoint, http, request, conversation, heading, observer, leases, [])
            if request.delivery.background:
                work = self._work(job._replace(leases=leases.pop_all()), traced)
                return await self.background.start(http, work)
            stream = _accounted(job, await self._reply(job), traced)
            if request.generation.echo:
                stream = replies.in_small_batches(stream)
            return await exchange.respond(http, endpoint.codec, request, stream, heading)

    async def count_tokens(self, endpoint: Endpoint, http: web.Request) -> int:
        body, _ = await self._body(endpoint, http)
        async with self.addressed(http, endpoint.codec.read(body)) as (request, lease):
            return await guard_of(endpoint, http, request, lease).count_tokens()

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
            await self.history.store.get("", ["probe"])

    async def close(self) -> None:
        await self.background.close()
        await self.tracer.close()
        for store in filter(None, (self._cache, self.history.store)):
            await store.close()

    async def _body(
        self, endpoint: Endpoint, http: web.Request
    ) -> tuple[Json, history.Conversation | None]:
        """The body, with any stored items that it refers to written into it."""
        body = await addressed_body(http)
        if not endpoint.keeps_history:
            return body, None
        try:
            conversation = await self.history.conversation(body, http[CALLER], http[TICKET])
        except RequestError as error:
            if error.code == "previous_response_not_found":
                await self.background.refuse_to_continue(http[CALLER], body["previous_response_id"])
            raise
        return conversation.written_into(body), conversation

    @asynccontextmanager
    async def addressed(
        self, http: web.Request, request: Request
    ) -> AsyncIterator[tuple[Request, Lease]]:
        """The request with its envelope filled in, and a lease on its model."""
        request = self.with_envelope(http, request)
        async with http[MODELS].lease(request.envelope.model) as lease:
            yield request, lease

    def with_envelope(self, http: web.Request, request: Request) -> Request:
        self._config.limits.check(request)
        _, name = http[MODELS].resolve(request.envelope.model)
        origin = replace(
            request.envelope.origin,
            headers=_headers(http, _PROTOCOL_HEADERS),
            passed=self.passed_headers(http),
        )
        return with_detectors(request).with_envelope(model=name, caller=http[CALLER], origin=origin)

    def _work(self, job: _Job, traced: Callable[[RequestRecord], None]) -> Work:
        """A background response takes over all that its request holds."""
        holdings = ExitStack()
        holdings.enter_context(job.http[HOLDINGS].owned())
        if quota := job.http[VISIT].quota:
            quota.is_handed_over = True
            job.leases.push_async_callback(quota.settle)

        async def stream() -> Stream:
            async with aclosing(_accounted(job, await self._reply(job), traced)) as batches:
                async for batch in batches:
                    yield batch

        def storable() -> Request:
            return history.storable(job.request, job.admitted).with_envelope(
                model=job.heading.model
            )

        async def keep(result: Result) -> None:
            assert job.conversation
            await self.history.keep(storable(), job.conversation, job.admitted, result)

        return Work(job.request, stream(), storable, keep, job.leases, holdings)

    async def _reply(self, job: _Job) -> Stream:
        """From the model that was asked for, or else from one of its fallbacks."""
        envelope = job.request.envelope
        if not (fallbacks := job.http[MODELS].fallbacks(envelope.model)):
            return await self._reply_of(job, envelope.model)

        def note(error: RequestError) -> None:
            entry = job.http[VISIT].model
            logs.warning("model failed", id=envelope.id, model=entry, status=error.status)

        names = (envelope.model, *fallbacks)
        return first_to_begin([partial(self._reply_of, job, name) for name in names], note)

    async def _reply_of(self, job: _Job, name: str) -> Stream:
        http, request, models = job.http, job.request, job.http[MODELS]
        lease = await job.leases.enter_async_context(models.lease(name))
        if not lease.model.generates:
            raise lease.model.cannot("generate")
        if name != request.envelope.model:
            asked_entry, _ = models.resolve(request.envelope.model)
            lease = lease._replace(policy=models.policies[asked_entry].joined(lease.policy))
            request = request.with_envelope(model=name)
        job.heading.model, http[VISIT].model = name, lease.entry
        job.observer.served_by(lease.entry, repairing=lease.model.repairs_endings)
        guard, cached = guard_of(job.endpoint, http, request, lease), None
        job.guards.append(guard)
        if self._cache:
            directives = ",".join(http.headers.getall("Cache-Control", ()))
            looked_up = job.observer.looked_up
            cached = partial(cache.Cached, self._cache, directives, job.heading.headers, looked_up)
        stream = guard.generate(cached)
        if not request.delivery.stream or job.conversation or self._cache:
            stream = replies.charged(stream, http[TICKET])
        if job.conversation and not request.delivery.background:
            return self.history.recorded(request, job.conversation, stream, lambda: guard.admitted)
        return stream

    def _store(self, prefix: str, retention: Retention) -> Store:
        room = Room(retention.seconds, retention.mib << 20, retention.shares)
        url = self._config.redis
        return RedisStore(url, prefix, room) if url else MemoryStore(room)


def guard_of(endpoint: Endpoint, http: web.Request, request: Request, lease: Lease) -> Guard:
    catalog, halts = http[DEPLOYMENT].catalog, endpoint.halts_on_report
    return Guard(request, endpoint.codec, lease.model, catalog, lease.policy, halts_on_report=halts)


def _accounted(job: _Job, stream: Stream, traced: Callable[[RequestRecord], None]) -> Stream:
    """Charged to its key, logged, and counted in metrics."""
    visit, request = job.http[VISIT], job.request
    if visit.quota:
        stream = visit.quota.metered(request, stream)
    job.http[REQUEST_ID] = request.envelope.id
    return logged(request, stream, job.observer, traced, **visit.log_fields())


async def addressed_body(http: web.Request) -> Json:
    """The model is noted at once, so that the log can name it if the rest of the body is refused."""
    body = await http[TICKET].json()
    if isinstance(name := body.get("model") or "", str):
        http[VISIT].model = http[MODELS].entry_for(name) or ""
    return body


async def reserve(http: web.Request, request: Request) -> None:
    """The memory and the tokens that a request is known to need, before any work is done for it."""
    if request.delivery.background:
        http[TICKET].hold_background_place()
    http[TICKET].hold_choices(request.choices or len(request.input.prompts))
    http[TICKET].hold_reply(replies.echo_bytes(request))
    if quota := http[VISIT].quota:
        await quota.reserve_prompt(request)


def _headers(http: web.Request, names: Sequence[str]) -> dict[str, str]:
    return {
        name.lower(): ",".join(http.headers.getall(name)) for name in names if name in http.headers
    }
