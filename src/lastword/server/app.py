"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from lastword.core.events import Json
from lastword.core.limits import Limits
from lastword.journal import journaled
from lastword.protocols import chat, completions
from lastword.protocols.codec import Codec
from lastword.server import exchange
from lastword.server.exchange import json_response, read_json
from lastword.server.models import Models
from lastword.server.tokens import TokenRoutes

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_CODECS = {"/v1/chat/completions": chat.CODEC, "/v1/completions": completions.CODEC}


class _Routes:
    def __init__(self, models: Models, limits: Limits) -> None:
        self._models = models
        self._limits = limits
        self._started = int(time.time())

    async def generate(self, codec: Codec, http: web.Request) -> web.StreamResponse:
        request = codec.read(await read_json(http))
        self._limits.check(request)
        name, backend = await self._models.find(request.model)
        request, request_id = replace(request, model=name), exchange.new_request_id()
        stream = journaled(request, backend.generate(request), request_id)
        return await exchange.respond(http, codec, request, stream, request_id)

    def _card(self, name: str, backend: object) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "lastword"}
        return card | {"max_model_len": getattr(backend, "context", None)}

    async def list_models(self, _: web.Request) -> web.Response:
        cards = [self._card(*pair) for pair in (await self._models.all()).items()]
        return json_response({"object": "list", "data": cards})

    async def show_model(self, http: web.Request) -> web.Response:
        return json_response(self._card(*await self._models.find(http.match_info["name"])))

    async def health(self, _: web.Request) -> web.Response:
        return json_response({"status": "alive"})

    async def ready(self, _: web.Request) -> web.Response:
        ready = self._models.ready
        return json_response({"status": "ready" if ready else "not ready"}, 200 if ready else 503)


@web.middleware
async def _envelope_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as failure:
        error = exchange.as_request_error(failure)
    headers = exchange.id_headers(exchange.new_request_id())
    if error.retry_after:
        headers["Retry-After"] = error.retry_after
    return json_response(_CODECS.get(request.path, chat.CODEC).error(error), error.status, headers)


def make_app(models: Models, limits: Limits) -> web.Application:
    routes, tokens = _Routes(models, limits), TokenRoutes(models)
    app = web.Application(client_max_size=limits.body_bytes, middlewares=[_envelope_errors])
    app.add_routes(
        [
            *(web.post(path, partial(routes.generate, codec)) for path, codec in _CODECS.items()),
            web.get("/v1/models", routes.list_models),
            web.get("/v1/models/{name:.+}", routes.show_model),
            web.post("/tokenize", tokens.tokenize),
            web.post("/detokenize", tokens.detokenize),
            web.get("/tokenizer_info", tokens.info),
            web.get("/health", routes.health),
            web.get("/ready", routes.ready),
        ]
    )
    return app
