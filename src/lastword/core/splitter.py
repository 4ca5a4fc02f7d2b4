"""Splitting a model's raw text into reasoning, answer and calls."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from lastword.core.arguments import MalformedError, expect
from lastword.core.calls import CallReader, Span, SpanKind
from lastword.core.cursor import NEWLINES, SPACE, Cursor, Parser
from lastword.core.request import Tool
from lastword.core.syntax import CallSyntax, ReasoningSyntax


class Phase(Enum):
    OPENING = auto()
    """Nothing has been said, and the model may open a reasoning block."""
    REASONING = auto()
    ANSWER = auto()
    CALL = auto()


@dataclass(frozen=True)
class Markup:
    """What one turn can hold."""

    reasoning: ReasoningSyntax | None = None
    """None if the turn cannot reason, as when the prompt has closed the block."""
    starts_open: bool = False
    calls: CallSyntax | None = None
    tools: Sequence[Tool] = ()
    parallel_calls: bool = True
    constrained: bool = False
    """The answer follows a grammar, so a marker inside it is text."""
    token_markers: Collection[str] = ()
    leading_space: bool = False
    """The tokenizer starts every text with a space of its own, so the turn's first is not real."""


class Splitter:
    def __init__(self, layout: Markup) -> None:
        self.layout = layout
        self.cursor = Cursor(layout.token_markers)
        self.reader = None
        if layout.calls and layout.tools:
            self.reader = CallReader(self.cursor, layout.calls, layout.tools)
        self.phase = Phase.ANSWER
        self.reasoning_closed: bool | None = None
        self.bound = False
        """Set by the engine once a grammar has taken over: newlines are then its own."""
        self.calls = 0
        self.cut_before_name = False
        self.broken = False
        """An announced call went bad. Nothing more is read."""
        self._cut = False
        self._pieces: list[Span] = []
        self._parser = self._turn()
        next(self._parser, None)

    def push(self, text: str, *, token: bool = False) -> list[Span]:
        self.cursor.push(text, token=token)
        return self._resume()

    def close(self, *, cut: bool) -> list[Span]:
        """`cut` says that the model was stopped, and did not end the text itself."""
        self.cursor.ended, self._cut = True, cut
        return self._resume()

    def _resume(self) -> list[Span]:
        next(self._parser, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def _reason(self, text: str, start: int) -> None:
        self._pieces.append(Span(SpanKind.REASONING, text, start))

    def _answer(self, text: str, start: int) -> None:
        self._pieces.append(Span(SpanKind.ANSWER, text, start))

    def _announce(self, piece: Span) -> None:
        self.calls += piece.kind is SpanKind.NAME
        self._pieces.append(piece)

    def _turn(self) -> Parser[None]:
        cursor, reasoning = self.cursor, self.layout.reasoning
        if reasoning and (self.layout.starts_open or (yield from self._opens(reasoning))):
            self.phase, self.reasoning_closed = Phase.REASONING, False
            if not (yield from self._reasoning(reasoning)):
                return
            self.phase, self.reasoning_closed = Phase.ANSWER, True
            while (yield from cursor.peek()) == "\n" and not self.bound:
                cursor.take(1)
        self.phase = Phase.ANSWER
        if self.reader:
            yield from self._answer_and_calls(self.reader)
        if not self.broken:
            yield from cursor.until((), self._answer)

    def _opens(self, reasoning: ReasoningSyntax) -> Parser[bool]:
        self.phase = Phase.OPENING
        yield from self.cursor.skip(NEWLINES)
        if (yield from self.cursor.accept_marker(reasoning.opener)):
            return True
        self.cursor.rewind(0)
        return False

    def _reasoning(self, reasoning: ReasoningSyntax) -> Parser[bool]:
        """Read the block, and return whether it was closed."""
        cursor, reader = self.cursor, self.reader
        markers = (reasoning.closer, reader.syntax.opener) if reader else (reasoning.closer,)
        yield from cursor.skip(NEWLINES)
        while marker := (yield from cursor.until(markers, self._reason)):
            if marker == reasoning.closer or not reader:
                return True
            gap, body = cursor.gap, cursor.position
            if (yield from self._calls_that_end_reasoning(reader, reasoning.closer)):
                return False
            self._give_back(gap, body, self._reason)
        return False

    def _calls_that_end_reasoning(self, reader: CallReader, closer: str) -> Parser[bool]:
        """Calls inside reasoning count only if they are whole, and the model then ends its turn.

        The closer always closes the block, even from inside a string of such a call.
        """
        cursor, pieces = self.cursor, list[Span]()

        def calls() -> Parser[None]:
            while True:
                yield from self._run(reader, pieces.append)
                yield from cursor.skip(SPACE)
                if not (yield from cursor.accept_marker(reader.syntax.opener)):
                    return

        unseen = cursor.position
        try:
            for _ in calls():
                closed, unseen = cursor.has_since(closer, unseen)
                if closed:
                    return False
                yield
        except MalformedError:
            return False
        finally:
            reader.tool = reader.partial_name = None
        names = [piece.text for piece in pieces if piece.kind is SpanKind.NAME]
        # No grammar binds reasoning, so a call from there cannot be promised to keep these rules.
        unbound = any(reader.tools[name].strict for name in names)
        too_many = len(names) > 1 and not self.layout.parallel_calls
        if not self.cursor.exhausted or self._cut or unbound or too_many:
            return False
        for piece in pieces:
            self._announce(piece)
        return True

    def _answer_and_calls(self, reader: CallReader) -> Parser[None]:
        cursor, opener = self.cursor, reader.syntax.opener
        if reader.syntax.bare:
            yield from self._calls(reader, cursor.position, marked=False)
        if self.layout.constrained:
            start = cursor.position
            if not (yield from cursor.accept_marker(opener)):
                return
            if not (yield from self._calls(reader, start)):
                return
        while not self.broken and (yield from cursor.until((opener,), self._answer)):
            yield from self._calls(reader, cursor.gap)

    def _calls(self, reader: CallReader, gap: int, *, marked: bool = True) -> Parser[bool]:
        """Read what follows an opener, and return whether it was a call."""
        cursor, body, before = self.cursor, self.cursor.position, self.calls
        self.phase = Phase.CALL
        try:
            yield from self._run(reader, self._announce)
        except MalformedError:
            ran_out = cursor.exhausted
            if reader.tool or self.calls > before:
                self.broken = not ran_out or not (self._cut or reader.whole or not reader.tool)
            elif ran_out and self._cut and (marked or reader.partial_name is not None):
                self.cut_before_name = True
            else:
                self._give_back(gap, body, self._answer)
            if ran_out and (self.calls > before or self.cut_before_name):
                cursor.take(len(cursor.since(cursor.position)))
        self.phase, reader.tool, reader.partial_name = Phase.ANSWER, None, None
        if self.calls > before:
            yield from cursor.skip(NEWLINES)
        return self.calls > before

    def _run(self, reader: CallReader, emit: Callable[[Span], None]) -> Parser[None]:
        cursor, syntax = self.cursor, reader.syntax
        yield from expect(cursor, syntax.head)
        yield from reader.read(emit)
        if syntax.between.endswith(syntax.opener):
            return  # The next call, if any, is a run of its own.
        while not (syntax.closer and (yield from cursor.accept(syntax.closer))):
            if syntax.closer:
                yield from expect(cursor, syntax.between)
            elif (yield from cursor.accept(syntax.between + "{")):
                cursor.rewind(cursor.position - 1)
            elif cursor.exhausted:
                raise MalformedError
            else:
                return
            yield from reader.read(emit)

    def _give_back(self, gap: int, body: int, sink: Callable[[str, int], None]) -> None:
        """An opener led to no call: it is text, and what follows it is read again."""
        self.cursor.rewind(gap)
        if body > gap:
            sink(self.cursor.take(body - gap), gap)
