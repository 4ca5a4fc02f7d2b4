"""Token counts for when an upstream's own count is lost."""

from msgspec.structs import replace

from lastword.core.events import End, Event, Usage
from lastword.core.request import Request


def estimate_usage(request: Request, known: Usage | None, deltas: int, size: int) -> Usage:
    """Most servers send a token in each delta; none has tokens that average eight characters."""
    known = known or Usage()
    completion = max(deltas, size // 8, known.completion_tokens)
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
    """Four characters a token, and four tokens for the markup of each message."""
    given = request.input
    texts = [m.text + "".join(call.arguments for call in m.calls) for m in given.messages]
    texts += [str(tool.declaration()) for tool in given.tools]
    texts += [prompt for prompt in given.prompts if isinstance(prompt, str)]
    known_tokens = sum(len(prompt) for prompt in given.prompts if not isinstance(prompt, str))
    return sum(map(len, texts)) // 4 + known_tokens + 4 * len(given.messages) + 1
