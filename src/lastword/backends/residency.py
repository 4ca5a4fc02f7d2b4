"""When one model is in memory: its loading, its leases, and its unloading.

    unloaded ──load──▶ loading ──▶ loaded ──idle_seconds with no lease──▶ unloaded
                          └──failure──▶ unloaded             any state ──close──▶ closed

- A model with a lease is never unloaded. Only `close` takes it from under a request.
- All who need a model during its load share that load, and it goes on if they hang up.
- A load starts only after the unload before it has finished, so the model is never in memory twice.
"""

import asyncio
import concurrent.futures
import gc
import threading
import time
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from lastword import logs
from lastword.backends.model import Model
from lastword.core.errors import LastwordError, ModelError, RequestError

T = TypeVar("T")

Loader: TypeAlias = Callable[[], Model]
"""The slow work of loading a model."""

_ONE_LOAD_AT_A_TIME = threading.Lock()
"""Each load sizes itself by the memory that is free, and transformers loads through global state."""


class Residency:
    def __init__(self, name: str, source: Model | Loader, idle_seconds: float | None) -> None:
        self.model = source if isinstance(source, Model) else None
        self.loads_on_demand = idle_seconds is not None
        self.registries = 1
        """How many registries offer it. There are several while a reload's old requests finish."""
        self._name = name
        self._loader = None if isinstance(source, Model) else source
        self._idle_seconds = idle_seconds
        self._leases = 0
        self._closed = False
        self._loading: asyncio.Task[None] | None = None
        self._unloading: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._load_ended = asyncio.Event()
        self._failure: Exception | None = None

    @property
    def ready(self) -> bool:
        return self.model.ready if self.model else self.loads_on_demand

    async def load(self) -> Model:
        """Raises what the loader raised."""
        if not (self.model or self._closed):
            if not self._loading:
                self._load_ended.clear()
                self._loading = asyncio.create_task(self._load())
            await self._load_ended.wait()
        if self.model:
            return self.model
        raise self._failure or RequestError("the server is stopping", status=503)

    async def acquire(self) -> Model:
        """Call `release` afterwards, even if this raised."""
        self._leases += 1
        self._stop_idle_timer()
        try:
            return self.model or await self.load()
        except RequestError:
            raise
        except Exception:
            message = f"the model {self._name} could not be loaded; the server's log says why"
            raise RequestError(message, "model", status=503) from None

    def release(self) -> None:
        self._leases -= 1
        self._start_idle_timer()

    async def close(self) -> None:
        """It does not wait for a load, which may be a long download."""
        self._closed, self._failure = True, None
        self._load_ended.set()
        self._start_unloading()
        if self._unloading:
            await asyncio.shield(self._unloading)

    async def _load(self) -> None:
        assert self._loader
        try:
            if self._unloading:
                await self._unloading
            began = time.perf_counter()
            self.model, self._failure = await in_background(self._loader), None
        except Exception as error:
            # An error's traceback holds whatever had been loaded, so it is kept only to be raised.
            self._failure = ModelError(str(error)) if self.loads_on_demand else error
            if not isinstance(error, LastwordError):
                logs.exception("model not loaded", model=self._name)
            elif self.loads_on_demand:  # Or else whoever called `load` reports it.
                logs.warning("model not loaded", model=self._name, why=str(error))
        else:
            if self.loads_on_demand:
                seconds = round(time.perf_counter() - began, 3)
                logs.info("model loaded", model=self._name, seconds=seconds)
        finally:
            self._loading = None
            self._load_ended.set()
        if self._closed:
            self._start_unloading()
        else:
            self._start_idle_timer()

    def _start_idle_timer(self) -> None:
        if self._idle_seconds is not None and self.model and not self._leases:
            self._stop_idle_timer()
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._idle_seconds, self._start_unloading)

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    def _start_unloading(self) -> None:
        self._stop_idle_timer()
        if self.model:
            self._unloading = asyncio.create_task(self._unload(self.model))
            self.model = None

    async def _unload(self, model: Model) -> None:
        """A model's objects refer to each other, and the server may have frozen them."""
        was_frozen = self._loader is not None and gc.get_freeze_count() > 0
        if was_frozen:
            gc.unfreeze()
        try:
            await model.close()
        except Exception:
            logs.exception("a model failed to close", model=self._name)
        if self._loader:
            del model
            gc.unfreeze()  # Another unload may have ended meanwhile.
            gc.collect()
            logs.info("model unloaded", model=self._name)
        if was_frozen:
            gc.freeze()


def in_background(load: Callable[[], T]) -> "asyncio.Future[T]":
    """In a daemon thread, so that Ctrl-C need not wait for a download."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            with _ONE_LOAD_AT_A_TIME:
                future.set_result(load())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="lastword-load", daemon=True).start()
    return asyncio.wrap_future(future)
