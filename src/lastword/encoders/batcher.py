"""The thread that packs the texts of all waiting requests into steps.

A step takes one text at a time from each caller in turn, and a caller's requests take turns too. So
a query waits for at most the step in progress, however large a job is running beside it.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from lastword import logs
from lastword.checkpoints.checkpoint import Array
from lastword.core.errors import RequestError
from lastword.runners.encoding import STEP_ROWS, EncoderRunner, Tokens


class Text(NamedTuple):
    tokens: Tokens
    reduce: Callable[[Array], Array]
    """It is given the text's rows, and must copy what it keeps."""


@dataclass(eq=False)
class _Job:
    texts: Sequence[Text]
    taken: int = 0
    results: list[Array] = field(default_factory=list)
    future: Future[list[Array]] = field(default_factory=Future)

    def settle(self, error: RequestError | None = None) -> None:
        with suppress(InvalidStateError):  # It has been cancelled, or has already failed.
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(self.results)


class Batcher:
    def __init__(self, runner: EncoderRunner) -> None:
        self._runner = runner
        self._waiting: dict[str, deque[_Job]] = {}
        """By caller. The one whose turn is next comes first, and no queue is empty."""
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="lastword-encoder", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return not self._is_closed

    def waiting(self) -> int:
        with self._changed:
            return sum(map(len, self._waiting.values()))

    async def run(self, caller: str, texts: Sequence[Text]) -> list[Array]:
        """Cancelling drops the texts that have not been run."""
        if not texts:
            return []
        job = _Job(texts)
        with self._changed:
            if self._is_closed:
                raise _stopped()
            self._waiting.setdefault(caller, deque()).append(job)
            self._changed.notify()
        return await asyncio.wrap_future(job.future)

    def stop(self) -> None:
        """Whatever is waiting fails. This does not wait for the step in progress."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _work(self) -> None:
        while (step := self._next_step()) is not None:
            self._run(step)
            del step  # Or an idle thread would keep the last request's texts.
        for jobs in self._waiting.values():
            for job in jobs:
                job.settle(_stopped())
        self._runner.close()

    def _next_step(self) -> list[tuple[_Job, Text]] | None:
        step: list[tuple[_Job, Text]] = []
        rows = 0
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return None
            while self._waiting:
                caller, jobs = next(iter(self._waiting.items()))
                job = jobs[0]
                if not job.future.done():
                    text = job.texts[job.taken]
                    rows += len(text.tokens.ids)
                    if step and rows > STEP_ROWS:
                        break
                    step.append((job, text))
                    job.taken += 1
                jobs.popleft()
                if job.taken < len(job.texts) and not job.future.done():
                    jobs.append(job)
                del self._waiting[caller]
                if jobs:
                    self._waiting[caller] = jobs
        return step

    def _run(self, step: list[tuple[_Job, Text]]) -> None:
        """If a step fails, each text is tried alone, so that one request cannot fail another."""
        try:
            outputs = self._runner.forward([text.tokens for _, text in step]) if step else []
            results = [text.reduce(rows) for (_, text), rows in zip(step, outputs, strict=True)]
        except Exception:
            if len(step) == 1:
                logs.exception("an encoder failed")
                step[0][0].settle(RequestError("the model failed on this input", status=500))
            else:
                for alone in step:
                    self._run([alone])
            return
        for (job, _), result in zip(step, results, strict=True):
            job.results.append(result)
            if len(job.results) == len(job.texts):
                job.settle()


def _stopped() -> RequestError:
    return RequestError("the model has stopped", status=503)
