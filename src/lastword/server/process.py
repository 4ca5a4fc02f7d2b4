"""Starting a server, loading its models behind it, reloading it, and stopping it."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from aiohttp import web

from lastword import logs
from lastword.server import system
from lastword.server.app import DEPLOYMENTS, Extension, make_app
from lastword.server.config import Config
from lastword.server.deployment import Deployments
from lastword.server.listener import listening
from lastword.server.models import registry_of
from lastword.server.setup import Setup, SetupSource, surviving_a_failed_reload
from lastword.server.workers import Inbox, run_workers


def run(source: SetupSource, extensions: Sequence[Extension]) -> None:
    """Serve until SIGINT or SIGTERM."""
    system.prepare()
    setup = source.read()
    if setup.config.workers == 1:
        _work(extensions, setup, source)
    else:
        run_workers(source, setup, partial(_work, extensions))


def _work(extensions: Sequence[Extension], setup: Setup, changes: SetupSource | Inbox) -> None:
    config = setup.config
    logs.to_stderr(as_json=config.log_format == "json")
    # The engine's thread and the event loop need the GIL often and briefly. This bounds their wait
    # while a worker thread renders a long prompt or prepares a schema.
    sys.setswitchinterval(0.0005)
    app = make_app(registry_of(config), config, setup.access, extensions)
    system.run(_serve(app, config, changes))


async def _serve(app: web.Application, config: Config, changes: SetupSource | Inbox) -> None:
    loop, deployments = asyncio.get_running_loop(), app[DEPLOYMENTS]
    reloader = _Reloader(deployments, changes)

    async def load(url: str) -> None:
        await deployments.current.registry.load()
        gc.freeze()  # What is loaded mostly stays, so later collections need not walk it.
        logs.info(
            "ready",
            url=f"{url}/v1",
            page=f"{url}/",
            models=",".join(config.models) or None,
            pid=os.getpid(),
        )
        await reloader.run()

    async with listening(app, config) as url:
        serving = asyncio.ensure_future(load(url))

        def interrupted() -> None:
            serving.cancel()
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.

        system.on_signal(signal.SIGINT, interrupted)
        system.on_signal(system.TERMINATE, serving.cancel)
        if parent := multiprocessing.parent_process():  # A worker does not outlive it.
            loop.add_reader(parent.sentinel, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving
        if parent:
            loop.remove_reader(parent.sentinel)
        logs.info("stopping", drain_seconds=config.drain_seconds)


class _Reloader:
    """A lone process reads the files at SIGHUP. A worker is sent what its parent has read.

    Reloads run one at a time. However many are asked for during one, one more follows it.
    """

    def __init__(self, deployments: Deployments, changes: SetupSource | Inbox) -> None:
        self._deployments = deployments
        self._changes = changes
        self._asked = asyncio.Event()
        if isinstance(changes, Inbox):
            changes.watch(self._asked.set)
        else:
            system.on_hangup(self._asked.set)

    async def run(self) -> None:
        while True:
            await self._asked.wait()
            self._asked.clear()
            with surviving_a_failed_reload():
                config, access = await self._next_setup()
                await self._deployments.replace(config, access)
                logs.info(
                    "reloaded",
                    models=",".join(config.models) or None,
                    keys=",".join(config.keys) or None,
                    detectors=",".join(config.detectors) or None,
                    pid=os.getpid(),
                )

    async def _next_setup(self) -> Setup:
        if isinstance(self._changes, Inbox):
            return self._changes.latest
        current = self._deployments.current
        running = Setup(current.config, current.access)
        return await asyncio.to_thread(self._changes.read_again, running)
