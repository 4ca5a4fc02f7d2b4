"""The response cache. It holds events, so a hit replays the true ending in any protocol."""

import hashlib
import re
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Struct

from lastword.backends.model import Generating, Stream
from lastword.backends.stores import Record, Store
from lastword.backends.streams import on_success
from lastword.core.errors import RequestError
from lastword.core.events import (
    Cause,
    Content,
    End,
    Ending,
    Event,
    Extra,
    ReasoningSignature,
    Usage,
)
from lastword.core.fold import Result
from lastword.core.request import Control, Request

PREFIX = "lastword:cache:4"


class _Entry(Struct):
    """Raise the version in `PREFIX` when this changes."""

    content: list[Content]
    endings: list[Ending]
    usage: Usage
    created_at: float
    only_for: str | None
    """The one protocol that it can be replayed in, if it was shaped for its first caller's."""

    def events(self) -> list[Event]:
        ends = [End(index, ending) for index, ending in enumerate(self.endings)]
        return [self.usage, *self.content, *ends, self.usage]


class _Directives(NamedTuple):
    """What a request's `Cache-Control` header asks for (RFC 9111). Other directives are ignored."""

    reads: bool
    writes: bool
    max_age: float
    only_if_cached: bool

    @classmethod
    def of(cls, header: str) -> "_Directives":
        given = dict(re.findall(r'([\w-]+)(?:="?([^",\s]*))?', header.lower()))
        max_age = float("inf")
        if "max-age" in given:  # One that cannot be read makes every entry stale.
            max_age = float(given["max-age"]) if given["max-age"].isdecimal() else 0
        writes = "no-store" not in given
        reads = writes and "no-cache" not in given and max_age > 0
        return cls(reads, writes, max_age, "only-if-cached" in given)


class Cached:
    """Implements `Generating`. A store that is down only makes every request a miss."""

    def __init__(
        self,
        store: Store,
        cache_control: str,
        reply_headers: dict[str, str],
        looked_up: Callable[[bool], None],
        source: Generating,
    ) -> None:
        """The outcome is added to `reply_headers` before the first batch."""
        self._store = store
        self._directives = _Directives.of(cache_control)
        self._reply_headers = reply_headers
        self._looked_up = looked_up
        self._source = source

    def fingerprint(self, request: Request) -> object:
        request = request.untraced()
        return request.envelope.caller, request.envelope.model, self._source.fingerprint(request)

    async def generate(self, request: Request, control: Control) -> Stream:
        caller, protocol = request.envelope.caller, request.envelope.origin.protocol
        name = hashlib.sha256(msgspec.json.encode(self.fingerprint(request))).hexdigest()
        if hit := await self._look_up(caller, name, protocol):
            yield hit.events()
            return
        if self._directives.only_if_cached:
            message = "the reply is not in the cache, and Cache-Control says only-if-cached"
            raise RequestError(message, status=504)
        stream = self._source.generate(request, control)
        if self._directives.writes:
            stream = on_success(request, stream, partial(self._keep, caller, name, protocol))
        async with aclosing(stream):
            async for batch in stream:
                yield batch

    async def _look_up(self, caller: str, name: str, protocol: str) -> _Entry | None:
        if not self._directives.reads:
            self._reply_headers["X-Cache"] = "BYPASS"
            return None
        data = None
        with suppress(RequestError):
            (data,) = await self._store.get(caller, [name])
        entry = msgspec.json.decode(data, type=_Entry) if data else None
        age = max(0.0, time.time() - entry.created_at) if entry else 0.0
        suits_protocol = entry is not None and entry.only_for in (None, protocol)
        hit = entry if suits_protocol and age <= self._directives.max_age else None
        self._looked_up(hit is not None)
        self._reply_headers |= (
            {"X-Cache": "HIT", "Age": str(int(age))} if hit else {"X-Cache": "MISS"}
        )
        return hit

    async def _keep(self, caller: str, name: str, protocol: str, result: Result) -> None:
        if any(choice.ending.unchecked for choice in result.choices):
            return
        content = [event for choice in result.choices for event in choice.events]
        endings = [choice.ending for choice in result.choices]
        is_shaped = any(map(_is_for_one_protocol, [*content, *endings]))
        entry = _Entry(content, endings, result.usage, time.time(), protocol if is_shaped else None)
        with suppress(RequestError):
            await self._store.put(caller, Record(name, msgspec.json.encode(entry)))


def _is_for_one_protocol(part: Content | Ending) -> bool:
    """An upstream's signatures and refusals take a form that depends on the caller's protocol."""
    if isinstance(part, Ending):
        return part.cause is Cause.GUARDRAIL and part.upstream_reason is not None
    is_within_message = isinstance(part, Extra) and part.place not in ("reply", "choice")
    return is_within_message or isinstance(part, ReasoningSignature)
