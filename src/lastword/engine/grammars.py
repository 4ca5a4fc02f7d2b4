"""Compiling a request's constraints. This runs in a worker thread, and its results are cached."""

import re
import threading
from collections.abc import Callable
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lastword.core.errors import RequestError
from lastword.core.request import Request, ToolChoice
from lastword.core.split import Layout
from lastword.core.syntax import CallSyntax
from lastword.core.tokens import Vocabulary
from lastword.engine import schemas
from lastword.engine.guide import Rules
from lastword.engine.lark import GrammarWriter
from lastword.engine.tokenizer import Tokenizer

EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}
"""Thinking tokens. Higher levels have no budget."""

_REHEARSAL = 24
_LIMITS = LLParserLimits(verbose_errors=False)


class _Spelling:
    """The vocabulary as llguidance wants it. Text never becomes a special token or a marker."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        reserved = {*vocabulary.special, *vocabulary.markers, *vocabulary.eos}
        self.tokens = [piece or b"<unused>" for piece in vocabulary.pieces]
        self.special_token_ids = [*reserved, *(i for i, p in enumerate(vocabulary.pieces) if not p)]
        self.eos_token_id = min(vocabulary.eos, default=0)
        self._tokenizer = tokenizer
        self._reserved = reserved

    def __call__(self, data: bytes) -> list[int]:
        tokens = []
        for token in self._tokenizer.encode_within(data.decode()):
            if token in self._reserved:
                spelling = self.tokens[token].decode()
                tokens += self._tokenizer.encode_within(spelling[0])
                tokens += self._tokenizer.encode_within(spelling[1:])
            else:
                tokens.append(token)
        return tokens


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._marker_ids = {spelling: token for token, spelling in vocabulary.markers.items()}
        self._lock = threading.Lock()
        self._lexicon: LLTokenizer | None = None
        self._compile = lru_cache(maxsize=64)(self._compile_now)

    def rules(self, request: Request, layout: Layout, syntax: CallSyntax | None) -> Rules | None:
        """None if nothing has to be enforced. `syntax` is the model's, even if calls are off."""
        budget = request.thinking_budget
        if budget is None:  # Zero closes a block that the template opens even so.
            by_effort = EFFORT_BUDGETS.get(request.reasoning_effort or "")
            budget = 0 if request.thinking is False else by_effort
        budget = budget if layout.reasoning else None
        forbidden = []
        if syntax and request.tools and request.tool_choice is ToolChoice.NONE:
            forbidden = [syntax.opener, *[syntax.before_name] * syntax.bare]
        if not (request.constraint or layout.tools or forbidden or budget is not None):
            return None
        unenforced: set[str] = set()
        answer, calls = self._grammars(request, layout, unenforced)
        reasoning, encode = layout.reasoning, self._tokenizer.encode_within
        return Rules(
            vocabulary=self._vocabulary,
            answer=answer,
            calls=calls,
            encode=self.lexicon().tokenize_str if answer or calls else encode,
            opening=encode(reasoning.opening) if reasoning else [],
            closing=encode(reasoning.closing) if reasoning else [],
            budget=budget,
            forbidden=[text.encode() for text in forbidden],
            unenforced=tuple(sorted(unenforced)),
        )

    def lexicon(self) -> LLTokenizer:
        with self._lock:
            if self._lexicon is None:
                spelling = TokenizerWrapper(_Spelling(self._tokenizer, self._vocabulary))
                self._lexicon = LLTokenizer(
                    spelling, eos_token=sorted(self._vocabulary.eos) or None
                )
            return self._lexicon

    def _grammars(
        self, request: Request, layout: Layout, unenforced: set[str]
    ) -> tuple[LLMatcher | None, LLMatcher | None]:
        """The grammar of the whole answer, or else that of a call which the model may begin."""
        constraint, syntax, tools = request.constraint, layout.calls, layout.tools
        forced = request.tool_choice.forced
        several = request.parallel_calls and request.tool_choice is not ToolChoice.NAMED

        def build(write: Callable[[GrammarWriter], str], param: str, strict: bool) -> LLMatcher:
            writer = GrammarWriter(self._marker_ids)
            try:
                grammar = writer.grammar(write(writer))
            except (AttributeError, TypeError) as error:
                raise RequestError(f"{param} holds an invalid schema: {error}", param) from error
            matcher, skipped = self._compile(grammar, param)
            if (skipped := skipped | writer.unenforced) and strict:
                names = ", ".join(sorted(skipped))
                raise RequestError(
                    f"{param} is strict, but this cannot be enforced: {names}", param
                )
            unenforced.update(skipped)
            return matcher

        if not (syntax and tools):
            if constraint:
                return build(
                    lambda w: w.answer(constraint), constraint.param, constraint.strict
                ), None
            return None, None
        if not (constraint or forced):
            return None, build(
                lambda w: w.rest_of_calls(syntax, tools, several=several), "tools", True
            )

        def calls(writer: GrammarWriter) -> str:
            return writer.calls(syntax, tools, forced=forced, several=several)

        # In the joint grammar, nothing says whose keyword was passed over. So check each alone.
        if strict_tools := [tool for tool in tools if tool.strict]:
            build(lambda w: w.rest_of_calls(syntax, strict_tools, several=False), "tools", True)
        if forced or not constraint:
            return build(calls, "tools", False), None
        build(lambda w: w.answer(constraint), constraint.param, constraint.strict)
        return build(lambda w: f"{w.answer(constraint)} | {calls(w)}", "tools", False), None

    def _compile_now(self, grammar: str, param: str) -> tuple[LLMatcher, set[str]]:
        matcher = LLMatcher(self.lexicon(), grammar, log_level=0, limits=_LIMITS)
        _rehearse(matcher, self.lexicon())
        if matcher.is_error():
            reason = re.sub(r"\s+", " ", matcher.get_error())[:500]
            raise RequestError(f"{param} cannot be compiled: {reason}", param)
        matcher.reset()
        return matcher, schemas.keywords_in(matcher.get_grammar_warnings())


def _rehearse(matcher: LLMatcher, lexicon: LLTokenizer) -> None:
    """Walk a little way in: for JSON, into an object and past its first values.

    A grammar that is too costly then fails here, not in a step that others share. And the lexer
    states that are built on the way are copied with the matcher.
    """
    matcher.try_consume_tokens(lexicon.tokenize_str("{"))
    closers = lexicon.tokenize_str('"') + lexicon.tokenize_str(",")
    for _ in range(_REHEARSAL):
        if matcher.is_stopped() or not (
            mask := int.from_bytes(matcher.compute_bitmask(), "little")
        ):
            return
        lowest = (mask & -mask).bit_length() - 1
        matcher.consume_token(next((token for token in closers if mask >> token & 1), lowest))
        matcher.consume_tokens(matcher.compute_ff_tokens())
