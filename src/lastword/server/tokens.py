"""The tokenizer's routes, in the shapes that vLLM's clients and lm-eval use."""

from aiohttp import web
from msgspec import Struct

from lastword.backends.model import Tokenizing
from lastword.backends.registry import Lease
from lastword.core.errors import RequestError
from lastword.protocols import chat, completions
from lastword.protocols.codec import Count, convert
from lastword.server.admission import TICKET
from lastword.server.deployment import MODELS
from lastword.server.exchange import json_response


class _Tokens(Struct):
    tokens: list[Count]
    model: str | None = None


class TokenRoutes:
    async def tokenize(self, http: web.Request) -> web.Response:
        body = await http[TICKET].json()
        request = chat.read(body) if body.get("messages") else completions.read(body)
        if len(request.input.prompts) > 1:
            raise RequestError("prompt must be one text", "prompt")
        async with http[MODELS].lease(request.envelope.model) as lease:
            (tokens,) = await _tokenizing(lease).tokenize(request)
            context = lease.model.context
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": context})

    async def detokenize(self, http: web.Request) -> web.Response:
        wire = convert(await http[TICKET].json(), _Tokens)
        async with http[MODELS].lease(wire.model or "") as lease:
            return json_response({"prompt": _tokenizing(lease).detokenize(wire.tokens, "tokens")})

    async def info(self, http: web.Request) -> web.Response:
        async with http[MODELS].lease(http.query.get("model", "")) as lease:
            return json_response(_tokenizing(lease).tokenizer_info)


def _tokenizing(lease: Lease) -> Tokenizing:
    if not (tokenizing := lease.model.tokenizing):
        raise RequestError(f"{lease.name} does not run here, so it has no tokenizer here", "model")
    return tokenizing
