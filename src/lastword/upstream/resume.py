"""Going on with a reply whose replica has died, so that the client gets one unbroken stream.

Both ways start from the clean events that were sent. Text that was still held back is made again.

- `Repeat`: a deterministic replica writes the whole reply again. Clean events do not depend on how
  the text was cut, so they can be checked against what was sent and then skipped.
- `Continuation`: a replica is given the answer so far, and writes the rest. What was sent cannot
  hold the start of a stop, so a fresh stop gate is right.
"""

import os.path
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import TypeAlias

from msgspec.structs import replace

from lastword.core.estimates import mark_estimated
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Content,
    Detections,
    End,
    Ending,
    Event,
    Extra,
    Logprobs,
    Reasoning,
    ReasoningSignature,
    Refusal,
    Text,
    Token,
    Usage,
)
from lastword.core.request import Request

_Written: TypeAlias = Text | Reasoning | Refusal | CallArguments


class Diverged(Exception):
    """The reply is not the one that was sent."""


class Repeat:
    """Nothing new is let out until all that was sent has been seen again, in every choice."""

    def __init__(self, sent: Sequence[Event]) -> None:
        self._ended = {event.choice for event in sent if isinstance(event, End)}
        self._expected: defaultdict[int, deque[_Written | CallStart]] = defaultdict(deque)
        self._to_skip: Counter[tuple[int, type]] = Counter()
        """What goes beside the text, and so has no fixed place in it, is only counted."""
        self._held: list[Event] = []
        for event in sent:
            if isinstance(event, Usage | End | Token) or event.choice in self._ended:
                continue
            if isinstance(event, _Written | CallStart):
                self._expected[event.choice].append(event)
            else:
                self._to_skip[event.choice, type(event)] += _size(event)

    def take(self, batch: list[Event]) -> list[Event]:
        for event in batch:
            if new := self._unsent(event):
                self._held.append(new)
        if any(self._expected.values()):
            return []
        released, self._held = self._held, []
        return released

    def _unsent(self, event: Event) -> Event | None:
        if isinstance(event, Usage | Token):
            return event
        if event.choice in self._ended:
            return None
        expected = self._expected[event.choice]
        if isinstance(event, _Written):
            rest = _after(expected, event)
            return replace(event, text=rest) if rest else None
        if not isinstance(event, CallStart | End):
            return self._uncounted(event)
        if not expected:
            return _resumed(event)
        first = expected.popleft()
        if not (isinstance(event, CallStart) and isinstance(first, CallStart)):
            raise Diverged
        if first.name != event.name:
            raise Diverged
        return None

    def _uncounted(self, event: Content) -> Event | None:
        key = (event.choice, type(event))
        if not (skipped := min(self._to_skip[key], _size(event))):
            return event
        self._to_skip[key] -= skipped
        if skipped == _size(event):
            return None
        if isinstance(event, Logprobs):
            return replace(event, entries=event.entries[skipped:])
        assert isinstance(event, Detections)
        return replace(event, results=event.results[skipped:])


class Continuation:
    def __init__(self, whitespace: str, prompt_tokens: int, used: int, *, is_exact: bool) -> None:
        """`whitespace` ended what was sent. Templates trim that, so the model writes it again.

        `prompt_tokens` are those of the caller's own prompt, and `used` those of the answer so far.
        """
        self._whitespace = whitespace
        self._prompt_tokens = prompt_tokens
        self._used = used
        self._is_exact = is_exact

    def take(self, batch: list[Event]) -> list[Event]:
        events = [event for event in map(self._joined, batch) if event]
        if not self._is_exact:
            mark_estimated(events)
        return events

    def at_limit(self) -> list[Event]:
        """The end of a reply that had used all its tokens already."""
        return self.take([End(0, Ending(Cause.MAX_TOKENS)), Usage()])

    def _joined(self, event: Event) -> Event | None:
        if isinstance(event, Usage):
            cached = min(event.cached_tokens, self._prompt_tokens)
            completion = self._used + event.completion_tokens
            return Usage(self._prompt_tokens, completion, event.reasoning_tokens, cached)
        if isinstance(event, End):
            return _resumed(End(event.choice, replace(event.ending, empty_because=None)))
        if isinstance(event, Text) and self._whitespace:
            repeated = len(os.path.commonprefix([self._whitespace, event.text]))  # noqa: RUF071
            rest = event.text[repeated:]
            self._whitespace = "" if rest else self._whitespace[repeated:]
            return Text(event.choice, rest) if rest else None
        return event


def plain_answer(request: Request, sent: Sequence[Event]) -> str | None:
    """What was sent, if it is all text that a model can simply go on from."""
    generation = request.generation
    is_constrained = generation.constraint or generation.tool_choice.forced or generation.foreign
    has_token_prompt = any(not isinstance(prompt, str) for prompt in request.input.prompts)
    if request.choices > 1 or is_constrained or has_token_prompt or generation.echo:
        return None
    if request.input.suffix:  # The answer so far would move to the other side of the markers.
        return None
    if any(isinstance(e, Reasoning | ReasoningSignature | Refusal | CallStart) for e in sent):
        return None
    if any(
        isinstance(e, Detections) or (isinstance(e, Extra) and e.place == "message") for e in sent
    ):
        return None
    return "".join(event.text for event in sent if isinstance(event, Text))


def _after(expected: deque[_Written | CallStart], event: _Written) -> str:
    """The part of an event's text that lies beyond what is expected."""
    at = 0
    while expected and at < len(event.text):
        first = expected.popleft()
        if isinstance(first, CallStart) or type(first) is not type(event):
            raise Diverged
        shared = min(len(first.text), len(event.text) - at)
        if not event.text.startswith(first.text[:shared], at):
            raise Diverged
        if shared < len(first.text):
            expected.appendleft(replace(first, text=first.text[shared:]))
        at += shared
    return event.text[at:]


def _size(event: Content) -> int:
    if isinstance(event, Logprobs):
        return len(event.entries)
    if isinstance(event, Detections):
        return len(event.results)
    is_replaced_by_the_next = isinstance(event, Extra) and event.place == "reply"
    return 0 if is_replaced_by_the_next else 1


def _resumed(event: Event) -> Event:
    if isinstance(event, End):
        return End(event.choice, replace(event.ending, resumed=True))
    return event
