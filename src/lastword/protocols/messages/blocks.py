"""The content blocks of a Messages request, read as messages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from lastword.core.events import Json
from lastword.core.request import Attachment, Message, Role, ToolCall
from lastword.protocols import thinking
from lastword.protocols.codec import convert, encode
from lastword.protocols.server_tools import readable

_BILLING = "x-anthropic-billing-header:"
"""Starts a system block that changes between conversations, and would spoil any shared prefix."""
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_RESULTS_OF_BLOCKS = ("tool_result", "mcp_tool_result")


class _Block(Struct):
    type: str
    text: str | None = None
    source: Json | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    tool_name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class Group(NamedTuple):
    """The places, in a turn's content, of the blocks that are read as one message."""

    places: list[int]
    is_result: bool = False


def has_own_shape(kind: Any) -> bool:
    """Whether this is the type of a server tool's result whose content is not ordinary blocks."""
    return (
        isinstance(kind, str) and kind.endswith("_tool_result") and kind not in _RESULTS_OF_BLOCKS
    )


def groups(role: str, content: list[Json]) -> list[Group]:
    """Each tool result is a message of its own.

    In a user's turn the results go ahead of the rest, next to their calls. In the assistant's they
    are those of server tools, and divide the turn where they stand.
    """
    found: list[Group] = []
    own: list[int] = []
    for place, block in enumerate(content):
        kind = block.get("type")
        if kind not in _RESULTS_OF_BLOCKS and not has_own_shape(kind):
            own.append(place)
            continue
        if own and role == "assistant":
            found.append(Group(own))
            own = []
        found.append(Group([place], is_result=True))
    return [*found, Group(own)] if own or not found else found


def messages(role: Role, content: str | list[Json] | None) -> Iterator[Message]:
    if not isinstance(content, list):
        yield Message(role, _parts(content))
        return
    blocks = _blocks(content)
    for places, is_result in groups(role, content):
        if is_result:
            yield _result(blocks[places[0]])
            continue
        parts: list[str | Attachment] = []
        thoughts, calls = [], []
        for place in places:
            block = blocks[place]
            if block.type in _CALLS:
                arguments = encode(block.input or {}).decode()
                calls.append(ToolCall(block.id or "", block.name or "", arguments))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(thinking.read(content[place]))
            else:
                parts += _block_parts(block)
        yield Message(role, tuple(parts), tuple(thoughts), tuple(calls))


def system_parts(system: Any) -> tuple[str | Attachment, ...]:
    return tuple(p for p in _parts(system) if not (isinstance(p, str) and p.startswith(_BILLING)))


def asks_for_citations(content: Any) -> bool:
    """A document or a search result can, also from within a tool's result."""
    for block in content if isinstance(content, list) else ():
        if not isinstance(block, dict):
            continue
        citations = block.get("citations")
        if isinstance(citations, dict) and citations.get("enabled"):
            return True
        if block.get("type") == "tool_result" and asks_for_citations(block.get("content")):
            return True
    return False


def _result(block: _Block) -> Message:
    parts = (readable(block.content),) if has_own_shape(block.type) else _parts(block.content)
    marked = ("Error:", *parts) if block.is_error else parts
    return Message("tool", marked, call_id=block.tool_use_id or "")


def _blocks(content: Any) -> list[_Block]:
    if isinstance(content, str):
        return [_Block("text", content)]
    return convert(content or [], list[_Block], "messages")


def _parts(content: Any) -> tuple[str | Attachment, ...]:
    return tuple(part for block in _blocks(content) for part in _block_parts(block))


def _block_parts(block: _Block) -> tuple[str | Attachment, ...]:
    source = block.source if isinstance(block.source, dict) else {}
    match block.type, source.get("type"):
        case "text", _:
            return _texts(block.text)
        case "document", "text":
            return _texts(block.title, block.context, str(source.get("data")))
        case "document", "content":
            return *_texts(block.title, block.context), *_parts(source.get("content"))
        case "search_result", _:
            address = block.source if isinstance(block.source, str) else None
            return *_texts(block.title, address), *_parts(block.content)
        case "tool_reference", _:  # A deferred tool is offered from the start, like any other.
            return (f"The tool {block.tool_name} is available.",)
        case "compaction", _:
            return _parts(block.content)
        case "image", "base64":
            return (
                Attachment("image", f"data:{source.get('media_type')};base64,{source.get('data')}"),
            )
        case "image", "url":
            return (Attachment("image", str(source.get("url"))),)
        case _:
            return (Attachment(block.type),)


def _texts(*texts: str | None) -> tuple[str, ...]:
    return tuple(filter(None, texts))
