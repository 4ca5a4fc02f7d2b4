"""One choice, from raw text to events, with the cause of its ending recorded where it happens.

Raw text goes through the splitter, and only the answer then goes through the stop gate:

    write ─ splitter ─┬─ reasoning ─────────────── Reasoning
                      ├─ calls ─────────────────── CallStart, CallArguments
                      └─ answer ─ stop gate ────── Text

A turn gives exactly one `End`, as its last event. Closing it flushes what the splitter and the gate
still hold, and a stop that is found in that text outranks the cause that the turn was closed with.

The loop detector reads text before the splitter does, so it also sees what the splitter holds back.
"""

import secrets
from itertools import groupby

from msgspec.structs import replace

from lastword.core.alignment import Alignment
from lastword.core.errors import RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Content,
    EmptyBecause,
    End,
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
from lastword.core.repetition.detector import LoopDetector
from lastword.core.request import Request
from lastword.core.spans import Span, SpanKind
from lastword.core.splitter import Splitter
from lastword.core.states import CutBeforeName, InAnswer, InReasoning, Malformed, State
from lastword.core.stops import StopGate

_ALWAYS_ANSWER = InAnswer()


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Turn:
    """Appends its events to `out`. Once it has ended, it ignores whatever it is given."""

    def __init__(
        self,
        choice: int,
        request: Request,
        markup: Markup,
        out: list[Event],
        *,
        is_guided: bool = False,
    ) -> None:
        """`is_guided` says that a guide will close reasoning that loops, so the turn can go on."""
        generation, stops = request.generation, request.text_stops
        self.choice = choice
        self.ended = False
        self.written = 0
        """Characters of raw text so far."""
        self.reasoning_looped = False
        self.alignment = Alignment() if generation.logprobs is not None else None
        self._splitter = None if markup.is_plain else Splitter(markup)
        self._end_text = generation.end_text if generation.end_text not in stops else ""
        cut_at = (*stops, self._end_text) if self._end_text else stops
        kept = generation.include_stop and frozenset(stops)
        self._gate = StopGate(cut_at, include_stop=kept) if cut_at else None
        self._loops = LoopDetector.of(request, choice)
        self._is_guided = is_guided
        self._out = out
        self._shows_reasoning = generation.show_reasoning
        self._stops_count = True
        self._stopped_at: int | None = None
        """The start of the span that met a stop. The splitter may have read on past it."""
        self._unenforced: tuple[str, ...] = ()
        self._calls = 0
        self._has_answer = False
        self._has_relayed_reasoning = False

    @property
    def state(self) -> State:
        return self._splitter.state if self._splitter else _ALWAYS_ANSWER

    @property
    def calls(self) -> int:
        """How many have been announced."""
        return self._calls

    def text_since(self, position: int) -> str:
        """The raw text from a position that a state gave."""
        assert self._splitter
        return self._splitter.text_since(position)

    def note_unenforced(self, keywords: tuple[str, ...]) -> None:
        """The schema keywords that no grammar holds this turn to, for its ending."""
        self._unenforced = keywords

    def write(
        self,
        text: str,
        *,
        token: bool = False,
        from_grammar: bool = False,
        stops_count: bool = True,
    ) -> None:
        """Take raw text. `token` and `from_grammar` are the splitter's.

        Unless `stops_count`, as within `min_tokens`, a stop or a loop that this text completes is
        plain text.
        """
        loop_end = self._loops.push(text, stops_count) if self._loops else None
        if loop_end is None or token:
            self._write(text, token, from_grammar, stops_count)
        else:
            self._write(text[:loop_end], token, from_grammar, stops_count)
        if loop_end is None:
            return
        is_in_reasoning = isinstance(self.state, InReasoning)
        can_be_closed = is_in_reasoning and self._is_guided and not self.reasoning_looped
        self.reasoning_looped |= is_in_reasoning
        if not can_be_closed:
            self.end(Ending(Cause.REPETITION))
        elif not token:
            self.write(text[loop_end:], from_grammar=from_grammar)

    def _write(self, text: str, token: bool, from_grammar: bool, stops_count: bool) -> None:
        if self.ended or not text:
            return
        start = self.written
        self.written += len(text)
        self._stops_count = stops_count
        if self._splitter is None:
            self._answer(text, start)
        else:
            self._route(self._splitter.push(text, token=token, from_grammar=from_grammar))
        if stop := self._stop_ending():
            self.end(stop)
        elif self._splitter and isinstance(self._splitter.state, Malformed):
            self.end(_malformed_call())

    def relay(self, event: Content, *, loops_count: bool = True) -> None:
        """Take an upstream's event that needs no splitting, and that stops do not apply to."""
        loop_end = self._loops.push(_generated(event), loops_count) if self._loops else None
        if loop_end is not None and isinstance(event, Reasoning | Refusal | CallArguments):
            event = replace(event, text=event.text[:loop_end])
        self._relay(event)
        if loop_end is not None:
            self.reasoning_looped |= isinstance(event, Reasoning)
            self.end(Ending(Cause.REPETITION))

    def _relay(self, event: Content) -> None:
        if isinstance(event, CallStart):
            self._flush_gate()
            if stop := self._stop_ending():
                self.end(stop)
        if self.ended:
            return
        if isinstance(event, CallStart):
            self._calls += 1
        if isinstance(event, CallStart | CallArguments):
            event = replace(event, index=self._calls - 1)
        elif isinstance(event, Reasoning):
            self._has_relayed_reasoning = True
        elif isinstance(event, Text | Refusal):
            self._has_answer = True
        self._out.append(event)

    def end(self, ending: Ending, *, has_tokens: bool = True) -> None:
        if self.ended:
            return
        if self._splitter:
            by_model = ending.cause in (Cause.END_OF_TURN, Cause.STOP_TOKEN)
            self._route(self._splitter.close(cut=not by_model))
        self._flush_gate()
        if stop := self._stop_ending():
            ending = stop
        elif isinstance(self.state, Malformed) and not isinstance(ending, Failure):
            ending = _malformed_call()
        closed = self._reasoning_closed(ending.cause)
        why_empty = self._why_empty(ending.cause, closed) if has_tokens else None
        if ending.matched == self._end_text:
            ending = Ending(Cause.END_OF_TURN)
        unenforced = ending.unenforced or self._unenforced
        ending = replace(
            ending,
            reasoning_closed=closed,
            reasoning_looped=ending.reasoning_looped or self.reasoning_looped,
            empty_because=why_empty,
            unenforced=unenforced,
        )
        self.ended = True
        self._out.append(End(self.choice, ending))

    def _stop_ending(self) -> Ending | None:
        if self._gate is None or self._gate.matched is None:
            return None
        return Ending(Cause.STOP_SEQUENCE, self._gate.matched)

    def _reasoning_closed(self, cause: Cause) -> bool | None:
        if (splitter := self._splitter) and splitter.reasoning_closed is not None:
            if self._stopped_at is None:
                return splitter.reasoning_closed
            if splitter.has_reasoned_by(self._stopped_at):
                return True
        if not self._has_relayed_reasoning:
            return None
        # An upstream that splits reasoning itself shows no closer, so only what follows can tell.
        return self._has_answer or self._calls > 0 or cause is Cause.STOP_SEQUENCE

    def _why_empty(self, cause: Cause, reasoning_closed: bool | None) -> EmptyBecause | None:
        if self._has_answer or self._calls or not (cause.finished or cause.is_cut):
            return None
        if cause is Cause.STOP_SEQUENCE:
            return EmptyBecause.STOP_AT_ANSWER_START
        if isinstance(self.state, CutBeforeName):
            return EmptyBecause.CALL_CUT_BEFORE_NAME
        if reasoning_closed is not None and cause.at_limit:
            return EmptyBecause.REASONING_HIT_LIMIT
        if reasoning_closed is False:
            return EmptyBecause.REASONING_NEVER_CLOSED
        return EmptyBecause.CONTROL_TOKENS_ONLY

    def _route(self, spans: list[Span]) -> None:
        for kind, text, start in _with_arguments_joined(spans):
            if self._stopped_at is not None:
                return
            if kind is SpanKind.NAME:
                self._flush_gate()  # A stop cannot reach across a call.
            elif kind is SpanKind.ANSWER:
                self._answer(text, start)
            if self._stop_ending():
                self._stopped_at = start
            elif kind is not SpanKind.ANSWER:
                self._send_ungated(kind, text, start)

    def _send_ungated(self, kind: SpanKind, text: str, start: int) -> None:
        is_shown = self._shows_reasoning or kind is not SpanKind.REASONING
        if self.alignment and is_shown:
            self._send_logprobs(self.alignment.shown(start, start + len(text)))
        if kind is SpanKind.REASONING:
            self._out.append(Reasoning(self.choice, text))
        elif kind is SpanKind.NAME:
            self._out.append(CallStart(self.choice, self._calls, new_call_id(), text))
            self._calls += 1
        else:
            self._out.append(CallArguments(self.choice, self._calls - 1, text))

    def _answer(self, text: str, start: int) -> None:
        if self.alignment:
            self.alignment.gated(start, len(text))
        self._send_text(self._gate.push(text, armed=self._stops_count) if self._gate else text)

    def _flush_gate(self) -> None:
        if self._gate:
            self._send_text(self._gate.flush())

    def _send_text(self, text: str) -> None:
        if text:
            if self.alignment:
                self._send_logprobs(self.alignment.released(len(text)))
            self._has_answer = True
            self._out.append(Text(self.choice, text))

    def _send_logprobs(self, entries: list[TokenLogprob]) -> None:
        if entries:
            self._out.append(Logprobs(self.choice, tuple(entries)))


def _generated(event: Content) -> str:
    """The text that the model wrote in a relayed event. Relayed `Text` is an echo of the prompt."""
    if isinstance(event, Reasoning | Refusal | CallArguments):
        return event.text
    return event.name if isinstance(event, CallStart) else ""


def _malformed_call() -> Failure:
    return Failure.of(RequestError("the model wrote a malformed tool call", status=502))


def _with_arguments_joined(spans: list[Span]) -> list[Span]:
    """Arguments are read in small pieces. Neighbours leave as one event."""
    if len(spans) < 2:
        return spans
    joined: list[Span] = []
    for kind, group in groupby(spans, lambda span: span.kind):
        run = list(group)
        if kind is SpanKind.ARGUMENTS:
            run = [Span(kind, "".join(span.text for span in run), run[0].start)]
        joined += run
    return joined
