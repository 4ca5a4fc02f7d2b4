"""Where a Chat body holds text."""

from collections.abc import Iterator, Mapping
from typing import Any

from lastword.protocols import thinking
from lastword.protocols.openai.passages import FUNCTION, OPTIONS
from lastword.protocols.passages import (
    Data,
    Detokenize,
    Fields,
    Passage,
    Prose,
    Skip,
    passages_of,
    skipped,
)

_URL = Fields({"url": Skip.DATA_URL, "detail": Skip.KEYWORD})
_PART = Fields(
    {
        "type": Skip.KEYWORD,
        "text": Prose(),
        "refusal": Prose(),
        "image_url": lambda value: _URL if isinstance(value, dict) else Skip.DATA_URL,
        "input_audio": Fields({"data": Skip.ALWAYS, "format": Skip.KEYWORD}),
        "file": Fields({"file_data": Skip.DATA_URL}),
    },
    string=Prose(),
)
_CALLED = Fields({"name": Prose("name"), "arguments": Data("arguments", may_be_text=True)})
_SIGNED = Fields({"google": Fields(skipped("thought_signature"))})
_CALL = Fields(
    {"type": Skip.KEYWORD, "id": Prose("name"), "function": _CALLED, "extra_content": _SIGNED}
)
_MESSAGE = Fields(
    {
        **skipped("role", "prefix"),
        "content": _PART,
        "refusal": Prose(),
        **dict.fromkeys(("reasoning_content", "reasoning"), Prose("reasoning")),
        "thinking_blocks": thinking.BLOCK,
        "reasoning_details": thinking.BLOCK,
        "tool_calls": _CALL,
        "function_call": _CALLED,
        **dict.fromkeys(("name", "tool_call_id"), Prose("name")),
    }
)
_TOOL = Fields({"type": Skip.KEYWORD, "function": Fields(FUNCTION)})
_REST = Fields(
    {
        **OPTIONS,
        **skipped("messages", "parallel_tool_calls", "top_logprobs", "reasoning_effort"),
        **skipped("add_generation_prompt", "continue_final_message", "include_reasoning"),
        **skipped("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"),
        "tools": _TOOL,
        "functions": Fields(FUNCTION),
        "tool_choice": lambda value: _TOOL if isinstance(value, dict) else Skip.KEYWORD,
        "chat_template_kwargs": Data("chat_template_kwargs"),
    }
)


def passages(body: Mapping[str, Any], _: Detokenize) -> Iterator[Passage]:
    for index, message in enumerate(body["messages"]):
        yield from passages_of(index, (("messages", index), message, _MESSAGE))
    yield from passages_of(0, ((), body, _REST))
