"""Large replies: the memory that they hold, and sending them without stalling the event loop.

A reply can be far larger than its request, through `n`, `echo` and `logprobs`. What an echo will hold
is known beforehand, and is charged before any work. The rest is charged as it is generated, but only
where it is kept: a streamed reply that nothing stores is gone once it has been written.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing

from aiohttp import web

from lastword.backends.model import Stream
from lastword.core.estimates import CHARACTERS_PER_TOKEN
from lastword.core.events import CallArguments, Event, Json, Logprobs, Reasoning, Text, Usage
from lastword.core.request import Request
from lastword.protocols.codec import encode
from lastword.server.admission import Ticket

LARGE_BYTES = 4 << 20
"""A reply that holds more than this is built in a thread, and written in pieces."""
_TEXT_COPIES = 3
"""A reply's text is held as events, as their sum, and as JSON."""
_EVENT_BYTES = 128
_LOGPROB_BYTES = 400
"""For a token, and for each of its alternatives: the event, the reply's objects, and their JSON."""
_WRITE_BYTES = 256 << 10


def echo_bytes(request: Request) -> int:
    generation = request.generation
    if not generation.echo:
        return 0
    size = tokens = 0
    for prompt in request.input.prompts:
        if isinstance(prompt, str):
            size += len(encode(prompt))
            tokens += len(prompt) // CHARACTERS_PER_TOKEN
        else:
            size += len(prompt) * CHARACTERS_PER_TOKEN
            tokens += len(prompt)
    logprobs = 0 if generation.logprobs is None else tokens * (1 + generation.logprobs)
    return generation.n * (_TEXT_COPIES * size + _LOGPROB_BYTES * logprobs)


def _held_bytes(event: Event) -> int:
    if isinstance(event, Text | Reasoning | CallArguments):
        return _EVENT_BYTES + _TEXT_COPIES * len(event.text.encode())
    if isinstance(event, Logprobs):
        return _LOGPROB_BYTES * sum(1 + len(entry.top) for entry in event.entries)
    return 0 if isinstance(event, Usage) else _EVENT_BYTES


async def charged(stream: Stream, ticket: Ticket) -> Stream:
    """For a reply that is kept whole. If memory runs out it ends with an error, and no other does."""
    size = 0
    async with aclosing(stream):
        async for batch in stream:
            size += sum(map(_held_bytes, batch))
            ticket.hold_reply(size)
            yield batch


async def in_small_batches(stream: Stream) -> Stream:
    """One batch can hold every choice's echo. Other requests get a turn between its parts."""
    async with aclosing(stream):
        async for batch in stream:
            start = size = 0
            for index, event in enumerate(batch):
                if size > _WRITE_BYTES and isinstance(event, Text | Logprobs):
                    yield batch[start:index]
                    await asyncio.sleep(0)
                    start, size = index, 0
                size += _held_bytes(event)
            yield batch[start:]


async def send_large(
    http: web.Request, build: Callable[[], Json], headers: dict[str, str]
) -> web.StreamResponse:
    pieces = await asyncio.to_thread(lambda: list(_json_pieces(build())))
    response = web.StreamResponse(headers={"Content-Type": "application/json", **headers})
    response.content_length = sum(map(len, pieces))
    await response.prepare(http)
    for piece in pieces:
        for start in range(0, len(piece), _WRITE_BYTES):
            await response.write(piece[start : start + _WRITE_BYTES])
            await asyncio.sleep(0)
    return response


def _json_pieces(body: Json) -> Iterator[bytes]:
    """The bytes of `encode(body)`. That call holds the GIL throughout, so each choice gets its own."""
    for index, (key, value) in enumerate(body.items()):
        yield (b"," if index else b"{") + encode(key) + b":"
        if isinstance(value, list) and value:
            for place, item in enumerate(value):
                yield from (b"," if place else b"[", encode(item))
            yield b"]"
        else:
            yield encode(value)
    yield b"}"
