"""The steps that several probes share. Each skips the probe if it lacks what it needs."""

import json
import re
from typing import Any

from lastword.check.replies import Choice, Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Fault, Mismatch, Skip, require

WORD = r"(?<= )\w{3,}\b"
"""A whole word of three letters or more that follows a space."""


def completion_tokens(reply: Reply) -> int:
    if reply.completion_tokens is None:
        raise Skip("the server does not count tokens")
    return reply.completion_tokens


def halfway_limit(reply: Reply) -> int:
    """A limit that cuts this reply in the middle. Words stand in for tokens if there is no count."""
    count = reply.completion_tokens or len(reply.text.split())
    if count < 4:
        raise Skip("the model's reply is too short to cut")
    return count // 2


def find_stop(text: str, pattern: str, after: int = 1) -> tuple[int, str]:
    """Choose a stop sequence from the text, and return where it starts and the stop itself.

    It is the first match that starts at `after` or later and occurs nowhere earlier in the text,
    so a sound server stops exactly there.
    """
    # The lookahead lets matches overlap.
    for match in re.finditer(f"(?=({pattern}))", text):
        start, stop = match.start(), match[1]
        if start >= after and text.find(stop) == start:
            return start, stop
    raise Skip("the model's reply has no text that suits this probe")


def parse_json(text: str) -> Any:
    """The value, or None if the text is not JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return None


def is_blank_or_json(text: str) -> bool:
    """Whether the text could be the start of a JSON object."""
    return text.lstrip()[:1] in ("", "{")


def require_finish(subject: Subject, choice: Choice, finish: Finish) -> None:
    """A missing reason is always a fault. A wrong one is a mismatch, since another reply set it."""
    reasons = [reason for reason, meaning in subject.api.finishes.items() if meaning is finish]
    expected = reasons[0] if reasons else finish.value
    if not choice.finish_reasons:
        raise Fault("the finish reason", expected, None)
    if choice.finish is not finish:
        raise Mismatch("the finish reason", expected, choice.finish_reasons[-1])


async def require_stopped(
    subject: Subject, before: str, *stops: str, prompt: str | None = None, **options: Any
) -> Reply:
    """Send these stops, and require the reply's text to be `before`."""
    reasoning = (await subject.ask(prompt)).choice().reasoning
    reply = await subject.ask(prompt, stop=stops, **options)
    if not reply.text and any(stop in reasoning for stop in stops):
        raise Skip("the stop fired inside the reasoning")
    for choice in reply.choices.values():
        shows_a_stop = any(stop in choice.text for stop in stops)
        require(not shows_a_stop, "the text", before, choice.text)
    # Servers differ on the whitespace before a stop, which has a probe of its own.
    if reply.text.rstrip() != before.rstrip():
        raise Mismatch("the text", before, reply.text)
    return reply
