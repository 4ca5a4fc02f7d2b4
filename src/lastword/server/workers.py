"""Several gateway processes on one port. The system spreads connections among them."""

import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from multiprocessing.connection import wait

from msgspec.structs import replace

from lastword.core.errors import LastwordError
from lastword.server.config import Config
from lastword.server.metrics import SHARED_FOLDER


def run_workers(config: Config, work: Callable[[Config], None]) -> None:
    """If one stops, all do: restarting is the job of whatever started this process."""
    if any("source" in table for table in config.models.values()):
        raise LastwordError("workers is for a gateway: each would load a local model again")
    if not config.redis:
        raise LastwordError("workers needs redis, so that each finds the others' stored responses")
    config = replace(config, port=_free_port(config.host, config.port))
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=work, args=(config,)) for _ in range(config.workers)]

    def stop(*_: object) -> None:
        for worker in workers:
            if worker.is_alive():
                worker.terminate()

    with tempfile.TemporaryDirectory(prefix="lastword-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        for worker in workers:
            worker.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        wait([worker.sentinel for worker in workers])
        stop()
        for worker in workers:
            worker.join()
    if code := next((w.exitcode for w in workers if w.exitcode not in (0, -signal.SIGTERM)), None):
        raise LastwordError(f"a worker stopped with the status {code}")


def _free_port(host: str, port: int) -> int:
    """Sockets that share a port would also share it with another server's, and say nothing."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise LastwordError(f"cannot listen on {host}:{port}: {error.strerror}") from error
