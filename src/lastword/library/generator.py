"""The library's front door."""

import asyncio
import queue
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, closing
from functools import partial
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

import msgspec

from lastword.backends.model import Model, Stream
from lastword.backends.request_log import logged, recorded
from lastword.backends.streams import putter
from lastword.core.errors import LastwordError, ModelError
from lastword.core.events import End, Event, Json, Usage
from lastword.core.fold import Result
from lastword.core.limits import RequestLimits
from lastword.core.request import Request
from lastword.library.invocation import Invocation, OnText, OnToken, PromptOrMessages
from lastword.library.many import Many, Outcome
from lastword.library.retrieval import (
    Embeddings,
    Reranked,
    Texts,
    embed_request,
    embeddings_of,
    rerank_request,
    reranked_of,
)
from lastword.progress import progress_bar
from lastword.protocols.codec import Reader
from lastword.protocols.retrieval import EMBEDDINGS, RERANK
from lastword.settings import DEFAULT_MODEL, EngineSettings, Policy, in_words

if TYPE_CHECKING:
    from lastword.guard.retrieval import Retrieved

T = TypeVar("T")


class Generator:
    """A model in this process. It is safe to share: calls from any thread or task are batched.

    Options are the fields of a Chat request, or of a Completions request for text and token ids.
    `response_format` can also be a pydantic or msgspec type, and `result.parsed` is then its value.
    """

    def __init__(
        self,
        model: str | PathLike[str] | Model | None = None,
        *,
        limits: RequestLimits | None = None,
        detectors: Mapping[str, Json] | None = None,
        **settings: Any,
    ) -> None:
        """`model` is a Hugging Face id, a folder or a GGUF file; `settings` an `EngineSettings`.

        Without a model, it is the base model of the `adapter` setting, or else the default one.
        `detectors` defines some by id, as the config file does, for calls to ask for.
        """
        from lastword.guard.catalog import Catalog

        self._catalog = Catalog(detectors or {})
        self._limits = limits or RequestLimits()
        if model is None:
            model = str(settings.get("adapter") or DEFAULT_MODEL)
        if isinstance(model, str | PathLike):
            model = _load(model, settings, self._limits)
        self._model = model
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="lastword-calls", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _shut_down, [model, self._catalog], self._loop, thread)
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
        self,
        prompt: PromptOrMessages,
        *,
        on_text: OnText = None,
        on_token: OnToken = None,
        **options: Any,
    ) -> Result:
        """The whole reply. Callbacks run in this thread, for the first choice.

        The pieces given to `on_text` join to exactly `result.text`. `on_token` gets each id before
        any trimming, so also the end token and the tokens of a stop sequence.
        """
        call = Invocation(prompt, options, self._limits, on_text, on_token)
        with closing(self._batches(call)) as batches:
            for batch in batches:
                call.add(batch)
        return call.finish(call.fold.result())

    async def agenerate(
        self,
        prompt: PromptOrMessages,
        *,
        on_text: OnText = None,
        on_token: OnToken = None,
        **options: Any,
    ) -> Result:
        call = Invocation(prompt, options, self._limits, on_text, on_token)
        async with aclosing(self._abatches(call)) as batches:
            async for batch in batches:
                call.add(batch)
        return call.finish(call.fold.result())

    @overload
    def generate_many(
        self,
        prompts: Iterable[PromptOrMessages],
        *,
        return_errors: Literal[False] = False,
        progress: bool = False,
        on_result: Callable[[int, Result], object] | None = None,
        **options: Any,
    ) -> list[Result]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[PromptOrMessages],
        *,
        return_errors: bool,
        progress: bool = False,
        on_result: Callable[[int, Outcome], object] | None = None,
        **options: Any,
    ) -> list[Outcome]: ...

    def generate_many(
        self,
        prompts: Iterable[PromptOrMessages],
        *,
        return_errors: bool = False,
        progress: bool = False,
        on_result: Callable[[int, Any], object] | None = None,
        **options: Any,
    ) -> list[Any]:
        """A result for each prompt, in order. `on_result` gets each, with its index, as it comes.

        The first failure cancels the rest, and is raised with its `index`. With `return_errors`, it
        takes its result's place instead. Callbacks run in this thread.
        """
        many = Many(prompts, options, self._limits, raises=not return_errors)
        finished: queue.SimpleQueue[tuple[int, Outcome] | None] = queue.SimpleQueue()
        future = self._submit(partial(many.run, self._stream, finished.put))
        future.add_done_callback(lambda _: finished.put(None))
        outcomes: dict[int, Outcome] = {}
        try:
            with progress_bar("Generating", len(many), shown=progress) as advance:
                for index, outcome in iter(finished.get, None):
                    outcomes[index] = many.finish(index, outcome)
                    advance(1)
                    if on_result:
                        on_result(index, outcomes[index])
            future.result()
        finally:
            future.cancel()
        return [outcomes[index] for index in range(len(many))]

    def stream(self, prompt: PromptOrMessages, **options: Any) -> Iterator[Event]:
        """Events as they happen; the last is the `Usage`. Leaving the loop cancels the work."""
        unbatcher = _Unbatcher()
        with closing(self._batches(Invocation(prompt, options, self._limits))) as batches:
            for batch in batches:
                yield from unbatcher.of(batch)
        yield unbatcher.usage

    async def astream(self, prompt: PromptOrMessages, **options: Any) -> AsyncIterator[Event]:
        unbatcher = _Unbatcher()
        async with aclosing(self._abatches(Invocation(prompt, options, self._limits))) as batches:
            async for batch in batches:
                for event in unbatcher.of(batch):
                    yield event
        yield unbatcher.usage

    def embed(self, texts: Texts, **options: Any) -> Embeddings:
        """A vector for each text, of any number. Options are the fields of an Embeddings request."""
        return embeddings_of(_waited(self._retrieve(embed_request(texts, options), EMBEDDINGS)))

    async def aembed(self, texts: Texts, **options: Any) -> Embeddings:
        future = self._retrieve(embed_request(texts, options), EMBEDDINGS)
        return embeddings_of(await asyncio.wrap_future(future))

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> Reranked:
        """The documents' indices and scores, best first. Options are a rerank request's fields."""
        request = rerank_request(query, documents, options)
        return reranked_of(_waited(self._retrieve(request, RERANK)))

    async def arerank(self, query: str, documents: Iterable[str], **options: Any) -> Reranked:
        future = self._retrieve(rerank_request(query, documents, options), RERANK)
        return reranked_of(await asyncio.wrap_future(future))

    def _retrieve(self, request: Request, reader: Reader) -> "Future[Retrieved]":
        from lastword.guard.retrieval import guarded_retrieval

        async def work() -> "Retrieved":
            with recorded(request) as record:
                return await guarded_retrieval(record, reader, self._model, self._catalog, Policy())

        return self._submit(work)

    def _stream(self, call: Invocation) -> Stream:
        from lastword.guard.guard import Guard

        if not self._model.generates:
            raise self._model.cannot("generate")
        guard = Guard(call.request, call.codec, self._model, self._catalog, Policy())
        return logged(call.request, guard.generate())

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if not self._close.alive:
            raise LastwordError("this Generator is closed")
        return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def _start(self, call: Invocation, put: Callable[[list[Event] | None], object]) -> Any:
        """Every call takes the one path, on the generator's own loop. None is put last."""

        async def pump() -> None:
            async with aclosing(self._stream(call)) as stream:
                async for batch in stream:
                    put(batch)

        future = self._submit(pump)
        future.add_done_callback(lambda _: put(None))
        return future

    def _batches(self, call: Invocation) -> Any:
        batches: queue.SimpleQueue[list[Event] | None] = queue.SimpleQueue()
        future = self._start(call, batches.put)
        try:
            yield from iter(batches.get, None)
            future.result()
        finally:
            future.cancel()

    async def _abatches(self, call: Invocation) -> Stream:
        batches: asyncio.Queue[list[Event] | None] = asyncio.Queue()
        future = self._start(call, putter(batches))
        try:
            while (batch := await batches.get()) is not None:
                yield batch
            future.result()
        finally:
            future.cancel()


def _waited(future: Future[T]) -> T:
    """Ctrl-C cancels the work."""
    try:
        return future.result()
    finally:
        future.cancel()


def _load(source: Any, settings: Json, limits: RequestLimits) -> Model:
    from lastword.engine.loader import load

    given = {key: fspath(v) if isinstance(v, PathLike) else v for key, v in settings.items()}
    try:
        checked = msgspec.convert(given, EngineSettings)
    except msgspec.ValidationError as error:
        raise ModelError(f"bad setting: {in_words(str(error))}") from None
    return load(str(source), checked, limits)


def _shut_down(parts: list[Any], loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def drain() -> None:
        for part in parts:
            await part.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)
        await loop.shutdown_default_executor()
        loop.stop()

    asyncio.run_coroutine_threadsafe(drain(), loop)
    if thread is not threading.current_thread():
        thread.join()
        loop.close()


class _Unbatcher:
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
