"""Starting a server, loading its models behind it, and stopping it."""

import asyncio
import concurrent.futures
import signal
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from lastword import logs
from lastword.backend import Backend
from lastword.core.errors import LastwordError
from lastword.server.models import Models

DRAIN_SECONDS = 10.0
Loader = Callable[[], Mapping[str, Backend]]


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


async def serve(app: web.Application, models: Models, load: Loader, host: str, port: int) -> None:
    """Until SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with listening(app, models, host, port) as url:
        stopped: asyncio.Future[Any] = asyncio.ensure_future(stop.wait())
        loading = _in_background(load)
        await asyncio.wait([stopped, loading], return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            models.provide(loading.result())
            logs.info("ready", url=f"{url}/v1", models=",".join(loading.result()) or None)
            await stopped


def _in_background(load: Loader) -> "asyncio.Future[Mapping[str, Backend]]":
    """In a daemon thread, so that Ctrl-C need not wait for a download."""
    future: concurrent.futures.Future[Mapping[str, Backend]] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(load())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="lastword-load", daemon=True).start()
    return asyncio.wrap_future(future)
