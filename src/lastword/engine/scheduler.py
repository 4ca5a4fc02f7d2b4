"""Continuous batching: which tokens of which sequences go into the next step.

A choice goes from *queued* (it costs nothing yet) to *waiting* (it has a `Sequence`, but no slot)
to *running*. A running sequence always has blocks for all its tokens. One with a single token left
to compute is *decoding*, and gets a row in every step, unless its caller has so many that another's
would be slowed. One with more is in *prefill*, and shares the rows that are left.

A running sequence can be sent back to wait in two ways, and `fairness.py` says which one is. If its
slot is wanted, it is *paused*: it keeps its blocks, and loses nothing. If its blocks are wanted, it
is *preempted*. It still keeps its tokens, its turn and its random key. So once it is admitted again,
it adopts what the prefix cache still holds, prefills the rest, and draws exactly the token that it
would have drawn.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from lastword.engine.drafts.drafter import Drafter
from lastword.engine.fairness import Caller, Claim, Fairness, is_much_shorter, is_paused, job_of
from lastword.engine.job import Job
from lastword.engine.sequence import Sequence
from lastword.engine.state.blocks import BlockPool
from lastword.engine.state.snapshots import next_snapshot
from lastword.runners.interface import Capacity, Segment

_RETRY_STEPS = 4
"""If nothing has come or gone, refused claims are tried again only this often."""
_LEAST_CHUNK = 8
"""However slow steps are, a prompt gets this many rows."""


class Scheduled(NamedTuple):
    sequence: Sequence
    segment: Segment


class _Outcome(Enum):
    SERVED = auto()
    NO_SLOT = auto()
    NO_BLOCKS = auto()


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        max_batch: int,
        start: Callable[[Job], Sequence | None],
        release: Callable[[int], None],
        drafter: Drafter,
    ) -> None:
        """`start` makes a job's next choice, or returns None if that has ended at once.

        `release` is told the id of a sequence that has lost its blocks.
        """
        self.pool = pool
        self.running: list[Sequence] = []
        """In the order in which they got their slots."""
        self.lacks_blocks = False
        """Some sequence is waiting for blocks."""
        self._callers: dict[str, Caller] = {}
        self._jobs: dict[Job, int] = {}
        """How many choices each has left, oldest job first."""
        self._max_batch = min(max_batch, capacity.max_rows)
        self._fairness = Fairness(self._callers.values(), pool, self._max_batch)
        self._capacity = capacity
        self._start = start
        self._release = release
        self._drafter = drafter
        self._turns = itertools.count(1)
        self._has_changed = False
        self._start_costs: Counter[Caller] = Counter()

    @property
    def idle(self) -> bool:
        return not self._callers

    def add(self, job: Job) -> None:
        self._callers.setdefault(job.caller, Caller(job.caller)).queued.append(job)
        self._jobs[job] = job.choices
        self._has_changed = True

    def remove_finished(self) -> None:
        """Free whatever has ended or was cancelled."""
        for sequence in [s for s in self.running if s.ended or s.job.cancelled]:
            self._remove(sequence)
        for caller in list(self._callers.values()):
            for sequence in [s for s in caller.waiting if s.job.cancelled]:
                self._remove(sequence)
            if not (caller.running or caller.waiting or caller.queued):
                del self._callers[caller.name]
        self.lacks_blocks &= not self.idle

    def clear(self) -> None:
        """Let go of every job, and so of all that they refer to."""
        for held in (self._callers, self._jobs, self.running, self._start_costs):
            held.clear()
        self._fairness.begin_step(None)

    def distrust(self, caller_name: str) -> None:
        """A caller's segment failed, after it had published blocks that it may not have written."""
        for sequence in list(self._callers[caller_name].running):
            sequence.restart()
            if sequence.ended:
                self._remove(sequence)
            else:
                self._preempt(sequence)
        self.pool.forget()

    def schedule(self) -> list[Scheduled]:
        """Decoding sequences get a row each, prefill shares the rest, and drafts fill what is left."""
        self._fairness.begin_step(next(iter(self._jobs), None))
        self._grow_or_preempt()
        if self._has_changed or not self.running or self._fairness.step % _RETRY_STEPS == 0:
            self._admit()
        decoding = self._decoding()
        spare_rows = self._capacity.max_rows - len(decoding)
        is_streaming = any(sequence.is_past_prompt for sequence in self.running)
        if is_streaming:
            spare_rows = min(spare_rows, self._capacity.prefill_chunk)
        step: list[Scheduled] = []
        if any(sequence.uncomputed > 1 for sequence in self.running):
            if sum(bool(caller.running) for caller in self._callers.values()) > 1:
                spare_rows = -(-spare_rows // 2)  # Each caller waits for the others' rows too.
            if is_streaming:
                spare_rows = min(spare_rows, self._timely_rows(len(decoding)))
            spare_rows = self._prefill(step, spare_rows)
        if decoding:
            rows = len(decoding) + sum(len(segment.tokens) for _, segment in step)
            limits = {sequence: self._draft_limit(sequence) for sequence in decoding}
            proposed = self._drafter.propose(limits, rows, spare_rows)
            for sequence, drafts in zip(decoding, proposed, strict=True):
                fits = drafts and self._grow(sequence, len(drafts))
                step.append(self._scheduled(sequence, 1, drafts if fits else []))
        return step

    def _decoding(self) -> list[Sequence]:
        """A caller with far more of them than another has its sequences take turns."""
        decoding = [sequence for sequence in self.running if sequence.uncomputed == 1]
        counts = [len(caller.running) for caller in self._callers.values() if caller.running]
        if len(counts) < 2:
            return decoding
        fewest = min(counts)
        share = max(fewest, self._timely_rows(fewest) // (len(counts) - 1))
        resting: set[Sequence] = set()
        for caller in self._callers.values():
            own = [sequence for sequence in caller.running if sequence.uncomputed == 1]
            own.sort(key=lambda sequence: sequence.last_turn)
            resting.update(own[share:])
            for sequence in own[:share]:
                sequence.last_turn = next(self._turns)
        return [sequence for sequence in decoding if sequence not in resting]

    def _timely_rows(self, decoding: int) -> int:
        """The most other rows for which running streams should wait, going by measured steps."""
        stretch = self._capacity.prefill_stretch
        if stretch is None:
            return self._capacity.max_rows
        return max(_LEAST_CHUNK, self._drafter.step_time.prompt_rows(max(decoding, 1), stretch))

    def _prefill(self, step: list[Scheduled], spare_rows: int) -> int:
        """Share rows equally between callers, add their segments, and return the rows left."""
        lines = [line for each in self._callers.values() if (line := self._prefill_order(each))]
        # Those that need least go first, so that the others get what they leave.
        lines.sort(key=lambda line: sum(sequence.uncomputed for sequence in line))
        for served, line in enumerate(lines):
            share = -(-spare_rows // (len(lines) - served))
            for sequence in line:
                cost = self._capacity.row_cost(sequence.computed)
                if count := self._prefill_count(sequence, -(-share // cost)):
                    step.append(self._scheduled(sequence, count, []))
                    spent = min(count * cost, share)
                    share, spare_rows = share - spent, spare_rows - spent
        return spare_rows

    def _prefill_order(self, caller: Caller) -> list[Sequence]:
        """Shortest first and oldest first by turns, so no prompt waits long and none starves."""
        prefilling = [sequence for sequence in caller.running if sequence.uncomputed > 1]
        if self._fairness.step % 2:
            prefilling.sort(key=lambda sequence: sequence.uncomputed)
        # Tokens that a grammar forced are part of a reply in progress, and go ahead of any prompt.
        prefilling.sort(key=lambda sequence: not sequence.is_past_prompt)
        return prefilling

    def _prefill_count(self, sequence: Sequence, spare_rows: int) -> int:
        # Another sequence may have published more of this prompt since it was admitted.
        if (cached := self._adopt_prefix(sequence)) > sequence.computed:
            sequence.skip_to(cached)
            if not self._grow(sequence):
                return 0
        if self._capacity.state_blocks:
            stop = next_snapshot(sequence, sequence.computed, self.pool.size)
            spare_rows = min(spare_rows, stop - sequence.computed)
        if sequence.uncomputed <= spare_rows:
            return sequence.uncomputed
        # A chunk ends at a block's edge if one is near, since only full blocks are shared.
        to_edge = spare_rows - (sequence.computed + spare_rows) % self.pool.size
        return to_edge if 3 * to_edge >= 2 * spare_rows else spare_rows

    def _draft_limit(self, sequence: Sequence) -> int:
        limit = min(max(0, sequence.tokens_left - 1), self._capacity.max_drafts)
        length, switch = len(sequence.tokens), self._capacity.long_rope_after
        if switch is not None and length <= switch:
            return min(limit, switch - length)  # Later tokens are of another variant.
        return limit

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
        return Scheduled(sequence, table.segment(tokens, start, wanted, sequence.id, len(drafts)))

    def _grow(self, sequence: Sequence, drafts: int = 0) -> bool:
        return self.pool.grow(sequence.table, len(sequence.tokens) + drafts, sequence.computed)

    def _grow_or_preempt(self) -> None:
        """Give each running sequence blocks for its new tokens, within the pool's limit."""
        while self.pool.available < 0 and len(self.running) + self._fairness.paused > 1:
            self._preempt(self._fairness.growth_victim())
        for sequence in list(self.running):
            self._check_variant(sequence)
            while sequence.is_running and not self._grow(sequence):
                self._preempt(self._fairness.growth_victim())

    def _check_variant(self, sequence: Sequence) -> None:
        variant = self._capacity.variant_for(len(sequence.tokens))
        if variant != sequence.table.variant:
            if sequence.table.blocks:  # Its keys and values no longer hold.
                self.pool.release(sequence.table)
                sequence.restart()
            sequence.table.variant = variant

    def _admit(self) -> None:
        """Serve the caller with the fewest slots, again and again, until nobody can be served."""
        self._has_changed = self.lacks_blocks = False
        self._start_costs.clear()
        hopeful = [each for each in self._callers.values() if each.waiting or each.queued]
        self._forget_cancelled()
        while hopeful:
            caller = self._fairness.next_caller(hopeful)
            if self._serve(caller):
                self._fairness.note_served(caller)
                self._callers[caller.name] = self._callers.pop(caller.name)  # Last among equals.
            else:
                hopeful.remove(caller)

    def _forget_cancelled(self) -> None:
        for job in [job for job in self._jobs if job.cancelled]:
            del self._jobs[job]
            if (caller := self._callers.get(job.caller)) and job in caller.queued:
                caller.queued.remove(job)

    def _serve(self, caller: Caller) -> bool:
        """Serve one claim. One that is waiting for blocks is passed only by those that need few."""
        blocked: Job | None = None
        for claim in self._claims(caller):
            if blocked and not (is_paused(claim) or is_much_shorter(job_of(claim), blocked)):
                continue
            outcome = self._try(caller, claim)
            if outcome is _Outcome.SERVED:
                return True
            if outcome is _Outcome.NO_BLOCKS:
                blocked, self.lacks_blocks = blocked or job_of(claim), True
        return False

    def _claims(self, caller: Caller) -> Iterator[Claim]:
        overdue = self._fairness.right_of_way
        if overdue and overdue.caller == caller.name and not overdue.running:
            own: list[Claim] = [*caller.waiting, *caller.queued]
            yield from [claim for claim in own if job_of(claim) is overdue][:1]
        yield from caller.claims()

    def _try(self, caller: Caller, claim: Claim) -> _Outcome:
        victim = None
        if len(self.running) >= self._max_batch:
            victim = self._fairness.slot_victim(caller, claim)
            if victim is None:
                return _Outcome.NO_SLOT
        if isinstance(claim, Sequence):
            sequence = claim
        elif self._start_costs[caller] >= self._max_batch:
            # A choice that needs no logits takes no slot, so starts have their own bound.
            self._has_changed = True
            return _Outcome.NO_SLOT
        elif started := self._start_choice(caller, claim):
            sequence = started
        else:
            return _Outcome.SERVED
        if not self._give_blocks(caller, sequence):
            return _Outcome.NO_BLOCKS
        caller.waiting.remove(sequence)
        for line in (caller.running, self.running):
            line.append(sequence)
        sequence.set_running(self._fairness.step, running=True)
        if victim and len(self.running) > self._max_batch:
            self._pause(victim)
        return _Outcome.SERVED

    def _start_choice(self, caller: Caller, job: Job) -> Sequence | None:
        self._start_costs[caller] += job.start_cost
        sequence = self._start(job)
        caller.queued.remove(job)
        if job.started < job.choices:
            caller.queued.append(job)
        if sequence:
            caller.waiting.append(sequence)
        else:
            self._count_ended(job)
        return sequence

    def _give_blocks(self, caller: Caller, sequence: Sequence) -> bool:
        self._check_variant(sequence)
        table, length = sequence.table, len(sequence.tokens)
        was_paused = sequence.is_paused
        cached = sequence.computed if was_paused else self._adopt_prefix(sequence)
        if not self.pool.grow(table, length, cached):
            needed = self.pool.needed(table, length, cached)
            for victim in self._fairness.block_victims(caller, sequence, needed):
                self._preempt(victim)
            if not self.pool.grow(table, length, cached):
                if was_paused:
                    self._preempt(sequence)  # Or paused sequences could wait for each other.
                else:
                    self.pool.release(table)
                return False
        sequence.skip_to(cached)
        return True

    def _adopt_prefix(self, sequence: Sequence) -> int:
        """Returns where the newly adopted blocks end, or 0."""
        return 0 if sequence.is_scoring_prompt else self.pool.adopt(sequence.table, sequence.tokens)

    def _pause(self, sequence: Sequence) -> None:
        """A runner may keep more than blocks for a sequence, so only so many can be paused."""
        if self._fairness.paused >= self._max_batch:
            self._preempt(sequence)
        else:
            self._leave_line(sequence).waiting.append(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._free_blocks(sequence)
        sequence.restart()
        self._leave_line(sequence).waiting.insert(0, sequence)

    def _remove(self, sequence: Sequence) -> None:
        self._free_blocks(sequence)
        self._leave_line(sequence)
        self._count_ended(sequence.job)

    def _count_ended(self, job: Job) -> None:
        left = self._jobs.get(job, 0) - 1
        if left > 0:
            self._jobs[job] = left
        else:
            self._jobs.pop(job, None)

    def _leave_line(self, sequence: Sequence) -> Caller:
        caller = self._callers[sequence.job.caller]
        if sequence.is_running:
            for line in (caller.running, self.running):
                line.remove(sequence)
            sequence.set_running(self._fairness.step, running=False)
        else:
            caller.waiting.remove(sequence)
        return caller

    def _free_blocks(self, sequence: Sequence) -> None:
        self.pool.publish(sequence.table, sequence.tokens, sequence.computed)
        self.pool.release(sequence.table)
        self._release(sequence.id)
        self._drafter.release(sequence.id)
        self._has_changed = True
