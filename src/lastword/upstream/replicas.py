"""The replicas of an upstream: what is known about each, and which gets a request."""

import asyncio
import math
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Request
from lastword.upstream import errors, servers
from lastword.upstream.fields import count_of
from lastword.upstream.link import Link, briefly
from lastword.upstream.servers import Server

_PREFIX = 1024
"""Characters at the start of a conversation that decide where it lives."""
_ASK_AGAIN_SECONDS = 10.0
_REMEMBERED_MODELS = 256


class Replica:
    def __init__(self, link: Link, stated: Server | None) -> None:
        self.link = link
        self.load = 0
        self.resting_until = 0.0
        self._stated = stated or servers.by_host(link.base.host or "")
        self._found = servers.OTHER
        self._found_until = 0.0
        self._finding = asyncio.Lock()
        self._refused: dict[str, frozenset[str]] = {}

    @property
    def server(self) -> Server:
        """As far as it is known yet."""
        return self._stated or self._found

    async def identify(self, link: Link) -> Server:
        """`link` is the replica's own, with the headers of the request at hand."""
        if not self._stated and self._found_until <= time.monotonic():
            async with self._finding:
                if self._found_until <= time.monotonic():
                    await self._find_out(link)
        return self.server

    def forget(self) -> None:
        """It is down, and what comes up at its address may be another server."""
        self._found_until = 0.0
        self._refused.clear()

    def refused(self, model: str) -> frozenset[str]:
        return self._refused.get(model, frozenset())

    def remember(self, model: str, refused: frozenset[str]) -> None:
        self._refused[model] = refused
        if len(self._refused) > _REMEMBERED_MODELS:
            del self._refused[next(iter(self._refused))]

    async def _find_out(self, link: Link) -> None:
        # A POST that fails on a connection which was used before is taken to be unread. Nothing
        # should be read into a failure of the first one, so this connection is not kept.
        link = link.with_headers(under={}, over={"connection": "close"})
        try:
            async with briefly(), link.open(link.api("/models"), None) as response:
                cards = _cards(await link.read_json(response))
        except errors.Unreachable:
            raise
        except RequestError:  # It has no list, or is still loading, or is too busy to answer.
            self._found_until = time.monotonic() + _ASK_AGAIN_SECONDS
            return
        owners = {str(card.get("owned_by")) for card in cards}
        found = servers.by_model_list(owners, response.headers)
        for server in servers.SERVERS.values():
            if not found and server.overseer and await server.overseer.recognises(link):
                found = server
        self._found = found or servers.OTHER
        self._found_until = math.inf if found or cards else time.monotonic() + _ASK_AGAIN_SECONDS


class Replicas:
    def __init__(self, replicas: Sequence[Replica], rest_seconds: float) -> None:
        self.all = list(replicas)
        self._rest_seconds = rest_seconds

    def failed(self, replica: Replica) -> None:
        replica.resting_until = time.monotonic() + self._rest_seconds

    def order(self, request: Request | None) -> list[Replica]:
        """All of them, best first. One that failed lately comes last, but is never left out.

        Requests that start alike prefer the same replica, in every gateway process, unless it is
        clearly busier than the rest.
        """
        if len(self.all) == 1:
            return self.all
        now, prefix = time.monotonic(), _prefix(request).to_bytes(4)
        up = [replica for replica in self.all if replica.resting_until <= now] or self.all
        busy = 1.25 * min(replica.load for replica in up) + 2

        def rank(replica: Replica) -> tuple[bool, int, bytes]:
            affinity = blake2b(prefix + bytes(replica.link.base), digest_size=8).digest()
            excess_load = replica.load if replica.load >= busy else 0
            return replica not in up, excess_load, affinity

        return sorted(self.all, key=rank)


async def listed_models(link: Link) -> dict[str, int | None]:
    """Each with its context length, where the list gives one."""
    cards = _cards(await link.json(link.api("/models")))
    return {str(card.get("id")): _context(card) for card in cards}


async def context_of(replica: Replica, link: Link, model: str) -> int | None:
    with suppress(RequestError):
        async with briefly():
            if overseer := (await replica.identify(link)).overseer:
                return await overseer.context(link, model)
            contexts = await listed_models(link)
            # A server of one model answers to any name.
            return next(iter(contexts.values())) if len(contexts) == 1 else contexts.get(model)
    return None


def _cards(listing: Json) -> list[Json]:
    data: Any = listing.get("data")
    return [card for card in data if isinstance(card, dict)] if isinstance(data, list) else []


def _context(card: Json) -> int | None:
    names = ("max_model_len", "context_length", "context_window", "max_input_tokens")
    counts = [*(count_of(card, name) for name in names), count_of(card.get("meta"), "n_ctx")]
    return next(filter(None, counts), None)


def _prefix(request: Request | None) -> int:
    """Of the system text, if that is long enough to be worth sharing, and else of the first turn too."""
    if not request:
        return 0
    text = str(request.input.prompts[0][:_PREFIX]) if request.input.prompts else ""
    for message in request.input.messages:
        text += message.text[:_PREFIX]
        if message.role != "system" or len(text) >= _PREFIX:
            break
    return zlib.crc32(text[:_PREFIX].encode())
