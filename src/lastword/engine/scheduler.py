"""Continuous batching: which tokens of which sequences go into the next step.

A choice goes from *queued* (it costs nothing yet) to *waiting* (it has a `Sequence`, but no blocks)
to *running*. A running sequence always has blocks for all its tokens. One with a single token left
to compute is *decoding*, and gets a row in every step. One with more is in *prefill*, and shares
the rows that are left.

When blocks run out, the newest running sequence is *preempted*: it gives its blocks up and goes to
the front of the waiting queue. It keeps its tokens, its turn and its random key. So once it is
admitted again, it adopts what the prefix cache still holds, prefills the rest, and draws exactly
the token that it would have drawn.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from lastword.engine.job import Job
from lastword.engine.sequence import Sequence
from lastword.engine.state.blocks import BlockPool
from lastword.runners.interface import Capacity, Segment


class Scheduled(NamedTuple):
    sequence: Sequence
    segment: Segment


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        max_batch: int,
        start: Callable[[Job], Sequence],
        release: Callable[[int], None],
    ) -> None:
        """`start` makes a job's next choice. `release` is told the id of one that stops running."""
        self.pool = pool
        self.running: list[Sequence] = []
        """Oldest first."""
        self._waiting: deque[Sequence] = deque()
        self._queued: deque[Job] = deque()
        self._max_batch = min(max_batch, capacity.max_rows)
        self._capacity = capacity
        self._start = start
        self._release = release
        self._steps = 0
        self._starts_left = 0

    @property
    def idle(self) -> bool:
        return not (self.running or self._waiting or self._queued)

    def add(self, job: Job) -> None:
        self._queued.append(job)

    def remove_finished(self) -> None:
        """Free whatever has ended or was cancelled."""
        for sequence in [s for s in self.running if s.ended or s.job.cancelled]:
            self._stop_running(sequence)
        if self._waiting:
            self._waiting = deque(s for s in self._waiting if not s.job.cancelled)

    def schedule(self, draft_threshold: float) -> list[Scheduled]:
        """Decoding sequences get a row each, prefill shares the rest, and drafts fill what is left."""
        self._steps += 1
        self._grow_or_preempt()
        self._admit()
        decoding = [sequence for sequence in self.running if sequence.uncomputed == 1]
        spare_rows = self._capacity.max_rows - len(decoding)
        if any(sequence.is_past_prompt for sequence in self.running):
            spare_rows = min(spare_rows, self._capacity.prefill_chunk)
        step = []
        for sequence in self._prefill_order():
            if count := self._prefill_count(sequence, spare_rows):
                step.append(self._scheduled(sequence, count, []))
                spare_rows -= count
        for sequence in decoding:
            drafts = self._drafts(sequence, draft_threshold, spare_rows)
            step.append(self._scheduled(sequence, 1, drafts))
            spare_rows -= len(drafts)
        return step

    def _prefill_order(self) -> list[Sequence]:
        """Shortest first and oldest first by turns, so no prompt waits long and none starves."""
        prefilling = [sequence for sequence in self.running if sequence.uncomputed > 1]
        if self._steps % 2:
            prefilling.sort(key=lambda sequence: sequence.uncomputed)
        # Tokens that a grammar forced are part of a reply in progress, and go ahead of any prompt.
        prefilling.sort(key=lambda sequence: not sequence.is_past_prompt)
        return prefilling

    def _prefill_count(self, sequence: Sequence, spare_rows: int) -> int:
        # Another sequence may have published more of this prompt since it was admitted.
        if (cached := self._adopt_prefix(sequence)) > sequence.computed:
            sequence.skip_to(cached)
        if sequence.uncomputed <= spare_rows:
            return sequence.uncomputed
        # A chunk ends at a block's edge if it can, since only full blocks are shared.
        to_edge = spare_rows - (sequence.computed + spare_rows) % self.pool.size
        return to_edge if to_edge > 0 else spare_rows

    def _drafts(self, sequence: Sequence, threshold: float, spare_rows: int) -> list[int]:
        length, switch = len(sequence.tokens), self._capacity.long_rope_after
        if switch is not None and length <= switch:
            spare_rows = min(spare_rows, switch - length)  # Later tokens are of another variant.
        drafts = sequence.drafts(threshold, spare_rows)
        return drafts if drafts and self.pool.grow(sequence.table, length + len(drafts)) else []

    def _scheduled(self, sequence: Sequence, count: int, drafts: list[int]) -> Scheduled:
        table, start, end = sequence.table, sequence.computed, sequence.computed + count
        # Blocks are published before they are computed, since each layer writes every segment's
        # keys and values before any segment reads them.
        self.pool.publish(table, sequence.tokens, end)
        if sequence.is_scoring_prompt:
            wanted = count + len(drafts)
        else:
            wanted = 1 + len(drafts) if end == len(sequence.tokens) else 0
        tokens = sequence.tokens[start:end] + drafts
        segment = Segment(tokens, start, table.blocks, wanted, sequence.id, table.variant)
        return Scheduled(sequence, segment)

    def _grow_or_preempt(self) -> None:
        """Give each running sequence blocks for its new tokens, oldest first."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            variant = self._capacity.variant_for(len(sequence.tokens))
            if variant != sequence.table.variant:  # Its keys and values no longer hold.
                self.pool.release(sequence.table)
                sequence.restart()
                sequence.table.variant = variant
            if self.pool.grow(sequence.table, len(sequence.tokens)):
                index += 1
            else:
                self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        sequence.restart()
        self._waiting.appendleft(sequence)

    def _admit(self) -> None:
        # A choice that needs no logits ends at once and takes no slot, so starts have their own bound.
        self._starts_left = self._max_batch
        while len(self.running) < self._max_batch and (self._waiting or self._start_next_choice()):
            sequence = self._waiting[0]
            sequence.table.variant = self._capacity.variant_for(len(sequence.tokens))
            cached = self._adopt_prefix(sequence)
            if not self.pool.grow(sequence.table, len(sequence.tokens)):
                self.pool.release(sequence.table)
                return
            sequence.skip_to(cached)
            self.running.append(self._waiting.popleft())

    def _start_next_choice(self) -> bool:
        """Jobs take turns, so one with many choices does not shut out the rest."""
        while self._queued and self._starts_left:
            job = self._queued.popleft()
            if job.cancelled:
                continue
            self._starts_left -= 1
            sequence = self._start(job)
            if job.started < job.choices:
                self._queued.append(job)
            if not sequence.ended:
                self._waiting.append(sequence)
                return True
        return False

    def _adopt_prefix(self, sequence: Sequence) -> int:
        """Returns where the newly adopted blocks end, or 0."""
        return 0 if sequence.is_scoring_prompt else self.pool.adopt(sequence.table, sequence.tokens)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.publish(sequence.table, sequence.tokens, sequence.computed)
        self.pool.release(sequence.table)
        self._release(sequence.id)
