"""Starting a server, loading its models behind it, and stopping it."""

import asyncio
import concurrent.futures
import gc
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import uvloop
from aiohttp import web

from lastword import logs
from lastword.backend import Backend
from lastword.core.errors import LastwordError
from lastword.server.access import is_loopback
from lastword.server.app import make_app
from lastword.server.config import Config
from lastword.server.models import Models
from lastword.settings import secret

DRAIN_SECONDS = 10.0


@asynccontextmanager
async def listening(
    app: web.Application, models: Models, host: str, port: int
) -> AsyncIterator[str]:
    """Serve within the block, which is given the base URL."""
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            raise LastwordError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        # Requests get time to finish. Closing the models then ends the rest with an error.
        cleanup = asyncio.ensure_future(runner.cleanup())
        await asyncio.wait([cleanup], timeout=DRAIN_SECONDS)
        await models.close()
        await cleanup


def run(config: Config, keys: Sequence[str], *, no_auth: bool) -> None:
    """Serve until SIGINT or SIGTERM."""
    listed = (secret(config.api_keys_env, "api_keys_env") or "").split(",")
    keys = [key.strip() for key in (*keys, *listed) if key.strip()]
    if not (keys or no_auth or is_loopback(config.host)):
        raise LastwordError(f"anyone could reach {config.host}: give --api-key, or else --no-auth")
    if not (config.models or config.detectors):
        raise LastwordError(
            "there is no model to serve: name one, an --upstream, or some in the config"
        )
    # The engine's thread and the event loop need the GIL often and briefly. This bounds their wait
    # while a worker thread renders a long prompt or prepares a schema.
    sys.setswitchinterval(0.0005)
    models = Models.configured(config)
    uvloop.run(_serve(make_app(models, config, keys, no_auth=no_auth), models, config))


async def _serve(app: web.Application, models: Models, config: Config) -> None:
    async def load(url: str) -> None:
        for name, loader in models.loaders.items():
            models.provide(name, await _in_background(loader))
        gc.freeze()  # What is loaded stays, so later collections need not walk it.
        logs.info("ready", url=f"{url}/v1", models=",".join(models.names) or None)
        await asyncio.Event().wait()

    async with listening(app, models, config.host, config.port) as url:
        serving = asyncio.ensure_future(load(url))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving


def _in_background(load: Callable[[], Backend]) -> "asyncio.Future[Backend]":
    """In a daemon thread, so that Ctrl-C need not wait for a download."""
    future: concurrent.futures.Future[Backend] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(load())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="lastword-load", daemon=True).start()
    return asyncio.wrap_future(future)
