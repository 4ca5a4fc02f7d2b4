"""Stored responses. Each belongs to the key that made it, and holds its whole conversation."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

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


class History:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def expand(self, body: Json, caller: str, ticket: Ticket) -> Json:
        """The body, with the conversation of its `previous_response_id` ahead of its own input."""
        if not (previous := body.get("previous_response_id")):
            return body
        stored = await self._load(convert(previous, str, "previous_response_id"), caller, ticket)
        return body | {"input": [*stored.input, *stored.response["output"], *_items(body)]}

    def recorded(self, request: Request, stream: Stream) -> Stream:
        async def keep(result: Result) -> None:
            response = responses.CODEC.reply(request, result)
            stored = _Stored(_items(request.envelope.origin.body), response)
            await self.store.put(_key(response["id"], request.envelope.caller), encode(stored))

        return (
            stream
            if request.envelope.origin.body.get("store") is False
            else on_success(request, stream, keep)
        )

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
