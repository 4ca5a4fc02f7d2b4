"""Where a Responses body holds text."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from lastword.protocols.openai.passages import FUNCTION, NAMED_SCHEMA
from lastword.protocols.passages import (
    BodyLayout,
    Data,
    Detokenize,
    Encoded,
    Fields,
    Passage,
    Path,
    Prose,
    Skip,
    passages_of,
    skipped,
)
from lastword.protocols.responses.request import (
    decrypted,
    encrypted_content,
    is_shown_as_json,
    message_numbers,
)
from lastword.protocols.sampling import SAMPLING_FIELDS


def _thought(content: str) -> tuple[str, Callable[[str], str]] | None:
    """Our own `encrypted_content` is only encoded, and its text reaches the model."""
    if not (thought := decrypted(content)):
        return None
    return thought.text, lambda text: encrypted_content(replace(thought, text=text))


def _parts(field: str | None) -> Fields:
    known: dict[str, BodyLayout] = {
        **dict.fromkeys(("type", "detail"), Skip.KEYWORD),
        **dict.fromkeys(("text", "refusal"), Prose(field)),
        **dict.fromkeys(("image_url", "file_data"), Skip.DATA_URL),
    }
    return Fields(known, string=Prose(field))


_ANY_ITEM: dict[str, BodyLayout] = {
    **skipped("role"),
    **dict.fromkeys(("type", "status"), Skip.KEYWORD),
    **dict.fromkeys(("id", "call_id", "name", "namespace"), Prose("name")),
}
_ITEM = Fields(
    {
        **_ANY_ITEM,
        **dict.fromkeys(("content", "output"), _parts(None)),
        "arguments": Data("arguments", may_be_text=True),
        "input": Prose("arguments"),
    },
    string=Prose(),
)
_REASONING = Fields(
    {
        **_ANY_ITEM,
        **dict.fromkeys(("content", "summary"), _parts("reasoning")),
        "encrypted_content": Encoded("reasoning", _thought),
    }
)
_BUILTIN = Fields({**_ANY_ITEM, "arguments": Data("arguments", may_be_text=True)})
_TOOL: Fields = Fields({**FUNCTION, "mode": Skip.ALWAYS, "tools": lambda _: _TOOL})
_REST = Fields(
    {
        **skipped("model", "input", "instructions", "previous_response_id", "detectors"),
        **skipped("max_output_tokens", "top_logprobs", *SAMPLING_FIELDS),
        **skipped("stream", "store", "background", "parallel_tool_calls"),
        "include": Skip.KEYWORD,
        "tools": _TOOL,
        "tool_choice": lambda value: _TOOL if isinstance(value, dict) else Skip.KEYWORD,
        "text": Fields({"format": Fields(NAMED_SCHEMA)}),
        "reasoning": Fields({"effort": Skip.ALWAYS, "summary": Skip.KEYWORD}),
        "chat_template_kwargs": Data("chat_template_kwargs"),
    }
)


def _item_layout(kind: str | None) -> Fields:
    if is_shown_as_json(kind):
        return _BUILTIN
    return _REASONING if kind == "reasoning" else _ITEM


def passages(body: Mapping[str, Any], _: Detokenize) -> Iterator[Passage]:
    """The items that are read as one message are checked as one."""
    values: list[tuple[Path, Any, BodyLayout]] = []
    if instructions := body.get("instructions"):
        values.append((("instructions",), instructions, Prose()))
    if isinstance(given := body.get("input"), str):
        values.append((("input",), given, Prose()))
    else:
        for index, item in enumerate(given or ()):
            values.append((("input", index), item, _item_layout(item.get("type"))))
    messages: dict[int, list[tuple[Path, Any, BodyLayout]]] = {}
    for number, value in zip(message_numbers(body), values, strict=True):
        messages.setdefault(number, []).append(value)
    for number, its_values in messages.items():
        yield from passages_of(number, *its_values)
    yield from passages_of(0, ((), body, _REST))
