"""A conversation, as a Chat upstream is to get it."""

from itertools import pairwise

from lastword.core.events import Json
from lastword.core.request import Attachment, Message
from lastword.protocols.chat.reply import call_body
from lastword.protocols.chat.request import message_body
from lastword.protocols.codec import encode
from lastword.upstream import signatures
from lastword.upstream.body import Body
from lastword.upstream.fields import image_url, without
from lastword.upstream.servers import Server

_REASONING_KEYS = ("reasoning_content", "reasoning")


def as_given(entries: list[Json], messages: tuple[Message, ...]) -> list[Json]:
    """A Chat client's own entries."""
    return list(map(_with_whole_calls, entries, messages))


def translated(messages: tuple[Message, ...]) -> list[Json]:
    """Many templates refuse or drop a system turn that comes late, so it becomes the user's."""
    entries = [_with_whole_calls(_entry(message), message) for message in messages]
    for before, entry in pairwise(entries):
        if entry["role"] == "system" and before["role"] != "system":
            entry["role"] = "user"
    return _images_after_results(entries)


def respell_reasoning(body: Body, server: Server) -> None:
    """Our replies have it under two keys, and clients send back either or both."""
    read = server.thinking.history

    def respelled(entry: Json) -> Json:
        text = entry.get("reasoning_content") or entry.get("reasoning")
        given = dict.fromkeys(_REASONING_KEYS, text)
        given["reasoning_details"] = entry.get("reasoning_details")
        kept = {key: given[key] for key in read if given[key] and body.may_add(key, f"past {key}")}
        return without(entry, *given) | kept

    body.fields["messages"] = [
        respelled(entry) if entry["role"] == "assistant" else entry
        for entry in body.fields["messages"]
    ]


def _with_whole_calls(entry: Json, message: Message) -> Json:
    if not entry.get("tool_calls") or all(call.parsed() is not None for call in message.calls):
        return entry
    calls = [
        given | call_body(call.id, call.name, encode(call.as_object()).decode())
        for given, call in zip(entry["tool_calls"], message.calls, strict=False)
    ]
    return entry | {"tool_calls": calls}


def _entry(message: Message) -> Json:
    entry = message_body(message)
    images = [_part(item) for item in message.parts if isinstance(item, Attachment)]
    if message.role == "tool":
        return entry | {"images": images}
    if images:
        entry["content"] = list(map(_part, message.parts))
    if details := signatures.reasoning_details(message):
        entry["reasoning_details"] = details
    signed = signatures.fields_by_call(message)
    for call in entry.get("tool_calls", ()):
        call |= signed.get(call["id"], {})
    return entry


def _part(item: str | Attachment) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {"type": "image_url", "image_url": {"url": image_url(item, "Chat")}}


def _images_after_results(entries: list[Json]) -> list[Json]:
    """A tool message cannot hold an image, so a user message brings them after the last result."""
    placed, waiting = [], []
    for entry, following in zip(entries, [*entries[1:], {}], strict=True):
        waiting += entry.pop("images", ())
        placed.append(entry)
        if waiting and following.get("role") != "tool":
            placed.append({"role": "user", "content": waiting})
            waiting = []
    return placed
