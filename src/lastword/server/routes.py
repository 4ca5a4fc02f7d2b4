"""The routes."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from aiohttp import web
from msgspec.structs import replace

from lastword.backends.cache import cached
from lastword.backends.model import Backend
from lastword.backends.request_log import journaled
from lastword.backends.stores import MemoryStore, RedisStore, Store
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Request
from lastword.guard.catalog import Catalog
from lastword.guard.guarded import guard
from lastword.orchestrator import codec as orchestrator
from lastword.orchestrator.routes import DetectionRoutes
from lastword.protocols import chat, completions, messages, responses
from lastword.protocols.codec import Codec
from lastword.protocols.detections import with_detectors
from lastword.protocols.messages.request import read as read_messages
from lastword.server import exchange, metrics, page
from lastword.server.admission import TICKET
from lastword.server.config import Config, Retention
from lastword.server.exchange import CALLER, REQUEST_ID, json_response, require_type
from lastword.server.history import History
from lastword.server.models import Models
from lastword.server.tokens import TokenRoutes

_CODECS = {
    "/v1/chat/completions": chat.CODEC,
    "/v1/completions": completions.CODEC,
    "/v1/messages": messages.CODEC,
    "/v1/responses": responses.CODEC,
    "/api/v2/chat/completions-detection": orchestrator.CHAT,
    "/api/v2/text/completions-detection": orchestrator.COMPLETIONS,
}
_PROTOCOL_HEADERS = ("anthropic-version", "anthropic-beta")
_FORWARDED_TOKEN = "x-forwarded-access-token"


def _headers(http: web.Request, names: Sequence[str]) -> dict[str, str]:
    return {
        name.lower(): ",".join(http.headers.getall(name)) for name in names if name in http.headers
    }


class Routes:
    def __init__(self, models: Models, config: Config) -> None:
        def store(retention: Retention) -> Store:
            if config.redis:
                return RedisStore(config.redis, retention.seconds, retention.mib << 20)
            return MemoryStore(retention.seconds, retention.mib << 20)

        self._models = models
        self._config = config
        self.catalog = Catalog(config.detectors)
        for name, policy in models.policies.items():
            self.catalog.check_policy(policy, f"models.{name}.detectors")
        self._cache = store(config.cache) if config.cache else None
        self._history = History(store(config.responses))
        self._version = version("lastword")
        self._started = int(time.time())

    def table(self) -> list[web.RouteDef]:
        tokens = TokenRoutes(self._models)
        return [
            *(web.post(path, partial(self.generate, codec)) for path, codec in _CODECS.items()),
            web.post("/v1/messages/count_tokens", self.count_tokens),
            web.get("/v1/responses/{id}", self.get_response),
            web.delete("/v1/responses/{id}", self.delete_response),
            web.get("/v1/models", self.list_models),
            web.get("/v1/models/{name:.+}", self.show_model),
            web.post("/tokenize", tokens.tokenize),
            web.post("/detokenize", tokens.detokenize),
            web.get("/tokenizer_info", tokens.info),
            *DetectionRoutes(self.catalog, self._models, self.passed_headers).routes(),
            *page.routes(),
            web.get("/health", self.health),
            web.get("/ready", self.ready),
            web.get("/metrics", self.metrics),
        ]

    async def try_store(self, _: web.Application) -> None:
        """So that a wrong Redis URL is logged at the start. It may yet come up, so it is no error."""
        with suppress(RequestError):
            await self._history.store.get("lastword:probe")

    async def interrupt(self) -> None:
        """Whatever waits for a detector or a model ends with an error."""
        await self.catalog.close()
        await self._models.close()

    async def close(self) -> None:
        for store in filter(None, (self._cache, self._history.store)):
            await store.close()

    def passed_headers(self, http: web.Request) -> dict[str, str]:
        passed = _headers(http, self._config.passthrough_headers)
        if self._config.rewrite_forwarded_access_header and _FORWARDED_TOKEN in passed:
            passed["authorization"] = f"Bearer {passed.pop(_FORWARDED_TOKEN)}"
        return passed

    async def _address(self, http: web.Request, request: Request) -> tuple[Request, Backend]:
        """The request as its backend gets it, and that backend within its guard."""
        self._config.limits.check(request)
        policy = self._models.policies[self._models.entry(request.model)]
        name, backend = await self._models.find(request.model)
        origin = replace(
            request.origin,
            headers=_headers(http, _PROTOCOL_HEADERS),
            passed=self.passed_headers(http),
        )
        request = replace(with_detectors(request), model=name, caller=http[CALLER], origin=origin)
        return request, guard(backend, self.catalog, policy, request)

    async def generate(self, codec: Codec, http: web.Request) -> web.StreamResponse:
        if http.path.startswith("/api/"):
            require_type(http, "application/json")
        body, stored = await http[TICKET].json(), codec is responses.CODEC
        if stored:
            body = await self._history.expand(body, http[CALLER], http[TICKET])
        request = codec.read(body)
        entry = self._models.entry(request.model)
        request, backend = await self._address(http, request)
        http[TICKET].hold_choices(request.choices)
        observer = metrics.Observer(entry, repairing=entry not in self._models.local)
        stream = (
            cached(self._cache, backend, request, observer.looked_up)
            if self._cache
            else backend.generate(request)
        )
        if stored:
            stream = self._history.recorded(request, stream)
        http[REQUEST_ID] = request.id
        return await exchange.respond(http, codec, request, journaled(request, stream, observer))

    async def count_tokens(self, http: web.Request) -> web.Response:
        request, backend = await self._address(
            http, read_messages(await http[TICKET].json(), counting=True)
        )
        return json_response({"input_tokens": await backend.count_tokens(request)})

    async def get_response(self, http: web.Request) -> web.Response:
        return json_response(
            await self._history.get(http.match_info["id"], http[CALLER], http[TICKET])
        )

    async def delete_response(self, http: web.Request) -> web.Response:
        return json_response(await self._history.delete(http.match_info["id"], http[CALLER]))

    def _card(self, name: str) -> Json:
        """One object that both OpenAI's and Anthropic's clients can read."""
        context = local.context if (local := self._models.local.get(name)) else None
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

    async def list_models(self, _: web.Request) -> web.Response:
        cards = list(map(self._card, await self._models.listed()))
        return json_response({"object": "list", "data": cards, "has_more": False})

    async def show_model(self, http: web.Request) -> web.Response:
        name, _ = await self._models.find(http.match_info["name"])
        return json_response(self._card(name))

    async def health(self, _: web.Request) -> web.Response:
        return json_response({"status": "alive", "lastword": self._version})

    async def ready(self, _: web.Request) -> web.Response:
        ready = self._models.ready
        return json_response({"status": "ready" if ready else "not ready"}, 200 if ready else 503)

    async def metrics(self, _: web.Request) -> web.Response:
        body = metrics.render({name: each.engine for name, each in self._models.local.items()})
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})
