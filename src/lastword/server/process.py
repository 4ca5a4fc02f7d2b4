"""Starting a server, loading its models behind it, and stopping it."""

import asyncio
import concurrent.futures
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import uvloop
from aiohttp import web

from lastword import logs
from lastword.backends.model import Model
from lastword.backends.registry import Registry
from lastword.core.errors import LastwordError
from lastword.http_client import is_loopback
from lastword.server.access import Access
from lastword.server.app import Extension, make_app
from lastword.server.config import Config
from lastword.server.listener import listening
from lastword.server.models import registry_of
from lastword.server.workers import run_workers
from lastword.settings import secret


def run(
    config: Config, keys: Sequence[str], extensions: Sequence[Extension], *, no_auth: bool
) -> None:
    """Serve until SIGINT or SIGTERM."""
    if not all(key.strip() for key in keys):
        raise LastwordError("--api-key is empty")
    listed = (secret(config.api_keys_env, "api_keys_env") or "").split(",")
    keys = [key.strip() for key in (*keys, *listed) if key.strip()]
    if not (keys or no_auth or is_loopback(config.host)):
        raise LastwordError(f"anyone could reach {config.host}: give --api-key, or else --no-auth")
    if not (config.models or config.detectors):
        raise LastwordError(
            "there is no model to serve: name one, an --upstream, or some in the config"
        )
    access = Access(keys, config.allowed_origins, no_auth=no_auth)
    with suppress(ValueError):  # A stream takes two sockets, and the usual soft limit is 1,024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if config.workers == 1:
        _work(access, extensions, config)
    else:
        make_app(registry_of(config), config, access)  # So a mistake is reported once.
        run_workers(config, partial(_work, access, extensions))


def _work(access: Access, extensions: Sequence[Extension], config: Config) -> None:
    logs.to_stderr(as_json=config.log_format == "json")
    # The engine's thread and the event loop need the GIL often and briefly. This bounds their wait
    # while a worker thread renders a long prompt or prepares a schema.
    sys.setswitchinterval(0.0005)
    registry = registry_of(config)
    uvloop.run(_serve(make_app(registry, config, access, extensions), registry, config))


async def _serve(app: web.Application, registry: Registry, config: Config) -> None:
    async def load(url: str) -> None:
        for name, loader in registry.loaders.items():
            registry.provide(name, await _in_background(loader))
        gc.freeze()  # What is loaded stays, so later collections need not walk it.
        logs.info(
            "ready",
            url=f"{url}/v1",
            page=f"{url}/",
            models=",".join(registry.names) or None,
            pid=os.getpid(),
        )
        await asyncio.Event().wait()

    async with listening(app, config) as url:
        serving = asyncio.ensure_future(load(url))
        loop = asyncio.get_running_loop()

        def interrupted() -> None:
            serving.cancel()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.

        loop.add_signal_handler(signal.SIGINT, interrupted)
        loop.add_signal_handler(signal.SIGTERM, serving.cancel)
        if parent := multiprocessing.parent_process():  # A worker does not outlive it.
            loop.add_reader(parent.sentinel, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving
        if parent:
            loop.remove_reader(parent.sentinel)
        logs.info("stopping", drain_seconds=config.drain_seconds)


def _in_background(load: Callable[[], Model]) -> "asyncio.Future[Model]":
    """In a daemon thread, so that Ctrl-C need not wait for a download."""
    future: concurrent.futures.Future[Model] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(load())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="lastword-load", daemon=True).start()
    return asyncio.wrap_future(future)
