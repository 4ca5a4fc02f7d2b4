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
        self._wakeups = [threading.Event() for _ in range(size - 1)]
        self._helpers = [
            threading.Thread(
                target=self._help, args=(thread, wakeup), name="lastword-helper", daemon=True
            )
            for thread, wakeup in enumerate(self._wakeups, 1)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, stages: range) -> None:
        """Run one step to its end. The calling thread is thread 0 of the team."""
        for wakeup in self._wakeups:
            if not wakeup.is_set():
                wakeup.set()
        self._kernels.lead(self._plan, stages.start, stages.stop)

    def close(self) -> None:
        self._closed = True
        for wakeup, helper in zip(self._wakeups, self._helpers, strict=True):
            wakeup.set()
            helper.join()

    def _help(self, thread: int, wakeup: threading.Event) -> None:
        # `close` may set the event just before it is cleared, so look again before each wait.
        while not self._closed:
            wakeup.wait()
            if self._closed:
                return
            self._kernels.assist(self._plan, thread)
            wakeup.clear()
