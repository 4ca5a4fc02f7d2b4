"""The tokenizer's routes, in the shapes that vLLM's clients and lm-eval use."""

from typing import TYPE_CHECKING, Any

from aiohttp import web
from msgspec import Struct

from lastword.core.errors import RequestError
from lastword.protocols import chat, completions
from lastword.protocols.codec import Count, convert
from lastword.server.admission import TICKET
from lastword.server.exchange import json_response
from lastword.server.models import Models

if TYPE_CHECKING:
    from lastword.engine.local_model import LocalModel


class _Tokens(Struct):
    tokens: list[Count]
    model: str | None = None


class TokenRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    async def _local(self, name: Any) -> "LocalModel":
        served, _ = await self._models.find(name or "")
        if not (model := self._models.local.get(served)):
            raise RequestError(f"{served} does not run here, so it has no tokenizer here", "model")
        return model

    async def tokenize(self, http: web.Request) -> web.Response:
        body = await http[TICKET].json()
        request = chat.read(body) if body.get("messages") else completions.read(body)
        if len(request.prompts) > 1:
            raise RequestError("prompt must be one text", "prompt")
        model = await self._local(request.model)
        (tokens,) = await model.tokenize(request)
        return json_response(
            {"tokens": tokens, "count": len(tokens), "max_model_len": model.context}
        )

    async def detokenize(self, http: web.Request) -> web.Response:
        wire = convert(await http[TICKET].json(), _Tokens)
        tokenizer = (await self._local(wire.model)).tokenizer
        tokenizer.check(wire.tokens, "tokens")
        return json_response({"prompt": tokenizer.decode(wire.tokens)})

    async def info(self, http: web.Request) -> web.Response:
        model = await self._local(http.query.get("model"))
        template = model.conversations.template.source if model.conversations else None
        return json_response({**model.tokenizer.named, "chat_template": template})
