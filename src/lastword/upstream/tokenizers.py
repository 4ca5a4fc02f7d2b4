"""The routes by which servers tokenize."""

from typing import Protocol, TypeVar

import msgspec

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.upstream.link import Link

T = TypeVar("T")


class Tokenizer(Protocol):
    async def tokenize(self, link: Link, body: Json) -> list[int]:
        """The prompt of a Chat or Completions body."""

    async def detokenize(self, link: Link, model: str, tokens: list[int]) -> str: ...


class PromptTokenizer:
    """The routes that this server has too."""

    async def tokenize(self, link: Link, body: Json) -> list[int]:
        reply = await link.json(link.root("/tokenize"), body)
        return _field(reply, "tokens", list[int])

    async def detokenize(self, link: Link, model: str, tokens: list[int]) -> str:
        reply = await link.json(link.root("/detokenize"), {"model": model, "tokens": tokens})
        return _field(reply, "prompt", str)


class ContentTokenizer:
    """Routes that take text alone, so a conversation is rendered first."""

    async def tokenize(self, link: Link, body: Json) -> list[int]:
        text = body.get("prompt")
        if "messages" in body:
            text = _field(await link.json(link.root("/apply-template"), body), "prompt", str)
        asked = {
            "model": body.get("model"),
            "content": text,
            "add_special": body.get("add_special_tokens") is not False,
        }
        return _field(await link.json(link.root("/tokenize"), asked), "tokens", list[int])

    async def detokenize(self, link: Link, model: str, tokens: list[int]) -> str:
        reply = await link.json(link.root("/detokenize"), {"model": model, "tokens": tokens})
        return _field(reply, "content", str)


def _field(reply: Json, name: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(reply.get(name), kind)
    except msgspec.ValidationError:
        raise RequestError(f"the upstream's tokenizer gave no {name}", status=502) from None
