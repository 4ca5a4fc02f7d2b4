"""What one choice may write next: grammars, the closing of reasoning, and forbidden calls.

The guide reads the same state that labels the text, and never changes it. So a grammar binds the
answer and nothing else. A grammar is in one of two roles:

- An *answer* grammar is *pending* during reasoning, and becomes *active* at the answer's first token.
- A *call* grammar leaves the model free until it names a tool, and is active for that one call.

For each token the sequence calls `permits` on its draw, then `before`, and once the token has gone
through the turn, `after`. While `forced` holds tokens, there is no draw.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from llguidance import LLMatcher

from lastword.core.errors import RequestError
from lastword.core.limits import TOOL_NAME
from lastword.core.markup import Markup
from lastword.core.states import (
    AfterArguments,
    AtStart,
    InAnswer,
    InArguments,
    InCall,
    InName,
    InReasoning,
)
from lastword.core.token_turn import Vocabulary
from lastword.core.turn import Turn
from lastword.engine.grammar import steering

REFUEL_EVERY = 16
"""Tokens between masks that nobody needs. llguidance renews its lexer's budget only with a mask."""
_MAX_SEPARATORS = 2
"""Newlines that may come between a reasoning block and a constrained answer."""
_TAIL = 64
"""Bytes of context that are enough to see a marker being spelled out."""


@dataclass(frozen=True)
class HeaderRules:
    """For a format with channels: the headers that a request allows, by their kind of message."""

    reasoning: str
    answer: tuple[str, ...]
    calls: tuple[str, ...]
    several_calls: bool
    is_bound: bool
    """The turn must give a call, or an answer under a grammar."""
    forbids_calls: bool
    matcher: Callable[[str, tuple[str, ...], bool], LLMatcher]
    """Takes what leads up to a header, the headers allowed, and whether the turn may end instead."""


@dataclass(frozen=True)
class Rules:
    """What a request's choices share. Its matchers are only ever copied."""

    vocabulary: Vocabulary
    markup: Markup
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
    """The tokens that open a reasoning block."""
    closing: list[int]
    budget: int | None
    """Tokens of reasoning after which `closing` is forced."""
    forbidden: list[bytes]
    """Text that would open a call, when no call is allowed."""
    unenforced: tuple[str, ...]
    headers: HeaderRules | None


class Guide:
    def __init__(self, rules: Rules, turn: Turn) -> None:
        self.forced: deque[int] = deque()
        """The tokens that come next, whatever the logits say."""
        self.unenforced = rules.unenforced
        self._rules = rules
        self._turn = turn
        self._pending = rules.answer.deep_copy() if rules.answer else None
        self._active: LLMatcher | None = None
        self._state_before = turn.state
        self._tokens = 0
        self._reasoning_tokens = 0
        self._separators = 0
        self._calls_seen = 0
        self._tail = b""
        self._begin()
        self._find_forced()

    @property
    def is_binding(self) -> bool:
        """Whether the grammar of the whole answer has taken over."""
        return self._rules.answer is not None and self._pending is None

    def copy_grammar(self) -> LLMatcher | None:
        """The one that binds the next token, if any does, for looking ahead."""
        return self._active and self._active.deep_copy()

    def permits(self, token: int) -> bool:
        vocabulary, state = self._rules.vocabulary, self._turn.state
        piece = vocabulary.pieces[token]
        if self._active:
            return _accepts(self._active, [token])
        if isinstance(state, InReasoning):
            evades_grammar = token in vocabulary.eos or self._runs_past_closer(piece)
            return not (self._pending and evades_grammar)
        if self._pending:
            return self._precedes_answer(token) or _accepts(self._pending, [token])
        if any(text in self._tail[1 - len(text) :] + piece for text in self._rules.forbidden):
            return False
        ends_name = isinstance(state, InCall) and not TOOL_NAME.match(
            piece.decode(errors="replace")
        )
        if ends_name and (matcher := self._grammar_after_name()):
            return _accepts(matcher, [token])
        return True

    def steer(self, refused: int) -> bool:
        """Force what a refused token meant, if that can be told. Returns whether it could."""
        matcher, rules = self._active, self._rules
        if not matcher or rules.after_numbers is None:
            return False
        text = steering.substitute(
            rules.vocabulary.pieces[refused],
            self._tail,
            lambda text: _accepts(matcher, rules.encode(text)),
        )
        if text:
            self.forced.extend(rules.encode(text))
        return bool(text)

    def mask(self, refused: int) -> bytes | None:
        """For drawing again. Without a mask, the tokens that were refused are simply left out."""
        rules = self._rules
        pending = None if isinstance(self._turn.state, InReasoning) else self._pending
        if not (matcher := self._active or pending or self._grammar_after_name()):
            return None
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            self.check()
            return None
        piece = rules.vocabulary.pieces[refused]
        if rules.after_numbers and steering.ends_number(piece, self._tail):
            enders = int.from_bytes(mask, "little") & rules.after_numbers
            return enders.to_bytes(len(mask), "little") if enders else mask
        return mask

    def before(self, token: int) -> None:
        """A token is about to be written."""
        self._state_before = state = self._turn.state
        if self.forced:
            self.forced.popleft()
        elif self._pending and not isinstance(state, InReasoning):
            if not self._precedes_answer(token):
                self._activate()
            elif isinstance(state, AtStart):
                self._follow_opener(self._pending, token)
            else:
                self._separators += len(self._rules.vocabulary.pieces[token])
        self._tokens += 1
        if self._active:
            if self._tokens % REFUEL_EVERY == 0:
                self._active.compute_bitmask()
            self._active.consume_token(token)
            self.check()

    def after(self, token: int) -> bool:
        """A token has been written. Returns whether the turn is complete."""
        self._tail = (self._tail + self._rules.vocabulary.pieces[token])[-_TAIL:]
        is_complete = self._follow(token)
        if not is_complete:
            self._follow_reasoning()
            self._find_forced()
        return is_complete

    def check(self) -> None:
        """Deal with a grammar that has run out of its budget, if it has."""
        if not (self._active and self._active.is_error()):
            return
        if self._rules.is_exact:
            reason = self._active.get_error().partition("\n")[0]
            raise RequestError(f"the grammar cannot go on: {reason}", status=422)
        self._active = None
        self.forced.clear()
        self.unenforced += ("$schema",)

    def _begin(self) -> None:
        if isinstance(self._turn.state, InAnswer):
            self._activate()

    def _follow(self, token: int) -> bool:
        """Bind what a token has begun. Returns whether the turn is complete."""
        if self._rules.calls:
            return self._follow_calls(token)
        return self._active is not None and self._active.is_stopped()

    def _activate(self) -> None:
        self._active, self._pending = self._pending, None

    @property
    def _must_stop_reasoning(self) -> bool:
        budget = self._rules.budget
        is_over_budget = budget is not None and self._reasoning_tokens >= budget
        return is_over_budget or self._turn.reasoning_looped

    def _find_forced(self) -> None:
        if self.forced:
            return
        if self._must_stop_reasoning and isinstance(self._turn.state, InReasoning):
            self.forced.extend(self._rules.closing)
        elif self._active:
            self.forced.extend(self._active.compute_ff_tokens())
            self.check()

    def _follow_reasoning(self) -> None:
        was_reasoning = isinstance(self._state_before, InReasoning)
        is_reasoning = isinstance(self._turn.state, InReasoning)
        if was_reasoning:
            self._reasoning_tokens += 1
        if self._pending and is_reasoning and not was_reasoning:
            self._pending.reset()  # It had taken the start of the opener for the start of the answer.
        if was_reasoning and not is_reasoning and self.forced:
            self._separators = _MAX_SEPARATORS  # The forced closing brings its own newlines.

    def _follow_opener(self, pending: LLMatcher, token: int) -> None:
        """A spelled-out opener may start as the answer would. Once it cannot, its rest is forced."""
        if not pending.try_consume_tokens([token]):
            self.forced.extend(self._rules.opening[self._tokens + 1 :])

    def _precedes_answer(self, token: int) -> bool:
        """Whether a token opens reasoning, or only separates it from the answer."""
        if isinstance(self._turn.state, AtStart):
            return self._rules.opening[self._tokens : self._tokens + 1] == [token]
        piece = self._rules.vocabulary.pieces[token]
        is_newlines = bool(piece) and not piece.strip(b"\n")
        return is_newlines and self._separators + len(piece) <= _MAX_SEPARATORS

    def _runs_past_closer(self, piece: bytes) -> bool:
        """Whether a token finishes a spelled-out closer and runs on, unchecked, into the answer."""
        markup = self._rules.markup
        if not markup.reasoning or markup.reasoning.closer in markup.token_markers:
            return False
        _, _, beyond = (self._tail + piece).partition(markup.reasoning.closer.encode())
        return bool(beyond.strip(b"\n"))

    def _follow_calls(self, token: int) -> bool:
        """Bind a call once it is announced. Returns whether the one call allowed is now whole."""
        state = self._turn.state
        is_new_call = self._turn.calls > self._calls_seen
        self._calls_seen = self._turn.calls
        if is_new_call and not self._active and isinstance(state, InArguments):
            self._bind_call(state, token)
        if self._active and self._active.is_stopped():
            self._active = None
        is_between_calls = not self._active and isinstance(state, AfterArguments | InAnswer)
        return not self._rules.markup.parallel_calls and self._calls_seen > 0 and is_between_calls

    def _bind_call(self, state: InArguments, token: int) -> None:
        """The call was announced within this token, so the grammar catches up with its rest."""
        rest = self._turn.text_since(state.name_end)
        is_whole_token = rest.encode() == self._rules.vocabulary.pieces[token]
        self._active = self._call_grammar(state.name)
        if self._active:
            self._active.consume_tokens([token] if is_whole_token else self._rules.encode(rest))
            self.check()

    def _grammar_after_name(self) -> LLMatcher | None:
        """If the model has just spelled an offered tool's name, the grammar from there."""
        state = self._turn.state
        if not isinstance(state, InName) or state.has_arguments:
            return None
        is_offered = any(tool.name == state.so_far for tool in self._rules.markup.tools)
        return self._call_grammar(state.so_far) if is_offered else None

    def _call_grammar(self, name: str) -> LLMatcher | None:
        if not self._rules.calls:
            return None
        matcher = self._rules.calls.deep_copy()
        matcher.consume_tokens(self._rules.encode(name))
        return matcher


def _accepts(matcher: LLMatcher, tokens: list[int]) -> bool:
    return matcher.validate_tokens(tokens) == len(tokens)
