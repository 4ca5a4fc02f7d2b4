"""A Chat upstream's signatures, on their way through a client that speaks another protocol.

Such a client sends back one opaque string for each block of reasoning. A signature that belongs to
a call, or that comes with an id and a format, is packed into that string. Guards do not read
signatures, so what is unpacked is held to these few fields, none of which a model reads as text.
"""

import base64
from typing import Any

import msgspec
from msgspec import Struct

from lastword.core.events import Json
from lastword.core.request import Message, Thought
from lastword.protocols.messages.reply import UNSIGNED
from lastword.upstream.fields import present

_MARK = "lastword:1:"


class _OfCall(Struct, tag="call"):
    call_id: str
    signature: str


class _Encrypted(Struct, tag="reasoning.encrypted", omit_defaults=True):
    data: str
    id: str | None = None
    format: str | None = None


def call_signature(call_fields: Json) -> str | None:
    found: Any = call_fields
    for key in ("extra_content", "google", "thought_signature"):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, str) else None


def call_fields(signature: str) -> Json:
    return {"extra_content": {"google": {"thought_signature": signature}}}


def pack_call(call_id: str, signature: str) -> str:
    return _packed(_OfCall(call_id, signature))


def pack_encrypted(detail: Json) -> str:
    return _packed(msgspec.convert(detail, _Encrypted))


def fields_by_call(message: Message) -> dict[str, Json]:
    unpacked = map(_unpacked, message.thoughts)
    return {u.call_id: call_fields(u.signature) for u in unpacked if isinstance(u, _OfCall)}


def reasoning_details(message: Message) -> list[Json]:
    details = []
    for thought in message.thoughts:
        if isinstance(unpacked := _unpacked(thought), _Encrypted):
            details.append(msgspec.to_builtins(unpacked))
        elif thought.signature not in ("", UNSIGNED) and not thought.redacted:
            details.append(
                present(type="reasoning.text", text=thought.text, signature=thought.signature)
            )
    return details


def is_packed(thought: Thought) -> bool:
    return thought.signature.startswith(_MARK)


def _packed(value: _OfCall | _Encrypted) -> str:
    return _MARK + base64.b64encode(msgspec.json.encode(value)).decode()


def _unpacked(thought: Thought) -> _OfCall | _Encrypted | None:
    if not is_packed(thought):
        return None
    try:
        data = base64.b64decode(thought.signature.removeprefix(_MARK))
        unpacked: _OfCall | _Encrypted = msgspec.json.decode(data, type=_OfCall | _Encrypted)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return unpacked
