"""One choice of an upstream's reply, put in order for its turn."""

from collections.abc import Sequence

from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Content,
    Ending,
    Event,
    Failure,
    Logprobs,
    Reasoning,
    Refusal,
    Text,
    TokenLogprob,
)
from lastword.core.markup import Markup
from lastword.core.request import Request, whole_object
from lastword.core.states import InReasoning
from lastword.core.token_turn import Utf8Decoder
from lastword.core.turn import Turn, new_call_id


class UpstreamChoice:
    def __init__(self, index: int, request: Request, markup: Markup, out: list[Event]) -> None:
        prompt = (
            request.input.prompts[index // request.generation.n] if request.generation.echo else ""
        )
        # An echoed prompt of token ids has no known end, so only the upstream can apply stops.
        self._echo = len(prompt) if isinstance(prompt, str) else 2**62
        self.turn = Turn(index, request, markup, out)
        self.ending: Ending | None = None
        """What the upstream said, before any repair."""
        self.said = ""
        self.tracks_causes = False
        self.deltas = self.reasoning_deltas = self.size = 0
        self._request = request
        self._calls: list[tuple[CallStart, list[str]]] = []
        self._live = -1
        self._deferred: list[Content | str] | None = None
        self._refused = False

    def text(self, text: str, entries: Sequence[TokenLogprob] = ()) -> None:
        turn = self.turn
        if entries and self._request.generation.logprobs is not None:
            self._align(text, entries)
        if self._echo and text:
            turn.relay(Text(turn.choice, text[: self._echo]))
            text, self._echo = text[self._echo :], max(0, self._echo - len(text))
        if text:
            self.deltas += 1
            self.size += len(text)
            self.reasoning_deltas += isinstance(turn.state, InReasoning)
            if self._calls:
                self._pass(text)
            else:
                self._write(text)

    def event(self, event: Content) -> None:
        if isinstance(event, Logprobs) and self._request.generation.logprobs is None:
            return
        if isinstance(event, Reasoning | Refusal):
            self.deltas += 1
            self.size += len(event.text)
            self.reasoning_deltas += isinstance(event, Reasoning)
            self._refused |= isinstance(event, Refusal)
        self._pass(event)

    def start_call(self, call_id: str | None, name: str) -> int:
        """Returns the number by which its arguments are given."""
        if not call_id or any(call_id == start.id for start, _ in self._calls):
            call_id = new_call_id()
        start = CallStart(self.turn.choice, len(self._calls), call_id, name)
        self._calls.append((start, []))
        self._pass(start)
        return start.index

    def arguments(self, number: int, text: str) -> None:
        if text:
            self.deltas += 1
            self.size += len(text)
            self._calls[number][1].append(text)
            if number == self._live:
                self.turn.relay(CallArguments(self.turn.choice, number, text))

    def whole(self, number: int) -> bool:
        pieces = self._calls[number][1]
        unclosed = any(piece.strip() for piece in pieces[-1:]) and not pieces[-1].rstrip().endswith(
            "}"
        )
        return not unclosed and whole_object("".join(pieces)) is not None

    def _pass(self, item: Content | str) -> None:
        """Clients need one call at a time. What interrupts an unfinished one waits for the end."""
        if self._live >= 0 and self._deferred is None and not isinstance(item, Logprobs):
            self._live, self._deferred = (-1, None) if self.whole(self._live) else (self._live, [])
        if self._deferred is not None:
            self._deferred.append(item)
        else:
            self._give(item)

    def _give(self, item: Content | str) -> None:
        if isinstance(item, str):
            self._write(item)
            return
        self.turn.relay(item)
        if isinstance(item, CallStart):
            self._live = item.index
            if so_far := "".join(self._calls[item.index][1]):
                self.turn.relay(CallArguments(item.choice, item.index, so_far))

    def _write(self, text: str) -> None:
        self.turn.write(text, stops_count=self.deltas > self._request.generation.min_tokens)

    def _align(self, text: str, entries: Sequence[TokenLogprob]) -> None:
        turn = self.turn
        if not turn.alignment or self._request.generation.echo:
            turn.relay(Logprobs(turn.choice, tuple(entries)))
            return
        exact = b"".join(entry.token for entry in entries) == text.encode()
        start, utf8 = turn.written, Utf8Decoder("replace")
        for entry in entries:  # Where the tokens do not spell the text, each stands for all of it.
            length = len(utf8.decode(entry.token)) if exact else 0
            turn.alignment.note(entry, start, start + max(1, length if exact else len(text)))
            start += length

    def end(self, ending: Ending) -> None:
        turn, finished = self.turn, ending.cause.finished
        for item in [*(self._deferred or ()), None]:
            if self._live >= 0 and finished and not self._calls[self._live][1]:
                self.arguments(self._live, "{}")
            if item is not None:
                self._give(item)
        if finished and not all(map(self.whole, range(len(self._calls)))):
            message = "the upstream finished with a malformed tool call"
            ending = Failure.of(RequestError(message, status=502))
        elif finished and self._refused:
            ending = replace(ending, cause=Cause.GUARDRAIL)
        elif ending.matched in self._request.text_stops and not self._calls:
            # The upstream removed the stop. Our gate settles its rivals, and keeps it if asked to.
            turn.write(str(ending.matched))
        turn.end(ending, has_tokens=self.deltas > 0 or not ending.cause.at_limit)
