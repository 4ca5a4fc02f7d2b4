"""One choice, from raw text to events, with the cause of its ending recorded where it happens."""

import secrets
from itertools import groupby

from msgspec.structs import replace

from lastword.core.alignment import Alignment
from lastword.core.calls import Span, SpanKind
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
    Logprobs,
    Reasoning,
    Refusal,
    Text,
    TokenLogprob,
)
from lastword.core.request import Request
from lastword.core.splitter import Markup, Splitter
from lastword.core.stops import StopGate


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _joined(pieces: list[Span]) -> list[Span]:
    """Arguments are read in small pieces; neighbours leave as one."""
    if len(pieces) < 2:
        return pieces
    joined: list[Span] = []
    for kind, group in groupby(pieces, lambda piece: piece.kind):
        run = list(group)
        if kind is SpanKind.ARGUMENTS:
            run = [Span(kind, "".join(piece.text for piece in run), run[0].start)]
        joined += run
    return joined


class Turn:
    """Appends its events to `out`. Once it has ended, it ignores whatever it is given."""

    def __init__(self, choice: int, request: Request, layout: Markup, out: list[Event]) -> None:
        self.choice = choice
        self.ended = False
        self.armed = True
        """Whether a stop that is completed now counts."""
        self.written = 0
        """Characters of raw text so far."""
        self.unenforced: tuple[str, ...] = ()
        self.splitter = Splitter(layout) if layout.reasoning or layout.calls else None
        self.alignment = Alignment() if request.logprobs is not None else None
        self._out = out
        self._shows_reasoning = request.show_reasoning
        stops = request.text_stops
        self._gate = StopGate(stops, include_stop=request.include_stop) if stops else None
        self._calls = 0
        self._answered = self._reasoned = False

    def write(self, text: str, *, token: bool = False) -> None:
        """Take raw text. `token` says that it is one marker token."""
        if self.ended or not text:
            return
        start, self.written = self.written, self.written + len(text)
        if self.splitter is None:
            self._answer(text, start)
        else:
            self._route(self.splitter.push(text, token=token))
        if self._stopped or (self.splitter and self.splitter.broken):
            self.end(Ending(Cause.STOP_SEQUENCE))

    def relay(self, event: Content) -> None:
        """Take an event that needs no splitting and that stops do not apply to."""
        if isinstance(event, CallStart):
            self._flush_gate()
            if self._stopped:
                self.end(Ending(Cause.STOP_SEQUENCE))
        if self.ended:
            return
        if isinstance(event, CallStart | CallArguments):
            self._calls += isinstance(event, CallStart)
            event = replace(event, index=self._calls - 1)
        self._reasoned |= isinstance(event, Reasoning)
        self._answered |= isinstance(event, Text | Refusal)
        self._out.append(event)

    def end(
        self, ending: Ending, error: RequestError | None = None, *, empty: bool = False
    ) -> None:
        """Close the turn. `empty` says that it has no tokens at all."""
        if self.ended:
            return
        splitter = self.splitter
        if splitter:
            by_model = ending.cause in (Cause.END_OF_TURN, Cause.STOP_TOKEN)
            self._route(splitter.close(cut=not by_model))
        self._flush_gate()
        if self._gate and self._gate.matched is not None:
            ending, error = Ending(Cause.STOP_SEQUENCE, self._gate.matched), None
        elif splitter and splitter.broken and not error:
            ending = Ending(Cause.ERROR)
            error = RequestError("the model wrote a malformed tool call", status=502)
        closed = splitter.reasoning_closed if splitter else None
        if closed is None and self._reasoned:
            closed = bool(self._answered or self._calls or ending.cause is Cause.STOP_SEQUENCE)
        ending = replace(
            ending,
            reasoning_closed=closed,
            empty_because=None if empty else self._why_empty(ending.cause, closed),
            unenforced=ending.unenforced or self.unenforced,
        )
        self.ended = True
        self._out.append(End(self.choice, ending, error))

    @property
    def _stopped(self) -> bool:
        return self._gate is not None and self._gate.matched is not None

    def _why_empty(self, cause: Cause, closed: bool | None) -> EmptyBecause | None:
        if self._answered or self._calls or not (cause.finished or cause.at_limit):
            return None
        if cause is Cause.STOP_SEQUENCE:
            return EmptyBecause.STOP_AT_ANSWER_START
        if self.splitter and self.splitter.cut_before_name:
            return EmptyBecause.CALL_CUT_BEFORE_NAME
        if closed is not None and cause.at_limit:
            return EmptyBecause.REASONING_HIT_LIMIT
        if closed is False:
            return EmptyBecause.REASONING_NEVER_CLOSED
        return EmptyBecause.CONTROL_TOKENS_ONLY

    def _route(self, pieces: list[Span]) -> None:
        for kind, text, start in _joined(pieces):
            if kind is SpanKind.NAME:
                self._flush_gate()  # A stop cannot reach across a call.
            if self._stopped:
                return
            if kind is SpanKind.ANSWER:
                self._answer(text, start)
                continue
            if self.alignment and (self._shows_reasoning or kind is not SpanKind.REASONING):
                self._logprobs(self.alignment.shown(start, start + len(text)))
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
        self._show(self._gate.push(text, armed=self.armed) if self._gate else text)

    def _flush_gate(self) -> None:
        if self._gate:
            self._show(self._gate.flush())

    def _show(self, text: str) -> None:
        if text:
            if self.alignment:
                self._logprobs(self.alignment.released(len(text)))
            self._answered = True
            self._out.append(Text(self.choice, text))

    def _logprobs(self, entries: list[TokenLogprob]) -> None:
        if entries:
            self._out.append(Logprobs(self.choice, tuple(entries)))
