"""What one choice may write next: grammars, the thinking budget, and forbidden calls.

The guide reads the same phase that labels the text, so a grammar binds the answer and nothing else.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from llguidance import LLMatcher

from lastword.core.errors import RequestError
from lastword.core.limits import TOOL_NAME
from lastword.core.splitter import Phase
from lastword.core.token_turn import TokenTurn, Vocabulary
from lastword.engine.grammar import steering

_MAX_SEPARATORS = 2
REFUEL_EVERY = 16
"""Tokens between masks that nobody needs. llguidance renews its lexer's budget only with a mask."""
_TAIL = 64
"""Bytes of context that are enough to see a marker being spelled out."""


@dataclass(frozen=True)
class Rules:
    """What a request's choices share. Its matchers are only ever copied."""

    vocabulary: Vocabulary
    answer: LLMatcher | None
    """Binds the whole answer."""
    calls: LLMatcher | None
    """Binds a call that the model began by itself, from its name on."""
    after_numbers: int | None
    """If the grammar is one of JSON, a bit for each token that cannot go on with a number."""
    is_exact: bool
    """Some part is strict, or is no schema. Any other grammar is dropped if it becomes too costly."""
    encode: Callable[[str], list[int]]
    opening: list[int]
    closing: list[int]
    budget: int | None
    forbidden: list[bytes]
    unenforced: tuple[str, ...]


class Guide:
    def __init__(self, rules: Rules, turn: TokenTurn) -> None:
        self.forced: deque[int] = deque()
        """The tokens that come next, whatever the logits say."""
        self._rules = rules
        self._turn = turn
        self._splitter = turn.turn.splitter
        self._waiting = rules.answer.deep_copy() if rules.answer else None
        self._active: LLMatcher | None = None
        self._phase = turn.phase
        self._calls = self._thought = self._separators = 0
        self._tail = b""
        turn.turn.unenforced = rules.unenforced
        if self._phase is Phase.ANSWER:
            self._bind()
        self._look_ahead()

    def permits(self, token: int) -> bool:
        rules, phase = self._rules, self._turn.phase
        piece = rules.vocabulary.pieces[token]
        if self._active:
            return _accepts(self._active, token)
        if self._waiting:
            if phase is Phase.REASONING:
                return token not in rules.vocabulary.eos and not self._overshoots(piece)
            return self._precedes_answer(token) or _accepts(self._waiting, token)
        if phase is not Phase.REASONING and any(
            text in self._tail[1 - len(text) :] + piece for text in rules.forbidden
        ):
            return False
        if phase is Phase.CALL and not TOOL_NAME.match(piece.decode(errors="replace")):
            matcher = self._after_name()
            return matcher is None or _accepts(matcher, token)
        return True

    def steer(self, refused: int) -> bool:
        """Force what a refused token meant, if that can be told. Returns whether it could."""
        matcher, rules = self._active, self._rules
        if not matcher or rules.after_numbers is None:
            return False

        def accepts(text: str) -> bool:
            tokens = rules.encode(text)
            return matcher.validate_tokens(tokens) == len(tokens)

        if text := steering.substitute(rules.vocabulary.pieces[refused], self._tail, accepts):
            self.forced.extend(rules.encode(text))
        return bool(text)

    def mask(self, refused: int) -> bytes | None:
        """For a second draw. Without one, the tokens that were refused are simply left out."""
        waiting = self._waiting if self._turn.phase is not Phase.REASONING else None
        matcher = self._active or waiting or self._after_name()
        mask = matcher.compute_bitmask() if matcher else None
        self.check()
        if not mask or (matcher and matcher.is_error()):
            return None
        rules = self._rules
        if rules.after_numbers and steering.ends_number(
            rules.vocabulary.pieces[refused], self._tail
        ):
            enders = int.from_bytes(mask, "little") & rules.after_numbers
            return enders.to_bytes(len(mask), "little") if enders else mask
        return mask

    def before(self, token: int) -> None:
        """A token is about to be written."""
        self._phase = self._turn.phase
        if self.forced:
            self.forced.popleft()
            if not self._active:
                return
        if self._waiting and self._phase is not Phase.REASONING:
            if not self._precedes_answer(token):
                self._bind()
            elif self._phase is Phase.OPENING:
                self._open(token)
            else:
                self._separators += len(self._rules.vocabulary.pieces[token])
        if self._active:
            if self._turn.count % REFUEL_EVERY == REFUEL_EVERY - 1:
                self._active.compute_bitmask()
            self._active.consume_token(token)
            self.check()

    def after(self, token: int) -> bool:
        """A token has been written. Returns whether the turn is complete."""
        splitter = self._splitter
        self._tail = (self._tail + self._rules.vocabulary.pieces[token])[-_TAIL:]
        self._thought += self._phase is Phase.REASONING
        if splitter and splitter.reader and self._rules.calls:
            reader = splitter.reader
            if splitter.calls > self._calls and not self._active and not reader.whole:
                self._bind_call(token)
            self._calls = splitter.calls
            if self._active and self._active.is_stopped():
                self._active = None
            one_is_all = not splitter.layout.parallel_calls
            if one_is_all and self._calls and reader.whole and not self._active:
                return True
        elif self._active and self._active.is_stopped():
            return True
        if self._waiting and self._phase is Phase.OPENING and self._turn.phase is Phase.REASONING:
            self._waiting.reset()
        closed = self._phase is Phase.REASONING and self._turn.phase is not Phase.REASONING
        if closed and self.forced:
            self._separators = _MAX_SEPARATORS
        self._look_ahead()
        return False

    def check(self) -> None:
        if not (self._active and self._active.is_error()):
            return
        if self._rules.is_exact:
            reason = self._active.get_error().partition("\n")[0]
            raise RequestError(f"the grammar cannot go on: {reason}", status=422)
        self._active = None
        self.forced.clear()
        self._turn.turn.unenforced += ("$schema",)

    def _look_ahead(self) -> None:
        if self.forced:
            return
        budget = self._rules.budget
        if self._turn.phase is Phase.REASONING and budget is not None and self._thought >= budget:
            self.forced.extend(self._rules.closing)
        elif self._active:
            self.forced.extend(self._active.compute_ff_tokens())
            self.check()

    def _open(self, token: int) -> None:
        """A spelled-out opener may start as the answer would. Once it cannot, it is finished."""
        assert self._waiting
        if not self._waiting.try_consume_tokens([token]):
            self.forced.extend(self._rules.opening[self._turn.count + 1 :])

    def _bind(self) -> None:
        self._active, self._waiting = self._waiting, None
        if self._splitter:
            self._splitter.bound = True

    def _precedes_answer(self, token: int) -> bool:
        """Whether a token opens reasoning, or only separates it from the answer."""
        if self._turn.phase is Phase.OPENING:
            return [token] == self._rules.opening[self._turn.count :][:1]
        piece = self._rules.vocabulary.pieces[token]
        return not piece.strip(b"\n") and 0 < len(piece) <= _MAX_SEPARATORS - self._separators

    def _overshoots(self, piece: bytes) -> bool:
        """Whether a token finishes a spelled-out closer and runs on, unchecked, into the answer."""
        layout = self._splitter.layout if self._splitter else None
        if not layout or not layout.reasoning or layout.reasoning.closer in layout.token_markers:
            return False
        return bool(
            (self._tail + piece).partition(layout.reasoning.closer.encode())[2].strip(b"\n")
        )

    def _after_name(self) -> LLMatcher | None:
        """If the model has just spelled an offered tool's name, the grammar from there."""
        reader = self._splitter.reader if self._splitter else None
        if self._turn.phase is not Phase.CALL or not reader or reader.arguments_first:
            return None
        name = reader.partial_name
        return self._call_grammar(name) if name and name in reader.tools else None

    def _call_grammar(self, name: str) -> LLMatcher | None:
        if not self._rules.calls:
            return None
        matcher = self._rules.calls.deep_copy()
        matcher.consume_tokens(self._rules.encode(name))
        return matcher

    def _bind_call(self, token: int) -> None:
        """The call was announced within this token, so the grammar catches up with its rest."""
        assert self._splitter and self._splitter.reader and self._splitter.reader.tool
        reader = self._splitter.reader
        rest = self._splitter.cursor.since(reader.name_end)
        whole_token = rest.encode() == self._rules.vocabulary.pieces[token]
        self._active = self._call_grammar(self._splitter.reader.tool.name)
        if self._active:
            self._active.consume_tokens([token] if whole_token else self._rules.encode(rest))
            self.check()


def _accepts(matcher: LLMatcher, token: int) -> bool:
    return matcher.validate_tokens([token]) == 1
