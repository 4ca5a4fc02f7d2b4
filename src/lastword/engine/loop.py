"""The engine's thread. A step is: schedule, run, record, deliver.

Jobs come in through a queue, and events go out through each job's `deliver`. Everything else here
belongs to the one thread. A failure ends as little as it can: one sequence if it came from that
sequence's own logic, the running ones if it came from a step, and all only if the runner is lost.
"""

import queue
import threading
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from lastword import logs
from lastword.core.errors import ModelError, RequestError
from lastword.core.events import End, Failure
from lastword.engine.drafts.threshold import DraftThreshold
from lastword.engine.job import Job
from lastword.engine.scheduler import Scheduled, Scheduler
from lastword.engine.sequence import Sequence
from lastword.engine.state.blocks import BlockPool
from lastword.runners.interface import Runner
from lastword.settings import EngineSettings


class Engine:
    def __init__(self, runner: Runner, settings: EngineSettings) -> None:
        self.runner = runner
        self.alive = True
        self.capacity = capacity = runner.capacity
        self._speculation = settings.speculation and capacity.paged
        cached_blocks = settings.prefix_cache_tokens // capacity.block_size
        pool = BlockPool(
            capacity.block_count,
            capacity.block_size,
            capacity.block_count if capacity.reserved else cached_blocks,
            sharing=capacity.paged,
        )
        self.scheduler = Scheduler(pool, capacity, settings.max_batch, self._start, runner.release)
        self._draft_threshold = DraftThreshold()
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: set[Job] = set()
        self._with_news: dict[Job, None] = {}
        """The jobs that this step has advanced, in order."""
        self._thread = threading.Thread(target=self._run, name="lastword-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            if not self.alive:
                raise RequestError("the engine has stopped", status=503)
            self._open.add(job)
        self._inbox.put(job)

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        with self._lock:
            self._open.discard(job)

    def requests(self) -> dict[str, int]:
        running = {sequence.job for sequence in list(self.scheduler.running)}
        with self._lock:
            return {"running": len(running), "waiting": len(self._open - running)}

    def close(self) -> None:
        """Stop after the current step. Whatever is unfinished ends with an error."""
        self._inbox.put(None)
        self._thread.join()
        self.runner.close()

    def _run(self) -> None:
        why = "the engine was stopped"
        try:
            while self._receive():
                self._step()
        except Exception:
            why = "the engine failed"
            logs.exception(why)
        with self._lock:
            self.alive = False
            unfinished = list(self._open)
        for job in unfinished:
            job.deliver([End(0, Failure.of(RequestError(why, status=503))), job.usage])

    def _receive(self) -> bool:
        """Take in new jobs, waiting for one if there is nothing to do. False means stop."""
        while self.scheduler.idle or not self._inbox.empty():
            job = self._inbox.get()
            if job is None:
                return False
            self.scheduler.add(job)
        return True

    def _start(self, job: Job) -> Sequence:
        sequence = Sequence(job, job.started, self.capacity.context, speculation=self._speculation)
        job.started += 1
        self._advance(sequence, sequence.start)
        return sequence

    def _step(self) -> None:
        for sequence in self.scheduler.running:
            if sequence.job.control.is_dropped(sequence.choice):
                self._advance(sequence, sequence.drop)
        self.scheduler.remove_finished()
        if step := self.scheduler.schedule(self._draft_threshold.value):
            self._forward(step)
        self.scheduler.remove_finished()
        for job in self._with_news:
            if job.ended == job.choices:
                self.cancel(job)
            job.flush()
        self._with_news.clear()

    def _forward(self, step: list[Scheduled]) -> None:
        segments = [segment for _, segment in step]
        *first_rows, wanted = accumulate((segment.wanted for segment in segments), initial=0)
        began = time.perf_counter()
        try:
            logits = self.runner.forward(segments)
            logits.prefetch_draws(
                draw
                for (sequence, segment), first_row in zip(step, first_rows, strict=True)
                for draw in sequence.likely_draws(segment, first_row)
            )
        except ModelError:
            raise
        except Exception:
            logs.exception("a step failed")
            self._fail_running()
            return
        seconds, rows = time.perf_counter() - began, sum(len(each.tokens) for each in segments)
        self._draft_threshold.record(seconds, rows, len(step), has_prefill=wanted < rows)
        for (sequence, segment), first_row in zip(step, first_rows, strict=True):
            self._advance(sequence, sequence.record, segment, logits, first_row)

    def _fail_running(self) -> None:
        """The step had published blocks that it may not have written, so no cached one is trusted."""
        self.scheduler.pool.forget()
        for sequence in self.scheduler.running:
            sequence.restart()
            self._advance(sequence, sequence.fail, RequestError("the model failed", status=500))

    def _advance(self, sequence: Sequence, action: Callable[..., None], *arguments: Any) -> None:
        """Run something that may end a sequence. Its failure ends that sequence alone."""
        try:
            action(*arguments)
        except RequestError as error:
            sequence.fail(error)
        except Exception:
            logs.exception("a sequence failed")
            sequence.fail(RequestError("generation failed", status=500))
        if sequence.ended:
            sequence.job.ended += 1
        self._with_news[sequence.job] = None
