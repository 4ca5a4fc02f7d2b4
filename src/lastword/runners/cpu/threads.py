"""The threads that help the engine's own thread through a step."""

import threading

from lastword.runners.cpu.native import Kernels


class Team:
    """Helpers stay in the kernels while steps keep coming, and sleep here otherwise.

    A step never waits for a helper, so a missed wake-up costs only that step's help.
    """

    def __init__(self, kernels: Kernels, plan: int, size: int) -> None:
        self._kernels = kernels
        self._plan = plan
        self._closed = False
        self._calls = [threading.Event() for _ in range(size - 1)]
        self._helpers = [
            threading.Thread(target=self._help, args=(i, call), name="lastword-helper", daemon=True)
            for i, call in enumerate(self._calls, 1)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, *counts: int) -> None:
        for call in self._calls:
            if not call.is_set():
                call.set()
        self._kernels.lead(self._plan, *counts)

    def close(self) -> None:
        self._closed = True
        for call, helper in zip(self._calls, self._helpers, strict=True):
            call.set()
            helper.join()

    def _help(self, thread: int, call: threading.Event) -> None:
        while not self._closed and call.wait() and not self._closed:
            self._kernels.assist(self._plan, thread)
            call.clear()
