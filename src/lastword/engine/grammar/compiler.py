"""Compiling a request's constraints. This runs in a worker thread, and its results are cached."""

import re
import threading
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from msgspec import Struct

from lastword.core.errors import RequestError
from lastword.core.markup import Markup
from lastword.core.repetition.detector import loop_rule
from lastword.core.request import Constraint, Request, Tool, ToolChoice
from lastword.core.syntax import Format
from lastword.core.token_turn import Vocabulary
from lastword.engine.grammar.graph import Detail
from lastword.engine.grammar.guide import HeaderRules, Rules
from lastword.engine.grammar.lark import Lark, choice
from lastword.engine.grammar.reply_grammar import Owner, ReplyGrammar
from lastword.engine.grammar.size import TooLargeError
from lastword.engine.grammar.steering import tokens_after_numbers
from lastword.engine.tokenizer import Tokenizer

EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}
"""Thinking tokens. Higher levels have no budget."""

_REHEARSAL = 24
_LIMITS = LLParserLimits(
    verbose_errors=False,
    max_items_in_row=10_000,
    initial_lexer_fuel=4_000_000,
    step_lexer_fuel=1_000_000,
)


class _Demand(Struct, frozen=True):
    """All of a request that its grammar depends on."""

    constraint: Constraint | None = None
    tools: tuple[Tool, ...] = ()
    forced: bool = False
    several: bool = False
    wrapper: str = ""
    """What may open the answer, before the constraint's own text."""

    @property
    def binds_answer(self) -> bool:
        """If not, the grammar binds only a call that the model begins by itself."""
        return self.constraint is not None or self.forced

    @property
    def is_json(self) -> bool:
        return self.constraint is None or self.constraint.kind == "json"

    @property
    def exact_parts(self) -> list[Constraint | Tool]:
        """Those that must be enforced in full, or else refused."""
        constraint = None if self.forced else self.constraint
        is_exact = constraint and (constraint.strict or constraint.kind != "json")
        tools = [tool for tool in self.tools if tool.strict]
        return [constraint, *tools] if constraint and is_exact else [*tools]


class _CompileError(Exception):
    pass


class Compiled(NamedTuple):
    matcher: LLMatcher
    unenforced: tuple[str, ...]


class _TokenizerAdapter:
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
    def __init__(
        self, tokenizer: Tokenizer, vocabulary: Vocabulary, format_: Format | None
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._format = format_ or Format("none", None, None)
        self._marker_ids = {spelling: token for token, spelling in vocabulary.markers.items()}
        self._lock = threading.Lock()
        self._llg_tokenizer: LLTokenizer | None = None
        self._cached = lru_cache(maxsize=64)(self._compile_encoded)
        self._header_matcher = lru_cache(maxsize=64)(self._compile_headers)

    def rules(self, request: Request, markup: Markup) -> Rules | None:
        """None if nothing has to be enforced."""
        budget = _thinking_budget(request) if markup.reasoning else None
        forbids_calls = request.input.tools and request.generation.tool_choice is ToolChoice.NONE
        forbidden = self._call_openers() if forbids_calls else []
        demand = _demand_of(request, markup)
        has_grammar = bool(demand.constraint or demand.tools)
        may_close_reasoning = budget is not None or (markup.reasoning and loop_rule(request))
        if not (has_grammar or forbidden or may_close_reasoning):
            return None
        compiled = self._cached(msgspec.json.encode(demand)) if has_grammar else None
        reasoning, encode = markup.reasoning, self._tokenizer.encode_within
        # A forced closing runs on into the answer's wrapper, as the model's own would.
        opens_answer = "" if has_grammar else demand.wrapper
        matcher, channels = compiled and compiled.matcher, self._format.channels
        answer, calls = (matcher, None) if demand.binds_answer else (None, matcher)
        if channels and demand.binds_answer:  # Each binds messages of its own.
            answer, calls = self._apart(demand)
        return Rules(
            vocabulary=self._vocabulary,
            markup=markup,
            answer=answer,
            calls=calls,
            after_numbers=self._after_numbers if compiled and demand.is_json else None,
            is_exact=bool(demand.exact_parts),
            encode=self.llg_tokenizer().tokenize_str if compiled else encode,
            opening=encode(reasoning.opening) if reasoning else [],
            closing=encode(reasoning.closing + opens_answer) if reasoning else [],
            budget=budget,
            forbidden=[text.encode() for text in forbidden],
            unenforced=compiled.unenforced if compiled else (),
            headers=self._header_rules(demand, markup, forbids_calls=bool(forbids_calls)),
        )

    def _call_openers(self) -> list[str]:
        """The least text that commits a model to a call."""
        if not (syntax := self._format.calls):
            return []
        if syntax.bare:
            return [syntax.opener, syntax.before_name]
        others = "".join(replace(self._format, calls=None).literals)
        own = (each for each in self._marker_ids if each in syntax.opener and each not in others)
        ends = [syntax.opener.index(token) + len(token) for token in own]
        return [syntax.opener[: min(ends, default=len(syntax.opener))]]

    def _apart(self, demand: _Demand) -> tuple[LLMatcher | None, LLMatcher | None]:
        """The grammars of the answer alone, and of the calls alone."""
        constraint = None if demand.forced else demand.constraint
        answer = _Demand(constraint)
        calls = _Demand(None, demand.tools, demand.forced, demand.several)
        return (
            self._cached(msgspec.json.encode(answer)).matcher if constraint else None,
            self._cached(msgspec.json.encode(calls)).matcher if demand.tools else None,
        )

    def _header_rules(
        self, demand: _Demand, markup: Markup, *, forbids_calls: bool
    ) -> HeaderRules | None:
        if not ((channels := markup.channels) and markup.reasoning):
            return None
        return HeaderRules(
            reasoning=markup.reasoning.opener,
            answer=() if demand.forced else channels.answer_headers,
            calls=tuple(each for tool in demand.tools for each in channels.headers_for(tool.name)),
            several_calls=demand.several,
            is_bound=demand.binds_answer,
            forbids_calls=forbids_calls,
            matcher=self._header_matcher,
        )

    def _compile_headers(self, lead: str, headers: tuple[str, ...], may_end: bool) -> LLMatcher:
        assert self._format.channels
        lark = Lark(self._marker_ids)
        # Some prompts leave even the first message's start to the model.
        start = lark.text(lead) if lead else f"({lark.text(self._format.channels.start)})?"
        rule = f"({start} {choice(map(lark.text, headers))}){'?' if may_end else ''}"
        return LLMatcher(self.llg_tokenizer(), lark.grammar(rule), log_level=0, limits=_LIMITS)

    def llg_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._llg_tokenizer is None:
                spelling = TokenizerWrapper(_TokenizerAdapter(self._tokenizer, self._vocabulary))
                self._llg_tokenizer = LLTokenizer(
                    spelling, eos_token=sorted(self._vocabulary.eos) or None
                )
            return self._llg_tokenizer

    @cached_property
    def _after_numbers(self) -> int:
        return tokens_after_numbers(self._vocabulary.pieces)

    def _compile_encoded(self, encoded: bytes) -> Compiled:
        """Schemas that are not strict are loosened until the whole compiles."""
        demand = msgspec.json.decode(encoded, type=_Demand)
        for detail in Detail:
            with suppress(_CompileError):
                return self._compile(demand, detail)
            if detail is Detail.ALL:
                self._refuse_exact_parts(demand)
        raise RequestError("the tools cannot be compiled together: they are too large", "tools")

    def _refuse_exact_parts(self, demand: _Demand) -> None:
        """A joint grammar's error does not say whose it is, so each part is compiled alone."""
        for part in demand.exact_parts:
            alone = _Demand(tools=(part,)) if isinstance(part, Tool) else _Demand(part)
            try:
                self._compile(alone, Detail.ALL)
            except _CompileError as error:
                owner = Owner.of(part)
                raise RequestError(
                    f"{owner.name} cannot be compiled: {error}", owner.param
                ) from None

    def _compile(self, demand: _Demand, detail: Detail) -> Compiled:
        writer = ReplyGrammar(self._marker_ids, detail)
        try:
            grammar = writer.lark.grammar(self._start_rule(writer, demand))
        except TooLargeError as error:
            raise _CompileError(error) from None
        matcher = LLMatcher(self.llg_tokenizer(), grammar, log_level=0, limits=_LIMITS)
        _rehearse(matcher, self.llg_tokenizer())
        if matcher.is_error():
            raise _CompileError(re.sub(r"\s+", " ", matcher.get_error())[:500])
        matcher.reset()
        return Compiled(matcher, tuple(sorted(writer.unenforced)))

    def _start_rule(self, writer: ReplyGrammar, demand: _Demand) -> str:
        syntax, tools, several = self._format.calls, demand.tools, demand.several
        options = []
        if demand.constraint and not demand.forced:
            wrapper = f"({writer.lark.text(demand.wrapper)})? " if demand.wrapper else ""
            options.append(wrapper + writer.answer(demand.constraint))
        if syntax and tools and self._format.channels:
            options.append(writer.message(syntax, tools, forced=demand.forced, several=several))
        elif syntax and tools and demand.binds_answer:
            options.append(writer.calls(syntax, tools, forced=demand.forced, several=several))
        elif syntax and tools:
            options.append(writer.rest_of_calls(syntax, tools, several=several))
        return " | ".join(options)


def _thinking_budget(request: Request) -> int | None:
    if request.generation.thinking_budget is not None:
        return request.generation.thinking_budget
    if request.generation.thinking is False:
        return 0  # This closes a block that the template opens even so.
    return EFFORT_BUDGETS.get(request.generation.reasoning_effort or "")


def _demand_of(request: Request, markup: Markup) -> _Demand:
    forced = request.generation.tool_choice.forced
    tools = tuple(
        Tool(tool.name, None, tool.parameters if forced or tool.strict else None, tool.strict)
        for tool in (markup.tools if markup.calls else ())
    )
    several = (
        request.generation.parallel_calls and request.generation.tool_choice is not ToolChoice.NAMED
    )
    wrapper = markup.wrapper.opener if markup.wrapper else ""
    return _Demand(request.generation.constraint, tools, forced, several, wrapper)


def _rehearse(matcher: LLMatcher, llg_tokenizer: LLTokenizer) -> None:
    """Walk a little way in: for JSON, into an object and past its first values.

    A grammar that is too costly then fails here, not in a step that others share. And the lexer
    states that are built on the way are copied with the matcher.
    """
    matcher.try_consume_tokens(llg_tokenizer.tokenize_str("{"))
    closers = llg_tokenizer.tokenize_str('"') + llg_tokenizer.tokenize_str(",")
    for _ in range(_REHEARSAL):
        if matcher.is_stopped() or not (
            mask := int.from_bytes(matcher.compute_bitmask(), "little")
        ):
            return
        lowest = (mask & -mask).bit_length() - 1
        matcher.consume_token(next((token for token in closers if mask >> token & 1), lowest))
        matcher.consume_tokens(matcher.compute_ff_tokens())
