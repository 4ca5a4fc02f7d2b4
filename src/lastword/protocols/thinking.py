"""Anthropic's thinking blocks, which the other protocols also use to carry signed reasoning."""

from msgspec import Struct

from lastword.core.events import Json
from lastword.core.request import Thought
from lastword.protocols.codec import convert
from lastword.protocols.passages import Fields, Prose, Skip, skipped

BLOCK = Fields(
    {
        "type": Skip.KEYWORD,
        **dict.fromkeys(("thinking", "text", "summary"), Prose("reasoning")),
        **skipped("signature", "data", "index"),
    }
)
"""For a guard. It also fits the entries of OpenRouter's `reasoning_details`."""


class _Block(Struct):
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None


def read(block: Json) -> Thought:
    wire = convert(block, _Block, "thinking")
    return Thought(wire.thinking or "", wire.data or wire.signature or "", bool(wire.data))


def block(thought: Thought) -> Json:
    if thought.redacted:
        return {"type": "redacted_thinking", "data": thought.signature}
    return {"type": "thinking", "thinking": thought.text, "signature": thought.signature}
