"""Ollama's own API, for what its OpenAI-compatible one cannot do.

That one drops old messages, and then tokens, until a prompt fits, and nothing in the reply shows
it. Its own API can be told to refuse instead. So a prompt that might not fit goes there first, for
one token. The real request then finds the prompt in Ollama's cache.
"""

from contextlib import suppress
from typing import Any

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import whole_object
from lastword.upstream.errors import Interrupted
from lastword.upstream.fields import count_of, present
from lastword.upstream.link import Link
from lastword.upstream.overseer import Room


class Overseer:
    async def recognises(self, link: Link) -> bool:
        return await _loaded(link) is not None

    async def context(self, link: Link, model: str) -> int | None:
        return _context(await _loaded(link) or [], model)

    async def admit(self, link: Link, body: Json, size: int) -> Room:
        model = body.get("model", "")
        if (loaded := await _loaded(link)) is None:  # A proxy lets only `/v1` through.
            return Room()
        context = _context(loaded, model)
        # A token has at least one byte, and half of the context is left for the template.
        if context and size <= context // 2:
            return Room(context)
        path = "/api/chat" if "messages" in body else "/api/generate"
        try:
            prompt = count_of(await link.json(link.root(path), _trial(body)), "prompt_eval_count")
        except RequestError as error:
            if error.code == "context_length_exceeded" or isinstance(error, Interrupted):
                raise
            return Room(context)  # The real request will be refused in its own words, if at all.
        return Room(context or await self.context(link, model), prompt or None)

    async def embed_whole(self, link: Link, body: Json) -> Json | None:
        if await _loaded(link) is None:
            return None
        asked = {name: body.get(name) for name in ("model", "input", "dimensions", "keep_alive")}
        reply = await link.json(link.root("/api/embed"), present(**asked, truncate=False))
        vectors = reply.get("embeddings")
        return {
            "data": [{"embedding": each} for each in vectors]
            if isinstance(vectors, list)
            else None,
            "usage": {"prompt_tokens": count_of(reply, "prompt_eval_count")},
        }

    async def recover(self, link: Link, model: str) -> None:
        """A stream that its client closes can keep its slot for good. Unloading frees it."""
        with suppress(RequestError):
            await link.ask(link.root("/api/generate"), {"model": model, "keep_alive": 0})


async def _loaded(link: Link) -> list[Any] | None:
    with suppress(RequestError):
        if isinstance(models := (await link.ask(link.root("/api/ps"))).get("models"), list):
            return models
    return None


def _context(loaded: list[Any], model: str) -> int | None:
    """The one in force, which Ollama decides when it loads the model."""
    names = (model.lower(), f"{model}:latest".lower())
    for entry in loaded:
        if isinstance(entry, dict) and str(entry.get("name")).lower() in names:
            return count_of(entry, "context_length") or None
    return None


def _trial(body: Json) -> Json:
    messages = [each for message in body.get("messages", ()) for each in _messages(message)]
    return present(
        model=body.get("model"),
        messages=messages or None,
        prompt=body.get("prompt"),
        suffix=body.get("suffix"),
        tools=body.get("tools"),
        think=False if body.get("reasoning_effort") == "none" else None,
        stream=False,
        truncate=False,
        options={"num_predict": 1},
    )


def _messages(message: Json) -> list[Json]:
    """As Ollama converts them itself: each part of a message becomes a message."""
    role, content = message["role"], message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    converted = [{"role": role, **_part(part)} for part in parts]
    calls = [{"function": _function(call["function"])} for call in message.get("tool_calls") or ()]
    converted[-1] |= present(tool_calls=calls or None, thinking=message.get("reasoning"))
    return converted


def _part(part: str | Json) -> Json:
    if isinstance(part, str):
        return {"content": part}
    if image := part.get("image_url"):
        url = image.get("url") if isinstance(image, dict) else image
        return {"images": [str(url).partition(";base64,")[2]]}
    return {"content": part.get("text") or ""}


def _function(function: Json) -> Json:
    arguments = function.get("arguments")
    parsed = whole_object(arguments) if isinstance(arguments, str) else arguments
    return {"name": function["name"], "arguments": parsed or {}}
