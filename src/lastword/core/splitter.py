"""Splitting a model's raw text into reasoning, answer and calls, as it arrives.

The parser is one generator, which reads as if it had the whole text and is suspended whenever the
cursor needs more: `_messages` for a format with channels, and `_turn` for any other.
So these always hold:

- The spans do not depend on how the text was cut into pieces.
- A span is never taken back. Text that may yet prove to be a marker, or the start of a call, waits.
- No text is lost, apart from markers and the newlines around them. What looked like a call and was
  none is given back as the text that it was.

For example, pushing `<think>Hm.</th` gives the reasoning `Hm.`, and holds `</th`. Then `ink>Yes`
gives the answer `Yes`, while `ree` would have given the reasoning `</three`.
"""

from lastword.core.calls import CallReader
from lastword.core.cursor import NEWLINES, SPACE, Cursor, Parser, Sink
from lastword.core.headers import HeaderReader, Unfinished
from lastword.core.markup import Markup
from lastword.core.request import Tool
from lastword.core.scanning import MalformedError
from lastword.core.spans import Span, SpanKind
from lastword.core.states import (
    TRANSITIONS,
    AtStart,
    CutBeforeName,
    InAnswer,
    InArguments,
    InHeader,
    InName,
    InReasoning,
    Malformed,
    State,
)
from lastword.core.syntax import CallSyntax, Channels, ReasoningSyntax


class Splitter:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._cursor = Cursor(markup.token_markers)
        self._state: State = AtStart()
        self._reasoning_start: int | None = None
        self._calls = 0
        self._is_from_grammar = False
        self._was_cut = False
        self._spans: list[Span] = []
        self._parser = self._messages(markup.channels) if markup.channels else self._turn()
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
        return None if self._reasoning_start is None else not isinstance(self._state, InReasoning)

    def has_reasoned_by(self, position: int) -> bool:
        return self._reasoning_start is not None and self._reasoning_start <= position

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
        if isinstance(state, InReasoning) and self._reasoning_start is None:
            self._reasoning_start = self._cursor.position

    def _emit(self, span: Span) -> None:
        if span.kind is SpanKind.NAME:
            self._calls += 1
        self._spans.append(span)

    def _emit_reasoning(self, text: str, start: int) -> None:
        self._spans.append(Span(SpanKind.REASONING, text, start))

    def _emit_answer(self, text: str, start: int) -> None:
        self._spans.append(Span(SpanKind.ANSWER, text, start))

    def _messages(self, channels: Channels) -> Parser[None]:
        cursor, markup = self._cursor, self._markup
        headers, lead = HeaderReader(cursor, markup, channels), ""
        said: set[SpanKind] = set()
        kind: SpanKind | Tool | Unfinished | None = None
        if markup.starts_open or markup.starts_in_answer:
            kind = SpanKind.REASONING if markup.starts_open else SpanKind.ANSWER
        while True:
            if isinstance(kind, SpanKind):
                if not (end := (yield from self._message_text(kind, channels, said))):
                    return
                lead = "" if end == channels.start else channels.start
            elif isinstance(kind, Tool):
                if not (yield from self._message_calls(kind)):
                    return
                lead = channels.separator
            self._enter(InHeader(lead))
            if kind:
                yield from headers.skip_end()
            header = yield from headers.read()
            kind = headers.meaning(header, is_first=not kind, was_cut=self._was_cut)
            if isinstance(kind, Unfinished):
                if kind.is_of_call and self._was_cut:
                    self._enter(CutBeforeName())
                return

    def _message_text(self, kind: SpanKind, channels: Channels, said: set[SpanKind]) -> Parser[str]:
        """Read to the message's end, and return that. A newline parts two messages of one kind."""
        self._enter(InReasoning() if kind is SpanKind.REASONING else InAnswer())
        is_bound = kind is SpanKind.ANSWER and self._markup.constrained
        needs_newline = kind in said

        def sink(text: str, start: int) -> None:
            nonlocal needs_newline
            if needs_newline:
                self._emit(Span(kind, "\n", start - 1))
                needs_newline = False
            said.add(kind)
            self._emit(Span(kind, text, start))

        # A grammar cannot write a marker token, and what it spells out is text.
        ends = (*channels.ends, channels.start)
        return self._cursor.until(() if is_bound and self._markup.token_markers else ends, sink)

    def _message_calls(self, tool: Tool) -> Parser[bool]:
        """Read a message to a tool, and return whether the turn can go on."""
        markup = self._markup
        assert markup.calls
        reader = CallReader(self._cursor, markup.calls, markup.tools, self._emit, self._enter)
        try:
            yield from reader.message(tool)
        except MalformedError:
            self._after_announced_call_stopped()
            return False
        return True

    def _turn(self) -> Parser[None]:
        cursor, markup = self._cursor, self._markup
        reasoning = None if markup.starts_in_answer else markup.reasoning
        if reasoning and (markup.starts_open or (yield from self._opens(reasoning.opener))):
            if not (yield from self._block(reasoning)):
                return
        else:
            self._enter(InAnswer())
        yield from self._answer()
        if isinstance(self._state, InAnswer):
            yield from cursor.until((), self._emit_answer)

    def _opens(self, opener: str) -> Parser[bool]:
        """Take an opener and the newlines before it, or else nothing."""
        cursor, start = self._cursor, self._cursor.position
        yield from cursor.skip(NEWLINES)
        if (yield from cursor.accept_marker(opener)):
            return True
        cursor.rewind(start)
        return False

    def _block(self, reasoning: ReasoningSyntax) -> Parser[bool]:
        """Read reasoning up to the answer, and return whether it got there."""
        self._enter(InReasoning())
        if not (yield from self._reasoning(reasoning)):
            return False
        self._enter(InAnswer())
        yield from self._skip_separator()
        return True

    def _skip_separator(self) -> Parser[None]:
        """Newlines only separate a marker from the answer, unless a grammar asked for them."""
        while (yield from self._cursor.peek()) == "\n" and not self._is_from_grammar:
            self._cursor.take(1)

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

    def _answer(self) -> Parser[None]:
        """Read for as long as markup can come. Whatever is left is plain text."""
        cursor, markup = self._cursor, self._markup
        closers = yield from self._open_wrapper()
        syntax = markup.calls if markup.tools else None
        reader = syntax and CallReader(cursor, syntax, markup.tools, self._emit, self._enter)
        if syntax and reader and syntax.bare:
            yield from self._run_of_calls(reader, cursor.position, has_opener=False)
        if markup.constrained and isinstance(self._state, InAnswer):
            # Under a grammar the reply is either calls or the constrained text, never a mixture.
            start = cursor.position
            has_opener = syntax and (yield from cursor.accept_marker(syntax.opener))
            if not (reader and has_opener and (yield from self._run_of_calls(reader, start))):
                return
        recurring = markup.reasoning if markup.reasoning and markup.reasoning.recurs else None
        markers = (*(each.opener for each in (syntax, recurring) if each), *closers)
        while isinstance(self._state, InAnswer):
            if not (marker := (yield from cursor.until(markers, self._emit_answer))):
                return
            if marker in closers:
                yield from self._close_wrapper(syntax)
            elif recurring and marker == recurring.opener:
                yield from self._block(recurring)
            elif reader:
                yield from self._run_of_calls(reader, cursor.marker_start)

    def _open_wrapper(self) -> Parser[tuple[str, ...]]:
        """Take the opener of the answer's wrapper, and return the closers to look for."""
        markup, wrapper = self._markup, self._markup.wrapper
        has_reasoned = self._reasoning_start is not None
        if not wrapper or (wrapper.is_prompted and not (has_reasoned or markup.constrained)):
            return ()
        if (yield from self._opens(wrapper.opener)):
            yield from self._skip_separator()
        return wrapper.closers

    def _close_wrapper(self, syntax: CallSyntax | None) -> Parser[None]:
        cursor, wrapper = self._cursor, self._markup.wrapper
        start, end = cursor.marker_start, cursor.position
        yield from cursor.skip(SPACE)
        if not (wrapper and wrapper.is_prompted and (yield from cursor.peek())):
            return
        following = cursor.position
        if syntax and (yield from cursor.accept_marker(syntax.opener)):
            cursor.rewind(following)
        else:
            self._give_back(start, end, self._emit_answer)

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
        """A marker proved to be none: it is text, and what follows it is read again."""
        self._cursor.rewind(opener_start)
        if opener_end > opener_start:
            sink(self._cursor.take(opener_end - opener_start), opener_start)
