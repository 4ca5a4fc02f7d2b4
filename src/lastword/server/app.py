"""The application: what happens around every route."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from aiohttp import web

from lastword import logs
from lastword.backends.registry import Registry
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.protocols import chat, messages
from lastword.server import metrics, page
from lastword.server.access import Access
from lastword.server.admission import TICKET, Admission
from lastword.server.config import Config
from lastword.server.exchange import CALLER, REQUEST_ID, as_request_error, json_response
from lastword.server.routes import Routes
from lastword.server.service import Service

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

STOP = web.AppKey[Callable[[], Awaitable[None]]]("stop")
"""Gives open requests time to finish, and ends the rest with an error."""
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
    service, admission = Service(registry, config), Admission(config.limits)

    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if admission.stopping:
                raise RequestError("the server is stopping", status=503)
            if access.is_preflight(request):
                return web.Response(status=204)
            request[CALLER] = access.caller(request)
            if request.path in _UNCOUNTED:
                return await handler(request)
            with admission.ticket(request) as request[TICKET], metrics.OPEN.track_inprogress():
                response = await handler(request)
                await response.prepare(request)  # The ticket lasts until a slow reader has it all.
                await response.write_eof()
                return response
        except ConnectionError:
            return web.Response(status=499)  # Nobody is left to read it.
        except Exception as failure:
            return _error_response(request, failure, extensions)

    async def add_headers(http: web.Request, response: web.StreamResponse) -> None:
        request_id = http.get(REQUEST_ID) or secrets.token_hex(12)
        ids = {"x-request-id": request_id, "request-id": request_id}
        response.headers.update(ids | access.cors_headers(http))

    async def stop() -> None:
        await admission.drain(config.drain_seconds)
        await service.interrupt()
        await admission.drain(_LAST_WORDS_SECONDS)
        await service.close()

    app = web.Application(middlewares=[admit])
    app[STOP] = stop
    app.on_response_prepare.append(add_headers)
    app.on_startup.append(service.try_store)
    app.add_routes(Routes(service).table())
    for extension in extensions:
        app.add_routes(extension.routes(service))
    return app


def _error_response(
    http: web.Request, failure: Exception, extensions: Sequence[Extension]
) -> web.Response:
    error = as_request_error(failure)
    resource = http.match_info.route.resource
    route = resource.canonical if resource else "unknown"  # The path itself is a caller's text.
    metrics.ERRORS.labels(route, error.status).inc()
    if REQUEST_ID not in http:  # Or else the request log has it.
        http[REQUEST_ID] = secrets.token_hex(12)
        logs.info("request refused", id=http[REQUEST_ID], route=route, status=error.status)
    headers = {"Retry-After": error.retry_after} if error.retry_after else {}
    for extension in extensions:
        if http.path.startswith(extension.prefix):
            return json_response(*extension.error(error), headers)
    codec = messages.CODEC if http.path.startswith("/v1/messages") else chat.CODEC
    return json_response(codec.error(error), error.status, headers)
