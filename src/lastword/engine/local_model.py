"""A model that runs in this process: requests in, events out."""

import asyncio
import secrets
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cached_property

from msgspec.structs import replace

from lastword.backends.model import EngineLoad, Model, Stream, Tokenizing
from lastword.backends.streams import putter
from lastword.backends.validation import validated
from lastword.core.errors import RequestError
from lastword.core.events import End, Event
from lastword.core.markup import Markup
from lastword.core.request import Control, Prompt, Request, Sampling
from lastword.core.token_turn import Vocabulary
from lastword.engine.grammar.compiler import Grammars
from lastword.engine.healing import PrefixIndex
from lastword.engine.job import Job
from lastword.engine.loop import Engine
from lastword.engine.sampling import with_defaults
from lastword.engine.tokenizer import Tokenizer, too_long
from lastword.formats.conversation import Conversations

_LONGEST_COUNTED = 1 << 20
"""Tokens that can be counted or listed, though they would not fit the context."""


class LocalModel(Model):
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        conversations: Conversations | None,
        eos: Set[int],
        defaults: Sampling,
        capacity: int,
        identity: str = "",
    ) -> None:
        """`capacity` is how many requests may be running or waiting.

        `identity` is the same for two models only if they would reply the same.
        """
        self.engine = engine
        self.tokenizer = tokenizer
        self.conversations = conversations
        self.context = engine.capacity.context
        spellings = conversations.format.markers if conversations else set()
        markers = {tokenizer.added[each]: each for each in spellings & tokenizer.added.keys()}
        self.vocabulary = Vocabulary(
            tokenizer.pieces, eos, tokenizer.special | eos, markers, tokenizer.adds_space
        )
        syntax = conversations.format.calls if conversations else None
        self._grammars = Grammars(tokenizer, self.vocabulary, syntax)
        self._identity = identity
        self._defaults = defaults
        self._capacity = capacity
        self._in_flight = 0

    @property
    def ready(self) -> bool:
        return self.engine.alive

    @property
    def tokenizing(self) -> Tokenizing:
        return self

    @property
    def tokenizer_info(self) -> Mapping[str, str | None]:
        template = self.conversations.template.source if self.conversations else None
        return {**self.tokenizer.named, "chat_template": template}

    @cached_property
    def _prefixes(self) -> PrefixIndex:
        return PrefixIndex(self.vocabulary)

    def warm_up(self) -> None:
        """Build the token tables now. That holds the GIL, so later it would stall every stream."""
        _ = self._grammars.llg_tokenizer(), self._prefixes

    def engine_load(self) -> EngineLoad:
        return EngineLoad(self.engine.requests(), self.engine.scheduler.pool.counts())

    async def close(self) -> None:
        await asyncio.to_thread(self.engine.close)

    def fingerprint(self, request: Request) -> object:
        # A tool gives the same prompt whichever protocol declared it.
        tools = tuple(replace(tool, declared=tool.declaration()) for tool in request.input.tools)
        return self._identity, replace(request.input, tools=tools), request.generation

    async def count_tokens(self, request: Request) -> int:
        return len((await self.tokenize(request))[0])

    async def tokenize(self, request: Request) -> list[list[int]]:
        limit = max(8 * self.engine.capacity.context, _LONGEST_COUNTED)
        prompts, _ = await asyncio.to_thread(self._prompts, request, limit)
        return prompts

    def detokenize(self, tokens: Sequence[int], param: str) -> str:
        self.tokenizer.check(tokens, param)
        return self.tokenizer.decode(tokens)

    def generate(self, request: Request, control: Control) -> Stream:
        return validated(request, self._generate(request, control))

    async def _generate(self, request: Request, control: Control) -> Stream:
        if self._in_flight >= self._capacity:
            message = f"too many requests are waiting; the limit is {self._capacity} in all"
            raise RequestError(message, status=429, retry_after="1")
        batches: asyncio.Queue[list[Event]] = asyncio.Queue()
        job = None
        self._in_flight += 1
        try:
            job = await asyncio.to_thread(self._prepare, request, control, putter(batches))
            accepted: list[Event] = [job.usage]
            self.engine.submit(job)
            yield accepted
            unended = job.choices
            while unended:
                batch = await batches.get()
                ends = [event for event in batch if isinstance(event, End)]
                unended = 0 if any(end.error for end in ends) else unended - len(ends)
                yield batch
        finally:
            self._in_flight -= 1
            if job:
                self.engine.cancel(job)

    def _prepare(
        self, request: Request, control: Control, deliver: Callable[[list[Event]], None]
    ) -> Job:
        """All the work before the first step. It runs in a worker thread."""
        self._check(request)
        prompts, markup = self._prompts(request, self.engine.capacity.context)
        if not all(prompts):
            raise RequestError("the prompt is empty", "prompt")
        sampling = with_defaults(request.generation.sampling, self._defaults)
        if sampling.seed is None:
            sampling = replace(sampling, seed=secrets.randbits(64))
        echoed = request.input.prompts if request.generation.echo else ()
        return Job(
            request=request,
            prompts=prompts,
            sampling=sampling,
            vocabulary=self.vocabulary,
            deliver=deliver,
            control=control,
            markup=markup,
            rules=self._grammars.rules(request, markup),
            echoes=[p if isinstance(p, str) else self.tokenizer.decode(p) for p in echoed],
            prefixes=self._prefixes if request.input.continued_text else None,
        )

    def _check(self, request: Request) -> None:
        generation = request.generation
        if generation.foreign:
            name = generation.foreign[0]
            raise RequestError(f"{name} is not supported for a model that runs here", name)
        if request.input.continued_text and (
            generation.constraint or generation.tool_choice.forced
        ):
            message = "a message cannot be continued under a grammar or a forced call"
            raise RequestError(message, "messages")
        self.tokenizer.check(generation.stop_token_ids, "stop_token_ids")
        self.tokenizer.check(generation.sampling.logit_bias or (), "logit_bias")

    def _prompts(self, request: Request, limit: int) -> tuple[list[list[int]], Markup]:
        if raw := request.input.prompts:
            return [self._raw_prompt(request, prompt, limit) for prompt in raw], Markup()
        if not self.conversations:
            message = (
                "this model has no chat template: give one with --chat-template,"
                " or send a plain prompt (over HTTP, to /v1/completions)"
            )
            raise RequestError(message, "messages")
        rendered = self.conversations.render(request)
        markup = Markup.of(
            request,
            self.conversations.format,
            may_reason=rendered.may_reason,
            starts_open=rendered.starts_open,
            added_tokens=self.tokenizer.added,
        )
        return [self.tokenizer.encode_prompt(rendered.pieces, limit)], markup

    def _raw_prompt(self, request: Request, prompt: Prompt, limit: int) -> list[int]:
        if isinstance(prompt, str):
            special = request.input.add_special_tokens
            tokens = self.tokenizer.encode_prompt([prompt], limit, add_special_tokens=special)
        elif len(prompt) > limit:
            raise too_long(len(prompt), limit)
        else:
            tokens = list(prompt)
        self.tokenizer.check(tokens, "prompt")
        return tokens
