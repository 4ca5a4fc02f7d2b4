"""The response cache. It holds events, so a hit replays the true ending in any protocol."""

import hashlib
from collections.abc import Callable
from contextlib import aclosing, suppress

import msgspec
from msgspec import Struct

from lastword.backends.model import Model, Stream
from lastword.backends.stores import Store
from lastword.backends.streams import on_success
from lastword.core.errors import RequestError
from lastword.core.events import Content, End, Ending, Event, Usage
from lastword.core.fold import Result
from lastword.core.request import Control, Request


class _Entry(Struct):
    """Raise the version in the key when this changes."""

    content: list[Content]
    endings: list[Ending]
    usage: Usage

    def events(self) -> list[Event]:
        ends = [End(index, ending) for index, ending in enumerate(self.endings)]
        return [self.usage, *self.content, *ends, self.usage]


async def cached(
    store: Store,
    model: Model,
    request: Request,
    control: Control,
    looked_up: Callable[[bool], None],
) -> Stream:
    """A store that is down only makes it a miss."""
    identity = msgspec.json.encode(
        (request.envelope.caller, request.envelope.model, model.fingerprint(request))
    )
    key = f"lastword:cache:2:{hashlib.sha256(identity).hexdigest()}"

    async def keep(result: Result) -> None:
        if any(choice.ending.unchecked for choice in result.choices):
            return
        content = [event for choice in result.choices for event in choice.events]
        entry = _Entry(content, [choice.ending for choice in result.choices], result.usage)
        with suppress(RequestError):
            await store.put(key, msgspec.json.encode(entry))

    try:
        hit = await store.get(key)
    except RequestError:
        hit = None
    looked_up(bool(hit))
    if hit:
        yield msgspec.json.decode(hit, type=_Entry).events()
        return
    async with aclosing(on_success(request, model.generate(request, control), keep)) as stream:
        async for batch in stream:
            yield batch
