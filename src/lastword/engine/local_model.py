"""A model that runs here, as a backend: requests in, events out."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Set
from functools import cached_property, partial

from msgspec.structs import replace

from lastword.backends.model import Stream, putter
from lastword.backends.validation import validated
from lastword.core.errors import RequestError
from lastword.core.events import End, Event
from lastword.core.request import Origin, Prompt, Request, Sampling
from lastword.core.splitter import Markup
from lastword.core.syntax import Format
from lastword.core.token_turn import Vocabulary
from lastword.engine.grammar.compiler import Grammars
from lastword.engine.healing import PrefixIndex
from lastword.engine.job import Job
from lastword.engine.loop import Engine
from lastword.engine.sampling import with_defaults
from lastword.engine.tokenizer import Tokenizer, too_long
from lastword.formats.conversation import Conversations
from lastword.formats.probes import markers_of


class LocalModel:
    """Implements `Backend`."""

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
        self.identity = identity
        self.engine = engine
        self.tokenizer = tokenizer
        self.conversations = conversations
        self.context = engine.capacity.context
        spellings = markers_of(conversations.format) if conversations else set()
        markers = {tokenizer.added[s]: s for s in spellings if s in tokenizer.added}
        self.vocabulary = Vocabulary(tokenizer.pieces, eos, tokenizer.special | eos, markers)
        syntax = conversations.format.calls if conversations else None
        self.grammars = Grammars(tokenizer, self.vocabulary, syntax)
        self._defaults = defaults
        self._capacity = capacity
        self._in_flight: set[object] = set()

    @property
    def ready(self) -> bool:
        return self.engine.alive

    @cached_property
    def prefixes(self) -> PrefixIndex:
        return PrefixIndex(self.vocabulary)

    def warm_up(self) -> None:
        """Build the token tables now. That holds the GIL, so later it would stall every stream."""
        _ = self.grammars.lexicon(), self.prefixes

    async def close(self) -> None:
        await asyncio.to_thread(self.engine.close)

    def generate(self, request: Request) -> Stream:
        return validated(request, self._generate(request))

    async def _generate(self, request: Request) -> Stream:
        if len(self._in_flight) >= self._capacity:
            message = f"too many requests are waiting; the limit is {self._capacity} in all"
            raise RequestError(message, status=429, retry_after="1")
        batches: asyncio.Queue[list[Event]] = asyncio.Queue()
        self._in_flight.add(batches)
        try:
            job = await asyncio.to_thread(self._prepare, request, putter(batches))
            with contextlib.ExitStack() as stack:
                stack.callback(self.engine.cancel, job)
                first: list[Event] = [job.usage]
                self.engine.submit(job)
                yield first
                remaining = job.choices
                while remaining:
                    batch = await batches.get()
                    ends = [event for event in batch if isinstance(event, End)]
                    remaining = 0 if any(end.error for end in ends) else remaining - len(ends)
                    yield batch
        finally:
            self._in_flight.discard(batches)

    def fingerprint(self, request: Request) -> object:
        delivery = dict.fromkeys(("stream", "final_usage", "running_usage"), False)
        tools = tuple(replace(tool, declared=tool.declaration()) for tool in request.tools)
        return self.identity, replace(
            request, id="", created=0, origin=Origin(), tools=tools, **delivery
        )

    async def count_tokens(self, request: Request) -> int:
        return len((await self.tokenize(request))[0])

    async def tokenize(self, request: Request) -> list[list[int]]:
        """Each prompt's ids, also where they would not fit the context."""
        prompts, _ = await asyncio.to_thread(self._prompts, request, max(8 * self.context, 1 << 20))
        return prompts

    def _prepare(self, request: Request, deliver: Callable[[list[Event]], None]) -> Job:
        for name in request.foreign:
            raise RequestError(f"{name} is not supported for a model that runs here", name)
        continues_text = request.prefill and bool(request.messages[-1].text)
        if continues_text and (request.constraint or request.tool_choice.forced):
            raise RequestError(
                "a message cannot be continued under a grammar or a forced call", "messages"
            )
        self.tokenizer.check(request.stop_token_ids, "stop_token_ids")
        self.tokenizer.check(request.sampling.logit_bias or (), "logit_bias")
        prompts, layout = self._prompts(request, self.context)
        if not all(prompts):
            raise RequestError("the prompt is empty", "prompt")
        sampling = with_defaults(request.sampling, self._defaults)
        if sampling.seed is None:
            sampling = replace(sampling, seed=secrets.randbits(64))
        rules = self.grammars.rules(request, layout)
        echoed = request.prompts if request.echo else ()
        echoes = [p if isinstance(p, str) else self.tokenizer.decode(p) for p in echoed]
        prefixes = self.prefixes if continues_text else None
        return Job(
            request, prompts, echoes, sampling, layout, self.vocabulary, rules, prefixes, deliver
        )

    def _prompts(self, request: Request, limit: int) -> tuple[list[list[int]], Markup]:
        if request.prompts:
            return list(map(partial(self._raw_prompt, request, limit), request.prompts)), Markup()
        if not self.conversations:
            message = (
                "this model has no chat template: give one with --chat-template,"
                " or send a plain prompt (over HTTP, to /v1/completions)"
            )
            raise RequestError(message, "messages")
        pieces, reasoning, starts_open = self.conversations.render(request)
        tools = request.callable_tools
        calls = self.conversations.format.calls if tools else None
        active = markers_of(Format("", reasoning, calls))
        layout = Markup(
            reasoning=reasoning,
            starts_open=starts_open,
            calls=calls,
            tools=tools,
            parallel_calls=request.parallel_calls,
            constrained=request.constraint is not None,
            leading_space=self.tokenizer.adds_space and not (request.prefill or request.constraint),
            token_markers=active & self.tokenizer.added.keys(),
        )
        return [self.tokenizer.encode_prompt(pieces, limit)], layout

    def _raw_prompt(self, request: Request, limit: int, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            special = request.add_special_tokens
            prompt = self.tokenizer.encode_prompt([prompt], limit, add_special_tokens=special)
        elif len(prompt) > limit:
            raise too_long(len(prompt), limit)
        self.tokenizer.check(prompt, "prompt")
        return prompt
