"""Where a Messages body holds text."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from lastword.protocols import thinking
from lastword.protocols.messages.request import has_own_content, system_parts
from lastword.protocols.passages import (
    BodyLayout,
    Data,
    Detokenize,
    Fields,
    Passage,
    Path,
    Prose,
    Skip,
    passages_of,
    skipped,
)

_CACHE_CONTROL = Fields({"type": Skip.KEYWORD})


def _block(block: Any) -> BodyLayout:
    is_thinking = isinstance(block, dict) and block.get("type") in ("thinking", "redacted_thinking")
    return thinking.BLOCK if is_thinking else _BLOCK


def _source(source: Any) -> BodyLayout:
    is_binary = isinstance(source, dict) and source.get("type") == "base64"
    data = Skip.ALWAYS if is_binary else Prose()
    return Fields({"type": Skip.KEYWORD, "data": data, "url": Skip.DATA_URL, "content": _block})


_BLOCK = Fields(
    {
        "type": Skip.KEYWORD,
        "text": Prose(),
        "content": _block,
        "source": _source,
        "input": Data("arguments"),
        **dict.fromkeys(("id", "name", "tool_use_id"), Prose("name")),
        "is_error": Skip.ALWAYS,
        "cache_control": _CACHE_CONTROL,
    },
    string=Prose(),
)
_ROLE_ONLY = Fields(skipped("role", "content"))
_FORMAT = Fields({"type": Skip.KEYWORD, "schema": Data("schema")})
_TOOL = Fields(
    {
        "type": Skip.KEYWORD,
        **dict.fromkeys(("name", "description"), Prose("tools")),
        "input_schema": Data("tools"),
        **skipped("strict", "disable_parallel_tool_use"),
        "cache_control": _CACHE_CONTROL,
    }
)
_REST = Fields(
    {
        **skipped("model", "system", "messages", "detectors"),
        **skipped("max_tokens", "stream", "temperature", "top_p", "top_k"),
        "stop_sequences": Prose("other"),
        "tools": _TOOL,
        "tool_choice": _TOOL,
        "thinking": Fields({**skipped("type", "budget_tokens"), "display": Skip.KEYWORD}),
        "output_config": Fields({"format": _FORMAT, "effort": Skip.ALWAYS}),
        "output_format": _FORMAT,
        "chat_template_kwargs": Data("chat_template_kwargs"),
    }
)


def passages(body: Mapping[str, Any], _: Detokenize) -> Iterator[Passage]:
    """Messages are numbered as they are read: the system text and each tool result count as one."""
    numbers = count(1 if system_parts(body.get("system")) else 0)
    yield from passages_of(0, (("system",), body.get("system"), _block))
    number = 0
    for index, message in enumerate(body["messages"]):
        path: Path = ("messages", index)
        content = message.get("content")
        own: list[tuple[Path, Any, BodyLayout]] = [(path, message, _ROLE_ONLY)]
        if not isinstance(content, list):
            own.append(((*path, "content"), content, _block))
            content = []
        for place, block in enumerate(content):
            entry = (*path, "content", place), block, _block
            if block.get("type") == "tool_result":
                number = next(numbers)
                yield from passages_of(number, entry)
            else:
                own.append(entry)
        if has_own_content(content):
            number = next(numbers)
        yield from passages_of(number, *own)
    yield from passages_of(0, ((), body, _REST))
