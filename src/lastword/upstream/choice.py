"""One choice of an upstream's reply, put in order for its turn."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.estimates import CHARACTERS_PER_TOKEN, MOST_CHARACTERS_PER_TOKEN
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Content,
    Ending,
    Event,
    Extra,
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

_ENDLESS = 2**62


class UpstreamChoice:
    def __init__(
        self,
        index: int,
        request: Request,
        markup: Markup,
        out: list[Event],
        limit: int | None,
        *,
        applies_stops: bool,
    ) -> None:
        """`limit` is given if it is to be enforced here. `applies_stops` is the upstream's habit."""
        generation = request.generation
        self.index = index
        self.turn = Turn(index, request, markup, out)
        self.ending: Ending | None = None
        """What the upstream said, before any repair."""
        self.said = ""
        self.is_final = False
        """Nothing more is taken from the upstream."""
        self.tracks_causes = False
        self.has_overrun = False
        self.counted_tokens = 0
        """By the upstream's running count, if it sends one."""
        self.deltas = self.reasoning_deltas = self.size = 0
        self._request = request
        self._tokens_left = math.inf if limit is None else float(limit)
        self._deltas_at_finish = -1
        self._min_tokens = generation.min_tokens
        if applies_stops and generation.min_tokens:  # It alone knows exactly when they count.
            self._min_tokens = _ENDLESS
        prompt = request.input.prompts[index // generation.n] if generation.echo else ""
        # An echoed prompt of token ids has no known end, so only the upstream can apply stops.
        self._echo_left = len(prompt) if isinstance(prompt, str) else _ENDLESS
        self._calls: list[tuple[CallStart, list[str]]] = []
        self._call_ids: set[str] = set()
        self._live_call: int | None = None
        """The call whose arguments go out as they come."""
        self._deferred: list[Content | str] | None = None
        self._has_refused = False

    @property
    def has_calls(self) -> bool:
        return bool(self._calls or self.turn.calls)

    @property
    def is_conclusive(self) -> bool:
        """The finish looked like a real one, and nothing has come since."""
        return self._deltas_at_finish == self.deltas

    def note_finish(
        self, said: str, ending: Ending, *, is_final: bool, is_conclusive: bool
    ) -> None:
        self.said, self.ending, self.is_final = said, ending, is_final
        self._deltas_at_finish = self.deltas if is_conclusive else -1

    def confirm_finish(self) -> None:
        self._deltas_at_finish = self.deltas

    def doubt_finish(self) -> None:
        self._deltas_at_finish = -1

    def text(self, text: str, entries: Sequence[TokenLogprob] = ()) -> None:
        turn = self.turn
        if entries and self._request.generation.logprobs is not None:
            self._align(text, entries)
        if self._echo_left and text:
            echoed, text = text[: self._echo_left], text[self._echo_left :]
            self._echo_left -= len(echoed)
            turn.relay(Text(self.index, echoed))
        if not (text and self._admit(text)):
            return
        if isinstance(turn.state, InReasoning):
            self.reasoning_deltas += 1
        if self._calls:
            self._pass(text)
        else:
            self._write(text)

    def event(self, event: Content) -> None:
        if isinstance(event, Logprobs) and self._request.generation.logprobs is None:
            return
        if isinstance(event, Reasoning | Refusal) and not self._admit(event.text):
            return
        if isinstance(event, Reasoning):
            self.reasoning_deltas += 1
        elif isinstance(event, Refusal):
            self._has_refused = True
        self._pass(event)

    def start_call(self, call_id: str | None, name: str) -> int:
        """Returns the number by which its arguments are given."""
        if not call_id or call_id in self._call_ids:
            call_id = new_call_id()
        self._call_ids.add(call_id)
        start = CallStart(self.index, len(self._calls), call_id, name)
        self._calls.append((start, []))
        if not self.has_overrun:
            self._pass(start)
        return start.index

    def arguments(self, number: int, text: str) -> None:
        if text and self._admit(text):
            self._add_arguments(number, text)

    def arguments_of(self, number: int) -> str:
        return "".join(self._calls[number][1])

    def call_id(self, number: int) -> str:
        return self._calls[number][0].id

    def is_whole(self, number: int) -> bool:
        pieces = self._calls[number][1]
        last = pieces[-1].rstrip() if pieces else ""
        is_unclosed = bool(last) and not last.endswith("}")  # This saves parsing after each piece.
        return not is_unclosed and whole_object(self.arguments_of(number)) is not None

    def end(self, ending: Ending) -> None:
        turn, finished = self.turn, ending.cause.finished
        self.is_final = True
        for item in self._deferred or ():
            self._fill_empty_call(finished=finished)
            self._give(item)
        self._deferred = None
        self._fill_empty_call(finished=finished)
        if finished and not all(map(self.is_whole, range(len(self._calls)))):
            message = "the upstream finished with a malformed tool call"
            ending = Failure.of(RequestError(message, status=502))
        elif finished and self._has_refused:
            ending = replace(ending, cause=Cause.GUARDRAIL)
        elif ending.matched in self._request.text_stops and not self._calls:
            # The upstream removed the stop. Our gate settles its rivals, and keeps it if asked to.
            turn.write(str(ending.matched))
        turn.end(ending, has_tokens=self.deltas > 0 or not ending.cause.at_limit)

    def _admit(self, text: str) -> bool:
        """Counts a delta, unless it is past the limit.

        A delta holds at least one token. Only a proxy that smooths a stream into single letters
        sends less, so those count for little.
        """
        is_letter = len(text) == 1 and text.isascii() and (text.isalpha() or text == " ")
        self._tokens_left -= 1 / MOST_CHARACTERS_PER_TOKEN if is_letter else 1
        if self._tokens_left < 0:
            self.has_overrun = True
            return False
        self.deltas += 1
        self.size += len(text)
        return True

    def _add_arguments(self, number: int, text: str) -> None:
        self._calls[number][1].append(text)
        if number == self._live_call:
            self._relay(CallArguments(self.index, number, text))

    def _fill_empty_call(self, *, finished: bool) -> None:
        live = self._live_call
        if finished and live is not None and not self._calls[live][1]:
            self._add_arguments(live, "{}")

    def _pass(self, item: Content | str) -> None:
        """Clients need one call at a time. What interrupts an unfinished one waits for the end."""
        live = self._live_call
        is_of_live_call = isinstance(item, Extra) and live is not None and item.call_index == live
        if is_of_live_call:
            self._give(item)
            return
        if live is not None and self._deferred is None and not isinstance(item, Logprobs):
            if self.is_whole(live):
                self._live_call = None
            else:
                self._deferred = []
        if self._deferred is None:
            self._give(item)
        else:
            self._deferred.append(item)

    def _give(self, item: Content | str) -> None:
        if isinstance(item, str):
            self._write(item)
            return
        self._relay(item)
        if isinstance(item, CallStart):
            self._live_call = item.index
            if so_far := self.arguments_of(item.index):
                self._relay(CallArguments(item.choice, item.index, so_far))

    def _write(self, text: str) -> None:
        if self._min_tokens and (within := self._within_min_tokens(text)):
            self.turn.write(text[:within], stops_count=False)
            text = text[within:]
        self.turn.write(text)

    def _relay(self, event: Content) -> None:
        if not (self._min_tokens and isinstance(event, Reasoning | Refusal | CallArguments)):
            self.turn.relay(event, loops_count=not self._min_tokens)
            return
        within = self._within_min_tokens(event.text)
        for text, loops_count in ((event.text[:within], False), (event.text[within:], True)):
            if text:
                self.turn.relay(replace(event, text=text), loops_count=loops_count)

    def _within_min_tokens(self, text: str) -> int:
        """How much of the newest text is where stops and loops do not count.

        The number of deltas has no say in that.
        """
        if self.counted_tokens:
            return 0 if self.counted_tokens > self._min_tokens else len(text)
        earlier = self.size - len(text)
        return max(0, self._min_tokens * CHARACTERS_PER_TOKEN - earlier)

    def _align(self, text: str, entries: Sequence[TokenLogprob]) -> None:
        turn = self.turn
        if not turn.alignment or self._request.generation.echo:
            turn.relay(Logprobs(self.index, tuple(entries)))
            return
        exact = b"".join(entry.token for entry in entries) == text.encode()
        start, utf8 = turn.written, Utf8Decoder("replace")
        for entry in entries:  # Where the tokens do not spell the text, each stands for all of it.
            length = len(utf8.decode(entry.token)) if exact else 0
            turn.alignment.note(entry, start, start + max(1, length if exact else len(text)))
            start += length
