"""The engine's thread. A step is: schedule, run, record, deliver.

Jobs come in through a queue, and events go out through each job's `deliver`. Everything else here
belongs to the one thread. A failure ends as little as it can: one sequence if it came from that
sequence's own logic or tokens, and all only if the runner is lost. To learn whose tokens made a step
fail, its segments are run again one at a time.
"""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from itertools import accumulate
from typing import Any

from lastword import logs
from lastword.core.errors import ModelError, RequestError
from lastword.engine.drafts.draft_model import DraftModel
from lastword.engine.drafts.drafter import Drafter
from lastword.engine.drafts.prediction_head import PredictionHead
from lastword.engine.job import Job
from lastword.engine.scheduler import Scheduled, Scheduler
from lastword.engine.sequence import Sequence
from lastword.engine.state.blocks import BlockPool
from lastword.engine.state.budget import Holding, KvBudget
from lastword.engine.state.snapshots import take_snapshot
from lastword.runners.interface import Capacity, Runner, blocks_within
from lastword.settings import EngineSettings


class _Signal(Enum):
    WAKE = auto()
    STOP = auto()


class Engine:
    def __init__(
        self,
        runner: Runner,
        settings: EngineSettings,
        budget: KvBudget | None = None,
        draft_model: DraftModel | None = None,
    ) -> None:
        """`budget` is given if the KV cache's memory is shared with other engines."""
        self.runner = runner
        self.alive = True
        capacity = runner.capacity
        if draft_model:
            capacity = _shared(capacity, draft_model.runner.capacity)
        context = min(capacity.context, settings.max_context or capacity.context)
        self.capacity = capacity = replace(capacity, context=context)
        self._budget = budget
        self._speculation = settings.speculation and capacity.paged
        pool = BlockPool(capacity, settings.prefix_cache_tokens, runner.copy)
        head = PredictionHead(runner.predict, capacity, pool) if runner.predict else None
        self._drafter = Drafter(draft_model or head)
        self.scheduler = Scheduler(
            pool, capacity, settings.max_batch, self._start, runner.release, self._drafter
        )
        self._inbox: queue.SimpleQueue[Job | _Signal] = queue.SimpleQueue()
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
        self._inbox.put(_Signal.STOP)
        self._thread.join()

    def _run(self) -> None:
        why = "the engine was stopped"
        try:
            self._keep_to_budget()
            while self._receive():
                self._step()
                self._keep_to_budget()
        except Exception:
            why = "the engine failed"
            logs.exception(why)
        with self._lock:
            self.alive = False
            unfinished, self._open = self._open, set()
        for job in unfinished:
            job.abort(RequestError(why, status=503))
        self._with_news.clear()
        self.scheduler.clear()
        if self._budget:
            self._budget.leave(self._wake)
        self._drafter.close()
        self.runner.close()

    def _receive(self) -> bool:
        """Take in new jobs, waiting for one if there is nothing to do. False means stop."""
        must_wait = self.scheduler.idle
        while must_wait or not self._inbox.empty():
            received, must_wait = self._inbox.get(), False
            if received is _Signal.STOP:
                return False
            if isinstance(received, Job):
                self.scheduler.add(received)
        return True

    def _wake(self) -> None:
        self._inbox.put(_Signal.WAKE)

    def _keep_to_budget(self) -> None:
        if not self._budget:
            return
        pool, size = self.scheduler.pool, self.capacity.block_bytes
        holding = Holding(pool.in_use * size, pool.resident * size, self.scheduler.lacks_blocks)
        allowance = self._budget.report(self._wake, holding)
        pool.limit = min(pool.total, allowance.use // size)
        if holding.resident > max(allowance.keep, holding.in_use):
            self.runner.discard(pool.trim(allowance.keep // size))
            self._drafter.trim(pool.resident * pool.size)
            self._budget.report(self._wake, holding._replace(resident=pool.resident * size))

    def _start(self, job: Job) -> Sequence | None:
        choice, job.started = job.started, job.started + 1
        try:
            sequence = Sequence(job, choice, self.capacity.context, speculation=self._speculation)
        except Exception as failure:
            job.fail(choice, _request_error(failure))
            self._with_news[job] = None
            return None
        self._advance(sequence, sequence.start)
        return None if sequence.ended else sequence

    def _step(self) -> None:
        for sequence in self.scheduler.running:
            if sequence.job.control.is_dropped(sequence.choice):
                self._advance(sequence, sequence.drop)
        self.scheduler.remove_finished()
        if step := self.scheduler.schedule():
            self._compute(step)
        self.scheduler.remove_finished()
        for job in self._with_news:
            if job.is_over:
                self.cancel(job)
            job.flush()
        self._with_news.clear()

    def _compute(self, step: list[Scheduled]) -> None:
        # Blocks can take a failed step again, but a model's own cache would take the tokens twice.
        is_together = self.capacity.paged and len(step) > 1
        if is_together and self._forward(step):
            return
        distrusted: set[str] = set()
        for scheduled in step:
            sequence = scheduled.sequence
            if sequence.job.caller not in distrusted and not self._forward([scheduled]):
                self._advance(sequence, sequence.fail, RequestError("the model failed", status=500))
                distrusted.add(sequence.job.caller)
        for caller in distrusted:
            self.scheduler.distrust(caller)

    def _forward(self, step: list[Scheduled]) -> bool:
        """Run segments in one pass, and record the result. False means that the pass failed."""
        segments = [segment for _, segment in step]
        *first_rows, _ = accumulate((segment.wanted for segment in segments), initial=0)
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
            return False
        self._drafter.step_time.record(segments, time.perf_counter() - began)
        for (sequence, segment), first_row in zip(step, first_rows, strict=True):
            self._advance(sequence, sequence.record, segment, logits, first_row)
            if segment.state:
                take_snapshot(self.scheduler.pool, sequence, segment)
        return True

    def _advance(self, sequence: Sequence, action: Callable[..., None], *arguments: Any) -> None:
        """Run something that may end a sequence. Its failure ends that sequence alone."""
        try:
            action(*arguments)
        except Exception as failure:
            sequence.fail(_request_error(failure))
        if sequence.ended:
            sequence.job.ended.add(sequence.choice)
        self._with_news[sequence.job] = None


def _shared(capacity: Capacity, draft: Capacity) -> Capacity:
    """Within the same memory, each block also pays for the draft model's copy of its tokens."""
    if capacity.reserved:
        return capacity
    token_bytes = draft.block_bytes * (1 + draft.window_blocks) / draft.block_size
    tokens = capacity.block_size / (1 + capacity.window_blocks)
    block_bytes = capacity.block_bytes + int(token_bytes * tokens)
    count = blocks_within(capacity.block_count * capacity.block_bytes, block_bytes)
    return replace(capacity, block_count=count, block_bytes=block_bytes).within_blocks()


def _request_error(failure: Exception) -> RequestError:
    """Call this while handling the exception."""
    if isinstance(failure, RequestError):
        return failure
    logs.exception("a sequence failed")
    return RequestError("generation failed", status=500)
