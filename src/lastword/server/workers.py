"""Several gateway processes on one port. The system spreads connections among them."""

import multiprocessing
import os
import signal
import socket
import tempfile
import threading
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

    asked = threading.Event()

    def stop(*signalled: object) -> None:
        if signalled:
            asked.set()
        for worker in workers:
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
    if not asked.is_set():
        raise LastwordError(f"a worker stopped; their statuses are {[w.exitcode for w in workers]}")


def _free_port(host: str, port: int) -> int:
    """Sockets that share a port would also share it with another server's, and say nothing."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise LastwordError(f"cannot listen on {host}:{port}: {error.strerror}") from error
