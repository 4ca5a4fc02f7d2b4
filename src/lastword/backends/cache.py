"""The response cache. It holds events, so a hit replays the true ending in any protocol."""

import hashlib
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial

import msgspec
from msgspec import Struct

from lastword.backends.model import Generating, Stream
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


class Cached:
    """Implements `Generating`. A store that is down only makes every request a miss."""

    def __init__(self, store: Store, looked_up: Callable[[bool], None], source: Generating) -> None:
        self._store = store
        self._looked_up = looked_up
        self._source = source

    def fingerprint(self, request: Request) -> object:
        request = request.untraced()
        return request.envelope.caller, request.envelope.model, self._source.fingerprint(request)

    async def generate(self, request: Request, control: Control) -> Stream:
        digest = hashlib.sha256(msgspec.json.encode(self.fingerprint(request))).hexdigest()
        key, hit = f"lastword:cache:2:{digest}", None
        with suppress(RequestError):
            hit = await self._store.get(key)
        self._looked_up(bool(hit))
        if hit:
            yield msgspec.json.decode(hit, type=_Entry).events()
            return
        stream = on_success(
            request, self._source.generate(request, control), partial(self._keep, key)
        )
        async with aclosing(stream):
            async for batch in stream:
                yield batch

    async def _keep(self, key: str, result: Result) -> None:
        if any(choice.ending.unchecked for choice in result.choices):
            return
        content = [event for choice in result.choices for event in choice.events]
        entry = _Entry(content, [choice.ending for choice in result.choices], result.usage)
        with suppress(RequestError):
            await self._store.put(key, msgspec.json.encode(entry))
