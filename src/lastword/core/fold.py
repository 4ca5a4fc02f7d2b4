"""The whole reply, as the fold of its events. There is no other way to get one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, assert_never

from lastword.core.errors import RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    End,
    Ending,
    Event,
    Logprobs,
    Reasoning,
    Text,
    Token,
    TokenLogprob,
    Usage,
)
from lastword.core.request import ToolCall


@dataclass(frozen=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    ending: Ending
    logprobs: list[TokenLogprob]
    token_ids: list[int]
    parsed: Any = None
    """In the library: the answer as the requested type, if the answer was finished."""


@dataclass(frozen=True, kw_only=True)
class Result(Choice):
    """The first choice, with all the choices and the request's usage."""

    choices: list[Choice]
    usage: Usage


@dataclass
class _Draft:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[tuple[CallStart, list[str]]] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    ending: Ending = field(default_factory=lambda: Ending(Cause.CANCELLED))

    def choice(self) -> Choice:
        calls = [ToolCall(start.id, start.name, "".join(parts)) for start, parts in self.calls]
        text, reasoning = "".join(self.text), "".join(self.reasoning)
        return Choice(text, reasoning, calls, self.ending, self.logprobs, self.token_ids)


class Fold:
    def __init__(self, choices: int) -> None:
        self.usage = Usage()
        self.error: RequestError | None = None
        self._drafts = [_Draft() for _ in range(choices)]

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Usage):
                self.usage = event
                continue
            draft = self._drafts[event.choice]
            match event:
                case Text():
                    draft.text.append(event.text)
                case Reasoning():
                    draft.reasoning.append(event.text)
                case CallStart():
                    draft.calls.append((event, []))
                case CallArguments():
                    draft.calls[event.index][1].append(event.text)
                case Logprobs():
                    draft.logprobs += event.entries
                case Token():
                    draft.token_ids.append(event.id)
                case End():
                    draft.ending, self.error = event.ending, self.error or event.error
                case _:
                    assert_never(event)

    def result(self) -> Result:
        """Raises the error that any choice ended with: a failure is never a success."""
        if self.error:
            raise self.error
        choices = [draft.choice() for draft in self._drafts]
        return Result(**vars(choices[0]), choices=choices, usage=self.usage)
