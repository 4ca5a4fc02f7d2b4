"""What a probe is, and the steps that many share."""

import re
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Any, NamedTuple

from lastword.check.replies import Choice, Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Mismatch, Skip, require, same

WORD = r"(?<= )\w{3,}\b"

Test = Callable[[Subject], Awaitable[None]]


class Rule(StrEnum):
    CONTRACT = "contract"
    """What the API's own reference promises."""
    STRICT = "strict"
    """What lastword promises beyond that."""


class Probe(NamedTuple):
    name: str
    rule: Rule
    claim: str
    needs: set[str]
    """Of `Api.offers`."""
    test: Test


class Probes(list[Probe]):
    def add(self, rule: Rule, *needs: str) -> Callable[[Test], Test]:
        """The function's name is the probe's, and its docstring is the claim."""

        def register(test: Test) -> Test:
            self.append(
                Probe(test.__name__.replace("_", "-"), rule, test.__doc__ or "", {*needs}, test)
            )
            return test

        return register


def tokens_of(reply: Reply) -> int:
    if reply.tokens is None:
        raise Skip("the server does not count tokens")
    return reply.tokens


def half_of(reply: Reply) -> int:
    """A limit that cuts this reply."""
    count = reply.tokens or len(reply.text.split())
    if count < 4:
        raise Skip("the model's reply is too short to cut")
    return count // 2


def require_finish(subject: Subject, choice: Choice, finish: Finish) -> None:
    """Which reason is right follows from another reply, so a wrong one is a mismatch."""
    words = [word for word, meaning in subject.api.meanings.items() if meaning is finish]
    expected = words[0] if words else finish.value
    require(choice.reasons, "the finish reason", expected, None)
    if choice.finish is not finish:
        raise Mismatch("the finish reason", expected, choice.reasons[-1])


async def require_cut(
    subject: Subject, before: str, *stops: str, prompt: str | None = None, **options: Any
) -> Reply:
    """Servers differ on whitespace before a stop, which has a probe of its own."""
    reasoning = (await subject.ask(prompt)).choice().reasoning
    reply = await subject.ask(prompt, stop=stops, **options)
    if not reply.text and any(stop in reasoning for stop in stops):
        raise Skip("the stop fired inside the reasoning")
    for choice in reply.choices.values():
        require(not any(stop in choice.text for stop in stops), "the text", before, choice.text)
    if reply.text.rstrip() != before.rstrip():
        same("the text", before, reply.text)
    return reply


def piece_of(text: str, pattern: str, after: int = 1) -> tuple[int, str]:
    """The first match that starts at or past `after` and occurs nowhere before, and its place."""
    for match in re.finditer(f"(?=({pattern}))", text):
        if match.start() >= after and text.find(match[1]) == match.start():
            return match.start(), match[1]
    raise Skip("the model's reply has no text that suits this probe")
