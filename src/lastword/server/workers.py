"""Several gateway processes on one port. The system spreads connections among them."""

import asyncio
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from msgspec.structs import replace

from lastword import logs
from lastword.core.errors import LastwordError
from lastword.server import system
from lastword.server.deployment import Deployment
from lastword.server.metrics import SHARED_FOLDER
from lastword.server.models import registry_of
from lastword.server.setup import Setup, SetupSource, surviving_a_failed_reload


class Inbox:
    """A worker's end of the pipe by which it is sent each new setup."""

    def __init__(self, pipe: Connection, first: Setup) -> None:
        self.latest = first
        self._pipe = pipe

    def watch(self, on_arrival: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def receive() -> None:
            # uvloop makes the pipe non-blocking, and a setup can be too long for one write.
            os.set_blocking(self._pipe.fileno(), True)
            try:
                self.latest = self._pipe.recv()
            except (EOFError, OSError):  # The parent has gone, so this process is stopping.
                loop.remove_reader(self._pipe.fileno())
            else:
                on_arrival()

        loop.add_reader(self._pipe.fileno(), receive)


def run_workers(source: SetupSource, setup: Setup, work: Callable[[Setup, Inbox], None]) -> None:
    """If one stops, all do: restarting is the job of whatever started this process.

    At SIGHUP this process reads and checks the files, so that all workers get the same, or none does.
    """
    _check(setup)
    config = setup.config
    logs.to_stderr(as_json=config.log_format == "json")
    first = setup._replace(config=replace(config, port=_free_port(config.host, config.port)))
    spawn = multiprocessing.get_context("spawn")
    pipes = [spawn.Pipe(duplex=False) for _ in range(config.workers)]
    workers = [spawn.Process(target=work, args=(first, Inbox(end, first))) for end, _ in pipes]
    hangups, note_hangup = os.pipe()
    asked = threading.Event()

    def stop(*signalled: object) -> None:
        if signalled:
            asked.set()
        for worker in workers:
            worker.terminate()

    with tempfile.TemporaryDirectory(prefix="lastword-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        for worker, (its_end, _) in zip(workers, pipes, strict=True):
            worker.start()  # It goes on ignoring SIGHUP, as this process does so far.
            its_end.close()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        signal.signal(signal.SIGHUP, lambda *_: os.write(note_hangup, b"."))
        while wait([hangups, *(worker.sentinel for worker in workers)]) == [hangups]:
            os.read(hangups, 1 << 16)
            with surviving_a_failed_reload():
                setup = _check(source.read_again(setup))
                for _, pipe in pipes:
                    with suppress(BrokenPipeError):  # The next wait sees that it has stopped.
                        pipe.send(setup)
        stop()
        for worker in workers:
            worker.join()
    if not asked.is_set():
        raise LastwordError(f"a worker stopped; their statuses are {[w.exitcode for w in workers]}")


def _check(setup: Setup) -> Setup:
    """Here, so that a mistake is reported once."""
    config = setup.config
    if not system.SHARES_PORTS:
        raise LastwordError("workers must be 1 on Windows, where processes cannot share a port")
    Deployment(registry_of(config), config, setup.access)
    if any("source" in table for table in config.models.values()):
        raise LastwordError("workers is for a gateway: each would load a local model again")
    if not config.redis:
        raise LastwordError("workers needs redis, so that each finds the others' stored responses")
    return setup


def _free_port(host: str, port: int) -> int:
    """Sockets that share a port would also share it with another server's, and say nothing."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise LastwordError(f"cannot listen on {host}:{port}: {error.strerror}") from error
