"""A model that runs in this process: requests in, events out."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from lastword.backends.model import EngineLoad, Model, Stream, Tokenizing
from lastword.backends.streams import putter
from lastword.backends.validation import validated
from lastword.core.errors import RequestError
from lastword.core.events import End, Event
from lastword.core.request import Control, Request
from lastword.engine.loop import Engine
from lastword.engine.preparer import Preparer
from lastword.formats.messages import notices
from lastword.runners.memory import trim_heap

T = TypeVar("T")

_LONGEST_COUNTED = 1 << 20
"""Tokens that can be counted or listed, though they would not fit the context."""
_THREADS_PER_CALLER = min(32, (os.cpu_count() or 1) + 4) // 2
"""Half of asyncio's worker threads, so that one caller's prompts and grammars cannot take all."""


@dataclass
class _CallerLoad:
    requests: int = 0
    threads: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_THREADS_PER_CALLER)
    )


class LocalModel(Model):
    def __init__(
        self, engine: Engine, preparer: Preparer, capacity: int, identity: str = ""
    ) -> None:
        """`capacity` is how many requests may be running or waiting.

        `identity` is the same for two models only if they would reply the same.
        """
        self.engine = engine
        self.context = engine.capacity.context
        self._preparer: Preparer | None = preparer
        self._identity = identity
        self._capacity = capacity
        self._callers: dict[str, _CallerLoad] = {}

    @property
    def preparer(self) -> Preparer:
        if self._preparer is None:
            raise RequestError("the engine has stopped", status=503)
        return self._preparer

    @property
    def ready(self) -> bool:
        return self.engine.alive

    @property
    def tokenizing(self) -> Tokenizing:
        return self

    @property
    def tokenizer_info(self) -> Mapping[str, str | None]:
        conversations = self.preparer.conversations
        template = conversations.template.source if conversations else None
        return {**self.preparer.tokenizer.named, "chat_template": template}

    def warm_up(self) -> None:
        self.preparer.warm_up()

    def engine_load(self) -> EngineLoad:
        return EngineLoad(self.engine.requests(), self.engine.scheduler.pool.counts())

    async def close(self) -> None:
        """The memory goes back to the system, even if something still refers to this object."""
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        self.engine.close()
        self._preparer = None
        trim_heap()

    def fingerprint(self, request: Request) -> object:
        # A tool gives the same prompt whichever protocol declared it.
        tools = tuple(replace(tool, declared=tool.declaration()) for tool in request.input.tools)
        return self._identity, replace(request.input, tools=tools), request.generation

    async def count_tokens(self, request: Request) -> int:
        return len((await self.tokenize(request))[0])

    async def tokenize(self, request: Request) -> list[list[int]]:
        limit = max(8 * self.engine.capacity.context, _LONGEST_COUNTED)
        with self._admitted(request) as load:
            prompts, _ = await self._in_thread(load, lambda: self.preparer.prompts(request, limit))
        return prompts

    def detokenize(self, tokens: Sequence[int], param: str) -> str:
        self.preparer.tokenizer.check(tokens, param)
        return self.preparer.tokenizer.decode(tokens)

    def generate(self, request: Request, control: Control) -> Stream:
        return validated(request, self._generate(request, control))

    async def _generate(self, request: Request, control: Control) -> Stream:
        batches: asyncio.Queue[list[Event]] = asyncio.Queue()
        deliver = putter(batches)
        with self._admitted(request) as load:
            job = await self._in_thread(load, lambda: self.preparer.job(request, control, deliver))
            try:
                accepted: list[Event] = [job.usage, *notices(request.input.messages)]
                self.engine.submit(job)
                yield accepted
                unended = job.choices
                while unended:
                    batch = await batches.get()
                    ends = [event for event in batch if isinstance(event, End)]
                    unended = 0 if any(end.error for end in ends) else unended - len(ends)
                    yield batch
                    if job.echoes:
                        # Echoes come faster than they can be sent, and a full queue never yields.
                        await asyncio.sleep(0)
            finally:
                self.engine.cancel(job)

    @contextmanager
    def _admitted(self, request: Request) -> Iterator[_CallerLoad]:
        """A full queue refuses only callers that have their share of it."""
        caller = request.envelope.caller
        load = self._callers.get(caller) or _CallerLoad()
        is_full = sum(each.requests for each in self._callers.values()) >= self._capacity
        if is_full and load.requests >= self._capacity // len({caller, *self._callers}):
            message = f"too many requests are waiting; the limit is {self._capacity} in all"
            raise RequestError(message, status=429, retry_after="1")
        self._callers[caller] = load
        load.requests += 1
        try:
            yield load
        finally:
            load.requests -= 1
            if not load.requests:
                del self._callers[caller]

    async def _in_thread(self, load: _CallerLoad, work: Callable[[], T]) -> T:
        async with load.threads:
            return await asyncio.to_thread(work)
