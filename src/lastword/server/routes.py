"""The routes."""

import time
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from aiohttp import web

from lastword.core.events import Json
from lastword.protocols import chat, completions, messages, responses
from lastword.server import metrics, page, retrieval
from lastword.server.deployment import DEPLOYMENT, MODELS
from lastword.server.exchange import json_response
from lastword.server.service import Endpoint, Service
from lastword.server.stored import StoredRoutes
from lastword.server.tokens import TokenRoutes

_ENDPOINTS = {
    "/v1/chat/completions": Endpoint(chat.CODEC),
    "/v1/completions": Endpoint(completions.CODEC),
    "/v1/messages": Endpoint(messages.CODEC),
    "/v1/responses": Endpoint(responses.CODEC, keeps_history=True),
}


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._version = version("lastword")
        self._started = int(time.time())

    def table(self) -> list[web.RouteDef]:
        generate, tokens = self._service.generate, TokenRoutes(self._service)
        return [
            *(web.post(path, partial(generate, each)) for path, each in _ENDPOINTS.items()),
            *retrieval.routes(self._service),
            web.post("/v1/messages/count_tokens", self.count_tokens),
            web.post("/v1/responses/input_tokens", self.count_response_tokens),
            *StoredRoutes(self._service.history, self._service.background).table(),
            web.get("/v1/models", self.list_models),
            web.get("/v1/models/{name:.+}", self.show_model),
            web.get("/v1/detectors", self.list_detectors),
            web.post("/tokenize", tokens.tokenize),
            web.post("/detokenize", tokens.detokenize),
            web.get("/tokenizer_info", tokens.info),
            *page.routes(),
            web.get("/health", self.health),
            web.get("/ready", self.ready),
            web.get("/metrics", self.metrics),
        ]

    async def count_tokens(self, http: web.Request) -> web.Response:
        count = await self._service.count_tokens(Endpoint(messages.COUNTING_CODEC), http)
        return json_response({"input_tokens": count})

    async def count_response_tokens(self, http: web.Request) -> web.Response:
        count = await self._service.count_tokens(_ENDPOINTS["/v1/responses"], http)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def list_models(self, http: web.Request) -> web.Response:
        cards = [self._card(*each) for each in (await http[MODELS].listed()).items()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    async def show_model(self, http: web.Request) -> web.Response:
        _, name = http[MODELS].resolve(http.match_info["name"])
        return json_response(self._card(name, await http[MODELS].context_length(name)))

    async def list_detectors(self, http: web.Request) -> web.Response:
        return json_response({"object": "list", "data": http[DEPLOYMENT].catalog.listed()})

    async def health(self, _: web.Request) -> web.Response:
        return json_response({"status": "alive", "lastword": self._version})

    async def ready(self, http: web.Request) -> web.Response:
        ready = http[MODELS].ready
        return json_response({"status": "ready" if ready else "not ready"}, 200 if ready else 503)

    async def metrics(self, http: web.Request) -> web.Response:
        loads = {name: model.engine_load() for name, model in http[MODELS].loaded.items()}
        body = metrics.render({name: load for name, load in loads.items() if load})
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    def _card(self, name: str, context: int | None) -> Json:
        """One object that both OpenAI's and Anthropic's clients can read."""
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "lastword",
            "max_model_len": context,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._started, UTC),
            "lifecycle": "active",
            "max_input_tokens": context,
        }
