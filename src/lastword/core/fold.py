"""The whole reply, as the fold of its events. There is no other way to get one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Content,
    Detection,
    Detections,
    End,
    Ending,
    Event,
    Logprobs,
    Notice,
    Reasoning,
    Refusal,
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
    refusal: str = field(repr=False)
    logprobs: list[TokenLogprob] = field(repr=False)
    token_ids: list[int] = field(repr=False)
    events: list[Content] = field(repr=False)
    """The content in order, with neighbouring pieces joined."""
    parsed: Any = None
    """In the library: the answer as the requested type, if the answer was finished."""
    parse_error: Exception | None = None
    """Why the type's own validation refused a finished answer."""

    @property
    def detections(self) -> list[Detection]:
        return self._found(in_input=False)

    @property
    def input_detections(self) -> list[Detection]:
        return self._found(in_input=True)

    def _found(self, *, in_input: bool) -> list[Detection]:
        events = (event for event in self.events if isinstance(event, Detections))
        return [d for e in events if (e.message_index is not None) == in_input for d in e.results]


@dataclass(frozen=True, kw_only=True)
class Result(Choice):
    """The first choice, with all the choices and the request's usage."""

    choices: list[Choice] = field(repr=False)
    usage: Usage

    @property
    def warnings(self) -> list[Notice]:
        return [event for event in self.events if isinstance(event, Notice)]

    def replay(self) -> list[Event]:
        """Events that fold to this result."""
        events: list[Event] = [self.usage]
        for index, choice in enumerate(self.choices):
            events += [*choice.events, End(index, choice.ending)]
        return [*events, self.usage]


def _joined(events: list[Content]) -> list[Content]:
    joined: list[Content] = []
    for _, group in groupby(events, type):
        run: list[Any] = list(group)
        if isinstance(run[0], Text | Reasoning | Refusal | CallArguments):
            run = [replace(run[0], text="".join([event.text for event in run]))]
        joined += run
    return joined


def _choice(raw: list[Content], token_ids: list[int], ending: Ending) -> Choice:
    events = _joined(raw)

    def text(kind: type[Text | Reasoning | Refusal]) -> str:
        return "".join([event.text for event in events if isinstance(event, kind)])

    calls: list[tuple[CallStart, list[str]]] = []
    logprobs: list[TokenLogprob] = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append((event, []))
        elif isinstance(event, CallArguments):
            calls[event.index][1].append(event.text)
        elif isinstance(event, Logprobs):
            logprobs += event.entries
    tool_calls = [ToolCall(start.id, start.name, "".join(parts)) for start, parts in calls]
    return Choice(
        text(Text), text(Reasoning), tool_calls, ending, text(Refusal), logprobs, token_ids, events
    )


class Fold:
    def __init__(self, choices: int) -> None:
        self.usage = Usage()
        self.error: RequestError | None = None
        self._content: list[list[Content]] = [[] for _ in range(choices)]
        self._token_ids: list[list[int]] = [[] for _ in range(choices)]
        self._endings: dict[int, Ending] = {}

    @property
    def succeeded(self) -> bool:
        """Every choice has ended, and none with an error."""
        return len(self._endings) == len(self._content) and not self.error

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Usage):
                self.usage = event
            elif isinstance(event, Token):
                self._token_ids[event.choice].append(event.id)
            elif isinstance(event, End):
                self._endings[event.choice] = event.ending
                self.error = self.error or event.error
            else:
                self._content[event.choice].append(event)

    def result(self) -> Result:
        """Raises the error that any choice ended with: a failure is never a success."""
        if self.error:
            raise self.error
        choices = [
            _choice(
                content, self._token_ids[index], self._endings.get(index, Ending(Cause.CANCELLED))
            )
            for index, content in enumerate(self._content)
        ]
        return Result(**vars(choices[0]), choices=choices, usage=self.usage)
