"""The tokenizer's routes, in the shapes that vLLM's clients and lm-eval use."""

from aiohttp import web
from msgspec import Struct

from lastword.backends.model import Tokenizing
from lastword.backends.registry import Lease
from lastword.core.errors import RequestError
from lastword.core.request import Envelope, Request
from lastword.protocols import chat, completions
from lastword.protocols.codec import Count, convert
from lastword.server.admission import TICKET
from lastword.server.deployment import MODELS
from lastword.server.exchange import json_response
from lastword.server.service import Endpoint, Service, guard_of


class _Tokens(Struct):
    tokens: list[Count]
    model: str | None = None


class TokenRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def tokenize(self, http: web.Request) -> web.Response:
        body = await http[TICKET].json()
        codec = chat.CODEC if body.get("messages") else completions.CODEC
        request = codec.read(body)
        if len(request.input.prompts) > 1:
            raise RequestError("prompt must be one text", "prompt")
        async with self._service.addressed(http, request) as (request, lease):
            if remote := lease.model.remote_tokenizing:
                admitted = await guard_of(Endpoint(codec), http, request, lease).admit()
                if admitted is None:
                    raise RequestError("a detector blocks this text from the model's upstream")
                tokens = await remote.tokenize_remotely(admitted)
            else:
                (tokens,) = await _tokenizing(lease).tokenize(request)
            context = await lease.model.context_length(lease.name)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": context})

    async def detokenize(self, http: web.Request) -> web.Response:
        wire = convert(await http[TICKET].json(), _Tokens)
        request = Request(envelope=Envelope(model=wire.model or ""))
        async with self._service.addressed(http, request) as (request, lease):
            if remote := lease.model.remote_tokenizing:
                text = await remote.detokenize_remotely(request, wire.tokens)
            else:
                text = _tokenizing(lease).detokenize(wire.tokens, "tokens")
        return json_response({"prompt": text})

    async def info(self, http: web.Request) -> web.Response:
        async with http[MODELS].lease(http.query.get("model", "")) as lease:
            return json_response(_tokenizing(lease).tokenizer_info)


def _tokenizing(lease: Lease) -> Tokenizing:
    if not (tokenizing := lease.model.tokenizing):
        raise RequestError(f"{lease.name} does not run here, so it has no tokenizer here", "model")
    return tokenizing
