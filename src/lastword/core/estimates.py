"""Token counts for when an upstream's own count is lost."""

from msgspec.structs import replace

from lastword.core.events import End, Event, Usage
from lastword.core.request import Request

CHARACTERS_PER_TOKEN = 4
MOST_CHARACTERS_PER_TOKEN = 8
"""No tokenizer averages so many."""


def estimate_usage(request: Request, known: Usage | None, deltas: int, size: int) -> Usage:
    """Most servers send a token in each delta. `size` is the characters of all the deltas."""
    known = known or Usage()
    completion = max(deltas, size // MOST_CHARACTERS_PER_TOKEN)
    if request.generation.max_tokens is not None:
        completion = min(completion, request.generation.max_tokens * request.choices)
    completion = max(completion, known.completion_tokens)
    return replace(
        known, prompt_tokens=known.prompt_tokens or _prompt(request), completion_tokens=completion
    )


def mark_estimated(events: list[Event]) -> None:
    """On the last ending alone, since earlier ones may have left already."""
    for index, event in reversed(list(enumerate(events))):
        if isinstance(event, End):
            events[index] = replace(event, ending=replace(event.ending, usage_estimated=True))
            return


def _prompt(request: Request) -> int:
    """With four tokens for the markup of each message."""
    given = request.input
    texts = [m.text + "".join(call.arguments for call in m.calls) for m in given.messages]
    texts += [str(tool.declaration()) for tool in given.tools]
    texts += [prompt for prompt in given.prompts if isinstance(prompt, str)]
    beside_each = _tokens(given.suffix + given.query) * len(given.prompts)
    known_tokens = sum(len(prompt) for prompt in given.prompts if not isinstance(prompt, str))
    return int(sum(map(_tokens, texts)) + beside_each) + known_tokens + 4 * len(given.messages) + 1


def _tokens(text: str) -> float:
    """A letter of Cyrillic or Arabic is about half a token, and a Chinese character more than one."""
    others = len(text) - len(text.encode("ascii", "ignore"))
    bytes_past_second = len(text.encode(errors="replace")) - len(text) - others
    return (len(text) - others) / CHARACTERS_PER_TOKEN + others / 2 + bytes_past_second * 0.6
