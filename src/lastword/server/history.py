"""Stored responses. Each belongs to the key that made it, and holds its whole conversation."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lastword.backends.model import Stream
from lastword.backends.stores import Store
from lastword.backends.streams import on_success
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.fold import Result
from lastword.core.request import Request
from lastword.protocols import responses
from lastword.protocols.codec import convert, encode
from lastword.server.admission import Ticket


class _Stored(Struct):
    """Both fields are the protocol's own JSON."""

    input: list[Any]
    response: Json


def _items(body: Mapping[str, Any]) -> list[Any]:
    given = body.get("input") or []
    return (
        [{"role": "user", "content": given}]
        if isinstance(given, str)
        else convert(given, list[Any], "input")
    )


def with_earlier_items(body: Json, earlier: list[Any]) -> Json:
    return body | {"input": [*earlier, *_items(body)]} if earlier else body


def _without_own_text(request: Request, earlier: list[Any]) -> Request:
    """A blocked turn adds nothing to its conversation, which can go on from it."""
    origin = request.envelope.origin
    body = {"input": earlier, "previous_response_id": origin.body.get("previous_response_id")}
    return request.with_envelope(origin=replace(origin, body=body))


class History:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def earlier_items(self, body: Json, caller: str, ticket: Ticket) -> list[Any]:
        """The conversation that the body's `previous_response_id` stands for."""
        if not (previous := body.get("previous_response_id")):
            return []
        stored = await self._load(convert(previous, str, "previous_response_id"), caller, ticket)
        return [*stored.input, *stored.response["output"]]

    def recorded(
        self,
        request: Request,
        earlier: list[Any],
        stream: Stream,
        admitted: Callable[[], Request | None],
    ) -> Stream:
        """What is stored is the request that the guard `admitted`, never the one that came."""

        async def keep(result: Result) -> None:
            safe = admitted() or _without_own_text(request, earlier)
            response = responses.CODEC.reply(safe, result)
            stored = _Stored(_items(safe.envelope.origin.body), response)
            await self.store.put(_key(response["id"], request.envelope.caller), encode(stored))

        is_stored = request.envelope.origin.body.get("store") is not False
        return on_success(request, stream, keep) if is_stored else stream

    async def get(self, response_id: str, caller: str, ticket: Ticket) -> Json:
        return (await self._load(response_id, caller, ticket)).response

    async def delete(self, response_id: str, caller: str) -> Json:
        if not await self.store.delete(_key(response_id, caller)):
            raise _missing(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    async def _load(self, response_id: str, caller: str, ticket: Ticket) -> _Stored:
        if not (data := await self.store.get(_key(response_id, caller))):
            raise _missing(response_id)
        ticket.hold_stored(data)
        return msgspec.json.decode(data, type=_Stored)


def _key(response_id: str, caller: str) -> str:
    return f"lastword:response:1:{caller}:{response_id}"


def _missing(response_id: str) -> RequestError:
    message = (
        f"response {response_id[:80]!r} was not stored for this key, or has expired or been deleted"
    )
    return RequestError(
        message, "previous_response_id", status=404, code="previous_response_not_found"
    )
