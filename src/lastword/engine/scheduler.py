"""Which tokens of which sequences go into the next step."""

from collections import deque
from collections.abc import Callable

from lastword.engine.blocks import BlockPool
from lastword.engine.job import Job
from lastword.engine.runner import Capacity, Segment
from lastword.engine.sequence import Sequence


class Scheduler:
    def __init__(
        self, pool: BlockPool, capacity: Capacity, max_batch: int, start: Callable[[Job], Sequence]
    ) -> None:
        """`start` makes a job's next choice. A choice costs nothing until it has a slot."""
        self._switch_at = capacity.switch_at or capacity.context
        self.pool = pool
        self.running: list[Sequence] = []
        self._jobs: deque[Job] = deque()
        self._displaced: deque[Sequence] = deque()
        self._max_batch = min(max_batch, capacity.max_rows)
        self._capacity = capacity
        self._start = start
        self._steps = self._starts_left = 0

    @property
    def idle(self) -> bool:
        return not (self.running or self._displaced or self._jobs)

    def add(self, job: Job) -> None:
        self._jobs.append(job)

    def sweep(self) -> None:
        """Free whatever has ended or was cancelled."""
        for sequence in [s for s in self.running if s.ended or s.job.cancelled]:
            self._release(sequence)
        if self._displaced:
            self._displaced = deque(s for s in self._displaced if not s.job.cancelled)

    def schedule(self, least_chance: float) -> list[tuple[Sequence, Segment]]:
        """Writers get a row each, prompts share what is left, and guesses fill a step of writers."""
        self._steps += 1
        # A choice that needs no logits ends at once and takes no slot, so starts have their own bound.
        self._starts_left = self._max_batch
        self._make_room()
        self._admit()
        writers = [s for s in self.running if s.pending == 1]
        readers = [s for s in self.running if s.pending > 1]
        # In turn: so a short prompt never waits long, and a long one never starves.
        if self._steps % 2:
            readers.sort(key=lambda sequence: sequence.pending)
        readers.sort(key=lambda sequence: not sequence.replying)  # Forced tokens are not a prompt.
        spare = self._capacity.max_rows - len(writers)
        if any(sequence.replying for sequence in self.running):
            spare = min(spare, self._capacity.smooth_rows)
        step = []
        for sequence in readers:
            self._adopt(sequence)
            count = min(sequence.pending, spare)
            if count < sequence.pending:  # Stop at a block's edge, where others can take it up.
                count = max(count - (sequence.computed + count) % self.pool.size, 0) or count
            if count:
                step.append((sequence, self._segment(sequence, count, [])))
                spare -= count
        for sequence in writers:
            guesses = sequence.guesses(
                least_chance,
                spare if sequence.table.far else min(spare, self._switch_at - len(sequence.tokens)),
            )
            if guesses and not self.pool.grow(sequence.table, len(sequence.tokens) + len(guesses)):
                guesses = []
            step.append((sequence, self._segment(sequence, 1, guesses)))
            spare -= len(guesses)
        return step

    def _segment(self, sequence: Sequence, count: int, guesses: list[int]) -> Segment:
        start, end = sequence.computed, sequence.computed + count
        # Published before it is computed: a later segment of this same step may read it.
        self.pool.publish(sequence.table, sequence.tokens, end)
        wanted = len(guesses) + (count if sequence.scoring_prompt else end == len(sequence.tokens))
        return Segment(
            sequence.tokens[start:end] + guesses,
            start,
            sequence.table.blocks,
            wanted,
            sequence.table.far,
        )

    def _make_room(self) -> None:
        """Oldest first. The newest sequence gives its blocks up, and is computed again later."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.tokens) > self._switch_at and not sequence.table.far:
                self.pool.release(sequence.table)  # Its keys and values no longer hold.
                sequence.restart()
                sequence.table.far = True
            if self.pool.grow(sequence.table, len(sequence.tokens)):
                index += 1
            else:
                self._displaced.appendleft(self.running[-1])
                self._release(self.running[-1])
                self._displaced[0].restart()

    def _admit(self) -> None:
        while len(self.running) < self._max_batch and (self._displaced or self._next_choice()):
            sequence = self._displaced[0]
            sequence.table.far = len(sequence.tokens) > self._switch_at
            cached = (
                0 if sequence.scoring_prompt else self.pool.adopt(sequence.table, sequence.tokens)
            )
            if not self.pool.grow(sequence.table, len(sequence.tokens)):
                self.pool.release(sequence.table)
                return
            sequence.skip_to(cached)
            self.running.append(self._displaced.popleft())

    def _next_choice(self) -> bool:
        """Jobs take turns, so one with many choices does not shut out the rest."""
        while self._jobs and self._starts_left:
            job = self._jobs.popleft()
            if job.cancelled:
                continue
            self._starts_left -= 1
            sequence = self._start(job)
            if job.started < job.choices:
                self._jobs.append(job)
            if not sequence.ended:
                self._displaced.append(sequence)
                return True
        return False

    def _adopt(self, sequence: Sequence) -> None:
        if not sequence.scoring_prompt:
            end = self.pool.adopt(sequence.table, sequence.tokens)
            if end > sequence.computed:
                sequence.skip_to(end)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.publish(sequence.table, sequence.tokens, sequence.computed)
        self.pool.release(sequence.table)
