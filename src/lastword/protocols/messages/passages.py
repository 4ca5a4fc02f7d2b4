"""Where a Messages body holds text."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from lastword.protocols import thinking
from lastword.protocols.messages.blocks import groups, has_own_shape, system_parts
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
from lastword.protocols.sampling import SAMPLING_FIELDS

_CACHE_CONTROL = Fields({"type": Skip.KEYWORD})


def _block(block: Any) -> BodyLayout:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind in ("thinking", "redacted_thinking"):
        return thinking.BLOCK
    return _SERVER_RESULT if has_own_shape(kind) else _BLOCK


def _source(source: Any) -> BodyLayout:
    is_binary = isinstance(source, dict) and source.get("type") == "base64"
    data = Skip.ALWAYS if is_binary else Prose()
    return Fields({"type": Skip.KEYWORD, "data": data, "url": Skip.DATA_URL, "content": _block})


_BLOCK = Fields(
    {
        "type": Skip.KEYWORD,
        **dict.fromkeys(("text", "title", "context"), Prose()),
        "content": _block,
        "source": _source,
        "input": Data("arguments"),
        **dict.fromkeys(("id", "name", "tool_name", "tool_use_id"), Prose("name")),
        "is_error": Skip.ALWAYS,
        "cache_control": _CACHE_CONTROL,
    },
    string=Prose(),
)
_SERVER_RESULT = Fields({**_BLOCK.known, "content": Data("other")})
_ROLE_ONLY = Fields(skipped("role", "content"))
_FORMAT = Fields({"type": Skip.KEYWORD, "schema": Data("schema")})
_TOOL = Fields(
    {
        "type": Skip.KEYWORD,
        **dict.fromkeys(("name", "description"), Prose("tools")),
        **dict.fromkeys(("input_schema", "input_examples"), Data("tools")),
        **skipped("strict", "disable_parallel_tool_use"),
        "cache_control": _CACHE_CONTROL,
    }
)
_REST = Fields(
    {
        **skipped("model", "system", "messages", "detectors"),
        **skipped("max_tokens", "stream", *SAMPLING_FIELDS),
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
    for index, turn in enumerate(body["messages"]):
        path: Path = ("messages", index)
        content = turn.get("content")
        messages: list[list[tuple[Path, Any, BodyLayout]]] = [
            [((*path, "content"), content, _block)]
        ]
        if isinstance(content, list):
            messages = [
                [((*path, "content", place), content[place], _block) for place in group.places]
                for group in groups(turn["role"], content)
            ]
        messages[-1].insert(0, (path, turn, _ROLE_ONLY))
        for values in messages:
            yield from passages_of(next(numbers), *values)
    yield from passages_of(0, ((), body, _REST))
