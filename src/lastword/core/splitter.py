"""Splitting a model's raw text into reasoning, answer and calls, as it arrives.

The parser is one generator, `_turn`, which reads as if it had the whole text and is suspended
whenever the cursor needs more. So these always hold:

- The spans do not depend on how the text was cut into pieces.
- A span is never taken back. Text that may yet prove to be a marker, or the start of a call, waits.
- No text is lost, apart from markers and the newlines around them. What looked like a call and was
  none is given back as the text that it was.

For example, pushing `<think>Hm.</th` gives the reasoning `Hm.`, and holds `</th`. Then `ink>Yes`
gives the answer `Yes`, while `ree` would have given the reasoning `</three`.
"""

from lastword.core.arguments import MalformedError
from lastword.core.calls import CallReader
from lastword.core.cursor import NEWLINES, SPACE, Cursor, Parser, Sink
from lastword.core.markup import Markup
from lastword.core.spans import Span, SpanKind
from lastword.core.states import (
    TRANSITIONS,
    AtStart,
    CutBeforeName,
    InAnswer,
    InArguments,
    InName,
    InReasoning,
    Malformed,
    State,
)
from lastword.core.syntax import CallSyntax, ReasoningSyntax


class Splitter:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._cursor = Cursor(markup.token_markers)
        self._state: State = AtStart()
        self._has_reasoned = False
        self._calls = 0
        self._is_from_grammar = False
        self._was_cut = False
        self._spans: list[Span] = []
        self._parser = self._turn()
        next(self._parser, None)

    @property
    def state(self) -> State:
        return self._state

    @property
    def calls(self) -> int:
        """How many have been announced."""
        return self._calls

    @property
    def reasoning_closed(self) -> bool | None:
        """None if the turn has no reasoning block."""
        return not isinstance(self._state, InReasoning) if self._has_reasoned else None

    def text_since(self, position: int) -> str:
        return self._cursor.since(position)

    def push(self, text: str, *, token: bool = False, from_grammar: bool = False) -> list[Span]:
        """`token` says that the text is one marker token, and `from_grammar` that a grammar chose it."""
        self._cursor.push(text, token=token)
        self._is_from_grammar = from_grammar
        return self._resume()

    def close(self, *, cut: bool) -> list[Span]:
        """`cut` says that the model was stopped, and did not end the text itself."""
        self._cursor.close()
        self._was_cut = cut
        return self._resume()

    def _resume(self) -> list[Span]:
        next(self._parser, None)
        spans, self._spans = self._spans, []
        return spans

    def _enter(self, state: State) -> None:
        assert type(state) in TRANSITIONS[type(self._state)], (self._state, state)
        self._state = state

    def _emit(self, span: Span) -> None:
        if span.kind is SpanKind.NAME:
            self._calls += 1
        self._spans.append(span)

    def _emit_reasoning(self, text: str, start: int) -> None:
        self._spans.append(Span(SpanKind.REASONING, text, start))

    def _emit_answer(self, text: str, start: int) -> None:
        self._spans.append(Span(SpanKind.ANSWER, text, start))

    def _turn(self) -> Parser[None]:
        cursor, markup = self._cursor, self._markup
        reasoning = markup.reasoning
        if reasoning and (markup.starts_open or (yield from self._opens_reasoning(reasoning))):
            self._enter(InReasoning())
            self._has_reasoned = True
            if not (yield from self._reasoning(reasoning)):
                return
        self._enter(InAnswer())
        if self._has_reasoned:
            # Newlines only separate the closer from the answer, unless a grammar asked for them.
            while (yield from cursor.peek()) == "\n" and not self._is_from_grammar:
                cursor.take(1)
        if markup.calls and markup.tools:
            yield from self._answer_with_calls(markup.calls)
        if isinstance(self._state, InAnswer):
            yield from cursor.until((), self._emit_answer)

    def _opens_reasoning(self, reasoning: ReasoningSyntax) -> Parser[bool]:
        yield from self._cursor.skip(NEWLINES)
        if (yield from self._cursor.accept_marker(reasoning.opener)):
            return True
        self._cursor.rewind(0)
        return False

    def _reasoning(self, reasoning: ReasoningSyntax) -> Parser[bool]:
        """Read the block, and return whether it was closed."""
        cursor = self._cursor
        calls = self._markup.calls if self._markup.tools else None
        markers = (reasoning.closer, calls.opener) if calls else (reasoning.closer,)
        yield from cursor.skip(NEWLINES)
        while marker := (yield from cursor.until(markers, self._emit_reasoning)):
            if marker == reasoning.closer or not calls:
                return True
            opener_start, opener_end = cursor.marker_start, cursor.position
            drafted = yield from self._drafted_calls(calls, reasoning.closer)
            if drafted and self._may_count(drafted):
                for span in drafted:
                    self._emit(span)
                return False
            self._give_back(opener_start, opener_end, self._emit_reasoning)
        return False

    def _drafted_calls(self, syntax: CallSyntax, closer: str) -> Parser[list[Span] | None]:
        """Read calls inside reasoning, announcing nothing. None if they are not whole calls.

        The closer always closes the block, even from inside a string of such a call.
        """
        cursor, spans = self._cursor, list[Span]()
        reader = CallReader(cursor, syntax, self._markup.tools, spans.append, lambda _: None)

        def runs() -> Parser[None]:
            while True:
                yield from reader.run()
                yield from cursor.skip(SPACE)
                if not (yield from cursor.accept_marker(syntax.opener)):
                    return

        unsearched = cursor.position
        try:
            for _ in runs():  # Each time that the reader waits for text, look for the closer.
                is_closed, unsearched = cursor.has_marker_since(closer, unsearched)
                if is_closed:
                    return None
                yield
        except MalformedError:
            return None
        return spans

    def _may_count(self, drafted: list[Span]) -> bool:
        """Calls inside reasoning count only if the model ends its turn right after them.

        No grammar binds reasoning, so they cannot count where the request needs one.
        """
        markup = self._markup
        names = [span.text for span in drafted if span.kind is SpanKind.NAME]
        model_ended_turn = self._cursor.exhausted and not self._was_cut
        any_is_strict = any(tool.strict and tool.name in names for tool in markup.tools)
        too_many = len(names) > 1 and not markup.parallel_calls
        return model_ended_turn and not any_is_strict and not too_many

    def _answer_with_calls(self, syntax: CallSyntax) -> Parser[None]:
        cursor = self._cursor
        reader = CallReader(cursor, syntax, self._markup.tools, self._emit, self._enter)
        if syntax.bare:
            yield from self._run_of_calls(reader, cursor.position, has_opener=False)
        if self._markup.constrained and isinstance(self._state, InAnswer):
            # Under a grammar the reply is either calls or the constrained text, never a mixture.
            start = cursor.position
            has_opener = yield from cursor.accept_marker(syntax.opener)
            if not (has_opener and (yield from self._run_of_calls(reader, start))):
                return
        while isinstance(self._state, InAnswer):
            if not (yield from cursor.until((syntax.opener,), self._emit_answer)):
                return
            yield from self._run_of_calls(reader, cursor.marker_start)

    def _run_of_calls(
        self, reader: CallReader, opener_start: int, *, has_opener: bool = True
    ) -> Parser[bool]:
        """Read what follows an opener, and return whether any call was announced."""
        cursor = self._cursor
        opener_end, calls_before = cursor.position, self._calls
        try:
            yield from reader.run()
        except MalformedError:
            if self._calls > calls_before:
                self._after_announced_call_stopped()
            elif self._was_cut_before_name(has_opener=has_opener):
                self._enter(CutBeforeName())
            else:
                self._give_back(opener_start, opener_end, self._emit_answer)
                self._enter(InAnswer())
        else:
            self._enter(InAnswer())
        announced = self._calls > calls_before
        if announced and isinstance(self._state, InAnswer):
            yield from cursor.skip(NEWLINES)
        return announced

    def _after_announced_call_stopped(self) -> None:
        """Only a limit, or missing markup after whole arguments, excuses a run that is unfinished."""
        cursor = self._cursor
        text_went_wrong = not cursor.exhausted
        model_quit_in_arguments = isinstance(self._state, InArguments) and not self._was_cut
        if text_went_wrong or model_quit_in_arguments:
            self._enter(Malformed())
        else:
            cursor.skip_rest()  # It is the start of markup, which must not show as answer.
            self._enter(InAnswer())

    def _was_cut_before_name(self, *, has_opener: bool) -> bool:
        """Without an opener, text is taken for a call only once it has reached a name."""
        looks_like_a_call = has_opener or isinstance(self._state, InName)
        return self._cursor.exhausted and self._was_cut and looks_like_a_call

    def _give_back(self, opener_start: int, opener_end: int, sink: Sink) -> None:
        """An opener led to no call: it is text, and what follows it is read again."""
        self._cursor.rewind(opener_start)
        if opener_end > opener_start:
            sink(self._cursor.take(opener_end - opener_start), opener_start)
