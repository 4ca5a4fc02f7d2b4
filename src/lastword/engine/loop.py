"""The engine's thread. A step is: schedule, run, record, deliver."""

import queue
import threading
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from lastword import logs
from lastword.core.errors import ModelError, RequestError
from lastword.core.events import Cause, End, Ending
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
        keep = settings.prefix_cache_tokens // capacity.block_size
        pool = BlockPool(
            capacity.block_count,
            capacity.block_size,
            capacity.block_count if capacity.reserved else keep,
            sharing=capacity.paged,
        )
        self.scheduler = Scheduler(pool, capacity, settings.max_batch, self._start, runner.release)
        self._price = DraftThreshold()
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: set[Job] = set()
        self._touched: dict[Job, None] = {}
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
            logs.exception(why := "the engine failed")
        with self._lock:
            self.alive, unfinished = False, list(self._open)
        error = RequestError(why, status=503)
        for job in unfinished:
            job.deliver([End(0, Ending(Cause.ERROR), error), job.usage])

    def _receive(self) -> bool:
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
            if sequence.choice in sequence.job.request.dropped:
                self._advance(sequence, sequence.drop)
        self.scheduler.remove_finished()
        if step := self.scheduler.schedule(self._price.value):
            self._forward(step)
        self.scheduler.remove_finished()
        for job in self._touched:
            if job.ended == job.choices:
                self.cancel(job)
            job.flush()
        self._touched.clear()

    def _forward(self, step: list[Scheduled]) -> None:
        segments = [segment for _, segment in step]
        firsts = accumulate((segment.wanted for segment in segments), initial=0)
        placed = [(*pair, row) for pair, row in zip(step, firsts, strict=False)]
        began = time.perf_counter()
        try:
            logits = self.runner.forward(segments)
            logits.prefetch_draws(
                draw for sequence, segment, row in placed for draw in sequence.draws(segment, row)
            )
        except ModelError:
            raise
        except Exception:
            logs.exception("a step failed")
            self.scheduler.pool.forget()
            for sequence in self.scheduler.running:
                sequence.restart()
                self._advance(sequence, sequence.fail, RequestError("the model failed", status=500))
            return
        rows, wanted = sum(len(s.tokens) for s in segments), sum(s.wanted for s in segments)
        self._price.record(time.perf_counter() - began, rows, len(step), has_prefill=wanted < rows)
        for sequence, segment, row in placed:
            self._advance(sequence, sequence.record, segment, logits, row)

    def _advance(self, sequence: Sequence, action: Callable[..., None], *arguments: Any) -> None:
        """Run something that may end a sequence. Its failure ends that sequence alone."""
        try:
            action(*arguments)
        except RequestError as error:
            sequence.fail(error)
        except Exception:
            logs.exception("a sequence failed")
            sequence.fail(RequestError("generation failed", status=500))
        sequence.job.ended += sequence.ended
        self._touched[sequence.job] = None
