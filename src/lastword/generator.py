"""The library's front door."""

import asyncio
import queue
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing, closing
from os import PathLike
from typing import Any, Self

import msgspec

from lastword.backend import Backend, Stream, collect
from lastword.call import Call, Input, OnText, OnToken
from lastword.core.errors import LastwordError, ModelError
from lastword.core.events import End, Event, Json, Usage
from lastword.core.fold import Result
from lastword.core.limits import Limits
from lastword.core.request import Request
from lastword.journal import journaled
from lastword.settings import DEFAULT_MODEL, EngineSettings

_MANY_AT_ONCE = 256


class Generator:
    """A model in this process. It is safe to share: calls from any thread or task are batched.

    Options are the fields of a Chat request, or of a Completions request for text and token ids.
    `response_format` can also be a pydantic or msgspec type, and `result.parsed` is then its value.
    """

    def __init__(
        self,
        model: str | PathLike[str] | Backend = DEFAULT_MODEL,
        *,
        limits: Limits | None = None,
        **settings: Any,
    ) -> None:
        """`model` is a Hugging Face id or a folder. `settings` are those of `EngineSettings`."""
        self._limits = limits or Limits()
        if isinstance(model, str | PathLike):
            model = _load(model, settings, self._limits)
        self._backend = model
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="lastword-calls", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _shut_down, self._backend, self._loop, thread)
        self._close.atexit = False

    def close(self) -> None:
        """Free the model. Calls that are still running end with an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def generate(
        self, prompt: Input, *, on_text: OnText = None, on_token: OnToken = None, **options: Any
    ) -> Result:
        """The whole reply. Callbacks run in this thread, for the first choice.

        The pieces given to `on_text` join to exactly `result.text`. `on_token` gets each id before
        any trimming, so also the end token and the tokens of a stop sequence.
        """
        call = Call(prompt, options, self._limits, on_text, on_token)
        with closing(self._batches(call.request)) as batches:
            for batch in batches:
                call.add(batch)
        return call.finish(call.fold.result())

    async def agenerate(
        self, prompt: Input, *, on_text: OnText = None, on_token: OnToken = None, **options: Any
    ) -> Result:
        call = Call(prompt, options, self._limits, on_text, on_token)
        async with aclosing(self._stream(call.request)) as batches:
            async for batch in batches:
                call.add(batch)
        return call.finish(call.fold.result())

    def generate_many(self, prompts: Iterable[Input], **options: Any) -> list[Result]:
        """A result for each prompt, in order. The first failure cancels the rest, and is raised."""
        calls = [Call(prompt, options, self._limits) for prompt in prompts]
        results: dict[int, Result] = {}
        waiting = enumerate(calls)

        async def work() -> None:
            for index, call in waiting:
                results[index] = await collect(call.request, self._stream(call.request))

        async def run() -> None:
            workers = [asyncio.ensure_future(work()) for _ in calls[:_MANY_AT_ONCE]]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()

        future = self._submit(run)
        try:
            future.result()
        finally:
            future.cancel()
        return [call.finish(results[index]) for index, call in enumerate(calls)]

    def stream(self, prompt: Input, **options: Any) -> Iterator[Event]:
        """Events as they happen; the last is the `Usage`. Leaving the loop cancels the work."""
        shown = _Shown()
        with closing(self._batches(Call(prompt, options, self._limits).request)) as batches:
            for batch in batches:
                yield from shown.of(batch)
        yield shown.usage

    async def astream(self, prompt: Input, **options: Any) -> AsyncIterator[Event]:
        shown = _Shown()
        async with aclosing(self._stream(Call(prompt, options, self._limits).request)) as batches:
            async for batch in batches:
                for event in shown.of(batch):
                    yield event
        yield shown.usage

    def _stream(self, request: Request) -> Stream:
        return journaled(request, self._backend.generate(request))

    def _submit(self, work: Callable[[], Coroutine[Any, Any, None]]) -> Any:
        if not self._close.alive:
            raise LastwordError("this Generator is closed")
        return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def _batches(self, request: Request) -> Any:
        """The one asynchronous path, run on the generator's own loop for a synchronous caller."""
        batches: queue.SimpleQueue[list[Event] | None] = queue.SimpleQueue()

        async def pump() -> None:
            async with aclosing(self._stream(request)) as stream:
                async for batch in stream:
                    batches.put(batch)

        future = self._submit(pump)
        future.add_done_callback(lambda _: batches.put(None))
        try:
            yield from iter(batches.get, None)
            future.result()
        finally:
            future.cancel()


def _load(source: Any, settings: Json, limits: Limits) -> Backend:
    from lastword.engine.loading import load

    try:
        checked = msgspec.convert(settings, EngineSettings)
    except msgspec.ValidationError as error:
        raise ModelError(f"bad setting: {error}") from None
    return load(str(source), checked, limits)


def _shut_down(backend: Backend, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def drain() -> None:
        await backend.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)
        await loop.shutdown_default_executor()
        loop.stop()

    asyncio.run_coroutine_threadsafe(drain(), loop)
    if thread is not threading.current_thread():
        thread.join()
        loop.close()


class _Shown:
    """What `stream` yields of each batch. Running counts wait until they are final."""

    usage = Usage()

    def of(self, batch: list[Event]) -> Iterator[Event]:
        for event in batch:
            if isinstance(event, Usage):
                self.usage = event
                continue
            yield event
            if isinstance(event, End) and event.error:
                raise event.error
