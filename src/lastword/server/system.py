"""What a server asks of the operating system. Windows has no uvloop, SIGHUP or limit on files."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

if sys.platform == "win32":
    TERMINATE = signal.SIGBREAK
    SHARES_PORTS = False

    def prepare() -> None:
        pass

    def run(main: Coroutine[Any, Any, None]) -> None:
        asyncio.run(main)

    def on_signal(number: int, action: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(action))

    def on_hangup(action: Callable[[], object]) -> None:
        pass

else:
    import resource

    import uvloop

    TERMINATE = signal.SIGTERM
    SHARES_PORTS = True

    def prepare() -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
        with suppress(ValueError):  # A stream takes two sockets, and the usual soft limit is 1,024.
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def run(main: Coroutine[Any, Any, None]) -> None:
        uvloop.run(main)

    def on_signal(number: int, action: Callable[[], object]) -> None:
        asyncio.get_running_loop().add_signal_handler(number, action)

    def on_hangup(action: Callable[[], object]) -> None:
        on_signal(signal.SIGHUP, action)
