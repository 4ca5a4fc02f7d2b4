"""The application: what happens around every route."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from aiohttp import web

from lastword import logs
from lastword.backends.registry import Registry
from lastword.backends.request_log import error_fields
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.spellings import advised, route_advice
from lastword.protocols import chat, messages
from lastword.server import metrics, page
from lastword.server.access import Access
from lastword.server.admission import TICKET, Admission
from lastword.server.config import Config
from lastword.server.deployment import DEPLOYMENT, MODELS, Deployment, Deployments
from lastword.server.exchange import CALLER, REQUEST_ID, as_request_error, json_response
from lastword.server.holdings import HOLDINGS, Holdings
from lastword.server.ledgers import MemoryLedger, RedisLedger
from lastword.server.quota import Quota
from lastword.server.routes import Routes
from lastword.server.service import Service
from lastword.server.stored import CANCEL
from lastword.server.visit import VISIT, Visit

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

STOP = web.AppKey[Callable[[], Awaitable[None]]]("stop")
"""Gives open requests time to finish, and ends the rest with an error."""
DEPLOYMENTS = web.AppKey("deployments", Deployments)
_HUNG_UP = 499
_LAST_WORDS_SECONDS = 2.0
"""After the drain, how long a stream has to deliver its error."""
_UNCOUNTED = {"/health", "/ready", "/metrics", *page.FILES}
"""These answer under any load."""


class Extension(NamedTuple):
    """More routes, from a package that this one does not know."""

    prefix: str
    """Errors on paths that start with this are written by `error`."""
    routes: Callable[[Service], list[web.RouteDef]]
    error: Callable[[RequestError], tuple[Json, int]]


def make_app(
    registry: Registry, config: Config, access: Access, extensions: Sequence[Extension] = ()
) -> web.Application:
    deployments = Deployments(Deployment(registry, config, access))
    service, admission = Service(config), Admission(config.limits)
    ledger = RedisLedger(config.redis) if config.redis else MemoryLedger()

    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        visit = request[VISIT] = Visit(request)
        holdings = request[HOLDINGS] = Holdings()
        # An idle connection keeps its last request, which must not keep a model or detector.
        holdings.stack.callback(request.pop, DEPLOYMENT, None)
        holdings.stack.callback(request.pop, MODELS, None)
        status = _HUNG_UP
        try:
            with holdings.owned():
                deployment = holdings.stack.enter_context(deployments.hold())
                response = await answer(request, handler, deployment)
            status = response.status
        except ConnectionError:
            response = web.Response(status=_HUNG_UP)  # Nobody is left to read it.
        except Exception as failure:
            response = _error_response(request, failure, extensions)
            status = response.status
        finally:
            if request.path not in _UNCOUNTED:
                labels = visit.key.name, visit.model, visit.route, status
                metrics.series(metrics.REQUESTS, *labels).inc()
        return response

    async def answer(
        http: web.Request, handler: Handler, deployment: Deployment
    ) -> web.StreamResponse:
        if admission.stopping:
            raise RequestError("the server is stopping", status=503)
        if deployment.access.is_preflight(http):
            return web.Response(status=204)
        key = http[VISIT].key = deployment.access.caller(http)
        http[CALLER], http[DEPLOYMENT] = key.digest, deployment
        http[MODELS] = deployment.registry.restricted_to(key.settings.models)
        if http.path in _UNCOUNTED:
            return await handler(http)
        http[TICKET] = http[HOLDINGS].stack.enter_context(admission.ticket(http, key.digest))
        http[HOLDINGS].stack.enter_context(metrics.OPEN.track_inprogress())
        # A key that is at its limit must still be able to cancel what holds it there.
        is_counted = http.method == "POST" and http[VISIT].route != CANCEL
        is_limited = key.settings.has_limits and is_counted
        response = await (within_quota(http, handler) if is_limited else handler(http))
        await response.prepare(http)  # The ticket lasts until a slow reader has it all.
        await response.write_eof()
        return response

    async def within_quota(http: web.Request, handler: Handler) -> web.StreamResponse:
        quota = http[VISIT].quota = Quota(http[VISIT].key, ledger)
        try:
            await quota.admit()
            return await handler(http)
        finally:
            if not quota.is_handed_over:
                await quota.settle()

    async def add_headers(http: web.Request, response: web.StreamResponse) -> None:
        visit = http.get(VISIT) or Visit(http)  # aiohttp refuses a bad `Expect` before `admit`.
        own_id = http.get(REQUEST_ID) or secrets.token_hex(12)
        ids = {"x-request-id": visit.caller_request_id or own_id, "request-id": own_id}
        response.headers.update(ids | deployments.current.access.cors_headers(http))
        if visit.quota:
            response.headers.update(visit.quota.headers)

    async def stop() -> None:
        await admission.drain(config.drain_seconds)
        await deployments.close()
        await admission.drain(_LAST_WORDS_SECONDS)
        await service.close()
        await ledger.close()

    app = web.Application(middlewares=[admit])
    app[STOP], app[DEPLOYMENTS] = stop, deployments
    app.on_response_prepare.append(add_headers)
    app.on_startup.append(service.try_store)
    app.add_routes(Routes(service).table())
    for extension in extensions:
        app.add_routes(extension.routes(service))
    return app


def _error_response(
    http: web.Request, failure: Exception, extensions: Sequence[Extension]
) -> web.Response:
    if isinstance(failure, web.HTTPNotFound) and (advice := route_advice(http.path)):
        failure = RequestError(advised(f"there is no route {http.path}", advice), status=404)
    error = as_request_error(failure)
    visit = http[VISIT]
    metrics.ERRORS.labels(visit.route, error.status).inc()
    if REQUEST_ID not in http:  # Or else the request log has it.
        http[REQUEST_ID] = secrets.token_hex(12)
        fields = error_fields(error) | visit.log_fields() | {"path": http.path[:200]}
        logs.info("request refused", id=http[REQUEST_ID], status=error.status, **fields)
    headers = {"Retry-After": error.retry_after} if error.retry_after else {}
    for extension in extensions:
        if http.path.startswith(extension.prefix):
            return json_response(*extension.error(error), headers)
    codec = messages.CODEC if http.path.startswith("/v1/messages") else chat.CODEC
    return json_response(codec.error(error), error.status, headers)
