"""Stored responses. Each belongs to the key that made it, and costs only what it adds.

    response:ID ─┬─ the tree of its conversation ─ a record for each item, its output included
                 └─ a record for each large field that it repeats, such as `tools`

An output item is named by its id, for `item_reference`. All else is named by its content, so it is
stored once whether a client chains its turns or sends them all again. A response needs its whole
conversation and no other response, so removing an earlier one takes nothing from it.

Stored items are put into the body before it is read. The guard therefore checks them like any
other input, and what is stored is the request that it admitted, never the one that came.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lastword import logs
from lastword.backends import trees
from lastword.backends.model import Stream
from lastword.backends.stores import RECORD_BYTES, Put, Record, RedisStore, Store
from lastword.backends.streams import on_success
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.fold import Result
from lastword.core.request import Request
from lastword.protocols import responses
from lastword.protocols.codec import convert, encode
from lastword.server.admission import Ticket

PREFIX = "lastword:response:2"
"""Raise the version when the records change, and go on reading the earlier ones."""
_LARGE_FIELD_BYTES = 512
_ID = re.compile(r"[A-Za-z0-9_-]{1,200}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_\d+")
"""An output item's id holds that of its response."""


class _Entry(Struct):
    response: Json
    """With null for its output and its large fields."""
    output: list[str]
    large_fields: dict[str, str]
    conversation: trees.Tree


class _Version1(Struct):
    """A Redis string that holds a response with its whole conversation. It is only ever read."""

    input: list[Any]
    response: Json


class _Item(NamedTuple):
    body: Any
    name: str | None = None
    """That of the record which it was read from."""
    size: int = 0


@dataclass
class Conversation:
    """A request's input, with the stored items that it stands for."""

    earlier: list[_Item] = field(default_factory=list)
    """Those of `previous_response_id`."""
    own: list[_Item] = field(default_factory=list)
    stored_nodes: set[str] = field(default_factory=set)

    def written_into(self, body: Json) -> Json:
        return body | {"input": [item.body for item in (*self.earlier, *self.own)]}


class History:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def conversation(self, body: Json, caller: str, ticket: Ticket) -> Conversation:
        reader, conversation = _Reader(self.store, caller, ticket), Conversation()
        if previous := body.get("previous_response_id"):
            conversation = await reader.conversation(convert(previous, str, "previous_response_id"))
        if body.get("input") or not previous:
            conversation.own = await reader.resolved(_input_items(body))
        return conversation

    def recorded(
        self,
        request: Request,
        conversation: Conversation,
        stream: Stream,
        admitted: Callable[[], Request | None],
    ) -> Stream:
        async def keep(result: Result) -> None:
            await self.keep(request, conversation, admitted(), result)

        is_stored = request.envelope.origin.body.get("store") is not False
        return on_success(request, stream, keep) if is_stored else stream

    async def keep(
        self, request: Request, conversation: Conversation, admitted: Request | None, result: Result
    ) -> None:
        items = conversation.earlier  # A blocked turn adds nothing, and can still be continued.
        if admitted:
            items = _as_admitted([*items, *conversation.own], admitted)
        response = responses.CODEC.reply(storable(request, admitted), result)
        outcome = await self._put(request.envelope.caller, response, items, conversation)
        if outcome is not Put.STORED:
            logs.warning("a response is too large to store", id=request.envelope.id)

    async def get(self, response_id: str, caller: str, ticket: Ticket) -> Json:
        return await _Reader(self.store, caller, ticket).response(response_id)

    async def delete(self, response_id: str, caller: str) -> bool:
        if not is_id(response_id):
            return False
        if await self.store.delete(caller, _entry_name(response_id)):
            return True
        key = _version_1_key(response_id, caller)
        return isinstance(self.store, RedisStore) and await self.store.delete_key(key)

    async def _put(
        self, caller: str, response: Json, items: list[_Item], conversation: Conversation
    ) -> Put:
        names, added = [], []
        for body, name, _ in items:
            if name is None:
                added.append(trees.named_by_content(encode(body)))
            names.append(name or added[-1].name)
        output = [Record(_item_name(item["id"]), encode(item)) for item in response["output"]]
        output_names = [record.name for record in output]
        tree, nodes = trees.build(names + output_names)
        large = _large_fields(response)
        large_names = {key: record.name for key, record in large.items()}
        rest = response | dict.fromkeys(("output", *large))
        value = encode(_Entry(rest, output_names, large_names, tree))
        entry = Record(_entry_name(response["id"]), value, [tree.top, *large_names.values()])
        added += [*output, *large.values()]
        # The store would find this out only by evicting all else of the caller's.
        size = sum(item.size for item in items) + sum(each.size for each in (*added, *nodes, entry))
        if size > self.store.room.capacity:
            return Put.TOO_LARGE

        new_nodes = [node for node in nodes if node.name not in conversation.stored_nodes]
        outcome = await self.store.put(caller, entry, added + new_nodes)
        if outcome is Put.INCOMPLETE:  # What this turn read was removed while the model replied.
            again = [Record(name, encode(body)) for body, name, _ in items if name]
            outcome = await self.store.put(caller, entry, again + added + nodes)
        return outcome


class _Reader:
    """Reads one caller's records, and charges them to the memory of the request."""

    def __init__(self, store: Store, caller: str, ticket: Ticket) -> None:
        self._store = store
        self._caller = caller
        self._ticket = ticket

    async def response(self, response_id: str) -> Json:
        entry = await self._entry(response_id)
        if isinstance(entry, _Version1):
            return entry.response
        large = await self._all(list(entry.large_fields.values()), response_id)
        output = await self._all(entry.output, response_id)
        fields = {key: item.body for key, item in zip(entry.large_fields, large, strict=True)}
        return entry.response | fields | {"output": [item.body for item in output]}

    async def conversation(self, response_id: str) -> Conversation:
        entry = await self._entry(response_id)
        if isinstance(entry, _Version1):
            return Conversation(list(map(_Item, (*entry.input, *entry.response["output"]))))
        if not (listed := await trees.read(self._store, self._caller, entry.conversation)):
            raise not_found(response_id)
        names, nodes = listed
        return Conversation(await self._all(names, response_id), stored_nodes=nodes)

    async def resolved(self, given: list[Any]) -> list[_Item]:
        """The items, with the stored one in place of each `item_reference`."""
        items = list(map(_Item, given))
        ids = {at: _reference_id(item, at) for at, item in enumerate(given) if _is_reference(item)}
        found = await self._items([_item_name(item_id) for item_id in ids.values()])
        for (at, item_id), item in zip(ids.items(), found, strict=True):
            items[at] = item or await self._version_1_item(item_id)
        return items

    async def _entry(self, response_id: str) -> _Entry | _Version1:
        if not is_id(response_id):
            raise not_found(response_id)
        (data,) = await self._store.get(self._caller, [_entry_name(response_id)])
        if data:
            self._ticket.hold_stored(data)
            return msgspec.json.decode(data, type=_Entry)
        if entry := await self._version_1(response_id):
            return entry
        raise not_found(response_id)

    async def _all(self, names: Sequence[str], response_id: str) -> list[_Item]:
        items = list(filter(None, await self._items(names)))
        if len(items) < len(names):  # The response was removed after its entry was read.
            raise not_found(response_id)
        return items

    async def _items(self, names: Sequence[str]) -> list[_Item | None]:
        """A name that is repeated is fetched once, and charged each time."""
        if not (distinct := list(dict.fromkeys(names))):
            return []
        values = dict(zip(distinct, await self._store.get(self._caller, distinct), strict=True))
        items: list[_Item | None] = []
        for name in names:
            if data := values[name]:
                self._ticket.hold_stored(data)
                items.append(_Item(msgspec.json.decode(data), name, len(data) + RECORD_BYTES))
            else:
                items.append(None)
        return items

    async def _version_1(self, response_id: str) -> _Version1 | None:
        if not isinstance(self._store, RedisStore):
            return None
        if not (data := await self._store.get_key(_version_1_key(response_id, self._caller))):
            return None
        self._ticket.hold_stored(data)
        return msgspec.json.decode(data, type=_Version1)

    async def _version_1_item(self, item_id: str) -> _Item:
        parts = _ITEM_ID.fullmatch(item_id)
        if parts and (entry := await self._version_1(f"resp_{parts[1]}")):
            for item in entry.response["output"]:
                if item["id"] == item_id:
                    return _Item(item)
        raise _missing_item(item_id)


def _input_items(body: Mapping[str, Any]) -> list[Any]:
    given = body.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return [] if given is None else convert(given, list[Any], "input")


def _is_reference(item: Any) -> bool:
    """The protocol lets a reference leave out its type."""
    if not isinstance(item, dict):
        return False
    is_bare_id = not item.get("type") and not item.get("role") and "id" in item
    return is_bare_id or item.get("type") == "item_reference"


def _reference_id(reference: Json, index: int) -> str:
    item_id = convert(reference.get("id"), str, f"input[{index}].id")
    if not is_id(item_id):
        raise _missing_item(item_id)
    return item_id


def _as_admitted(items: list[_Item], admitted: Request) -> list[_Item]:
    """An item that the guard rewrote is no longer the record that it was read from."""
    bodies = admitted.envelope.origin.body["input"]
    return [
        item if body is item.body or body == item.body else _Item(body)
        for item, body in zip(items, bodies, strict=True)
    ]


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def storable(request: Request, admitted: Request | None) -> Request:
    """What the guard admitted; and until it has, or if it never does, none of the request's text."""
    if admitted:
        return admitted
    origin = request.envelope.origin
    body = {"previous_response_id": origin.body.get("previous_response_id")}
    return request.with_envelope(origin=replace(origin, body=body))


def _large_fields(response: Json) -> dict[str, Record]:
    values = {key: encode(value) for key, value in response.items() if value and key != "output"}
    return {
        key: trees.named_by_content(value)
        for key, value in values.items()
        if len(value) > _LARGE_FIELD_BYTES
    }


def _entry_name(response_id: str) -> str:
    return f"response:{response_id}"


def _item_name(item_id: str) -> str:
    return f"item:{item_id}"


def _version_1_key(response_id: str, caller: str) -> str:
    return f"lastword:response:1:{caller}:{response_id}"


_GONE = "was not stored for this key, or has expired, been evicted or been deleted"


def not_found(response_id: str) -> RequestError:
    message = f"response {response_id[:80]!r} {_GONE}"
    return RequestError(
        message, "previous_response_id", status=404, code="previous_response_not_found"
    )


def _missing_item(item_id: str) -> RequestError:
    return RequestError(
        f"item {item_id[:80]!r} {_GONE}", "input", status=404, code="item_not_found"
    )
