"""Who gets a slot or KV blocks next, and who gives them up. The scheduler does the moving.

Between callers, shares are equal, and what one does not use is lent to the others. A caller's own
requests share its slots equally too. They take blocks in order of arrival, since a preemption
throws work away: only a much shorter request goes ahead, or preempts. So a batch of like requests
is computed no more often than it would be first come, first served.

Every rule that takes something away is one-sided, so two requests never preempt each other by
turns. The exception is deliberate: the oldest job in the engine, if it is passed over for long, gets
the *right of way*. Every job becomes the oldest in the end, and so none starves.

Say A runs `n: 64` in all 64 slots, and B asks for one token. A holds more slots than B would, so its
newest choice is paused, and keeps its blocks. B runs, and the choice goes on when B has ended.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeAlias

from lastword.engine.job import Job
from lastword.engine.sequence import Sequence
from lastword.engine.state.blocks import BlockPool

TIME_SLICE = 16
"""Steps for which a sequence keeps its slot, against a request with no better claim."""
PATIENCE = 64
"""Steps for which the oldest job may be passed over, and tokens that it may then write in peace."""
_MUCH_SHORTER = 2

Claim: TypeAlias = Sequence | Job
"""What wants to run. A job stands for its next choice, which has no sequence yet."""


def job_of(claim: Claim) -> Job:
    return claim if isinstance(claim, Job) else claim.job


def is_paused(claim: Claim) -> bool:
    return isinstance(claim, Sequence) and claim.is_paused


def is_much_shorter(job: Job, other: Job) -> bool:
    """What the other has written counts only against a job whose own length is known."""
    length = other.expected_tokens
    if job.request.generation.max_tokens is not None:
        length = max(length, other.prompt_tokens + other.completion_tokens)
    return _MUCH_SHORTER * job.expected_tokens <= length


@dataclass(eq=False)
class Caller:
    """One caller's work. Each list is in the order in which its members came to it."""

    name: str
    queued: list[Job] = field(default_factory=list)
    """Jobs with choices still to start."""
    waiting: list[Sequence] = field(default_factory=list)
    """Sequences with no slot. Those that are paused still hold their blocks."""
    running: list[Sequence] = field(default_factory=list)
    admissions: int = 0

    @property
    def paused(self) -> list[Sequence]:
        return [sequence for sequence in self.waiting if sequence.is_paused]

    def claims(self) -> list[Claim]:
        """Those to try, in order: the first of each line, and the shortest request of all."""
        without_blocks = [sequence for sequence in self.waiting if not sequence.is_paused]
        # In each line, the job with the fewest slots is first.
        firsts: list[Claim] = [
            min(line, key=attrgetter("job.running"))
            for line in (self.paused, without_blocks)
            if line
        ]
        if self.queued:
            firsts.append(min(self.queued, key=attrgetter("running")))
        shortest = self._shortest_unserved()
        if shortest is None:
            return firsts
        job, others = job_of(shortest), [claim for claim in firsts if claim is not shortest]
        # It goes ahead only every other time, so that a stream of short requests starves nothing.
        if self.admissions % 2 == 0 and is_much_shorter(job, job_of(firsts[0])):
            return [shortest, *others]
        if shortest in firsts:
            return firsts
        rivals = [*map(job_of, firsts), *(sequence.job for sequence in self.running)]
        return [*firsts, shortest] if any(is_much_shorter(job, each) for each in rivals) else firsts

    def _shortest_unserved(self) -> Claim | None:
        unserved: list[Claim] = [each for each in self.waiting if not each.job.running]
        if unstarted := [job for job in self.queued if not job.running]:
            unserved.append(min(unstarted, key=attrgetter("expected_tokens")))
        return min(unserved, key=lambda claim: job_of(claim).expected_tokens, default=None)


class Fairness:
    def __init__(self, callers: Collection[Caller], pool: BlockPool, slots: int) -> None:
        """`callers` is a live view of those that have work."""
        self.step = 0
        self.right_of_way: Job | None = None
        self._callers = callers
        self._pool = pool
        self._slots = slots
        self._oldest: Job | None = None
        self._admissions = 0
        self._passed_over = 0
        self._right_of_way_until = 0

    @property
    def paused(self) -> int:
        return sum(len(caller.paused) for caller in self._callers)

    def begin_step(self, oldest: Job | None) -> None:
        self.step += 1
        has_had_its_way = (
            self.right_of_way and self.right_of_way.completion_tokens >= self._right_of_way_until
        )
        if oldest is not self._oldest or has_had_its_way:
            self._oldest, self._passed_over, self.right_of_way = oldest, 0, None
        if oldest and not oldest.running:
            self._passed_over += 1
            if self._passed_over == PATIENCE:
                self.right_of_way = oldest
                self._right_of_way_until = oldest.completion_tokens + PATIENCE

    def next_caller(self, hopeful: list[Caller]) -> Caller:
        """The one with the fewest slots. Among equals, a newcomer is first every other time."""
        if self._admissions % 2:
            return min(hopeful, key=lambda each: len(each.running))
        return min(hopeful, key=lambda each: (len(each.running), each.admissions > 0))

    def note_served(self, caller: Caller) -> None:
        caller.admissions += 1
        self._admissions += 1

    def slot_victim(self, caller: Caller, claim: Claim) -> Sequence | None:
        """The running sequence whose slot is due to a claim, if there is one."""
        job = job_of(claim)
        richest = max(self._callers, key=lambda each: len(each.running))
        if self._is_overdue(job) or len(richest.running) > len(caller.running) + 1:
            return self._of_widest_job(richest.running)
        sibling = self._of_widest_job(caller.running)
        if sibling and sibling.job.running > job.running + 1:
            return sibling
        return None if job.running else self._whose_slice_is_over(caller, claim)

    def _whose_slice_is_over(self, caller: Caller, claim: Claim) -> Sequence | None:
        """Shares are as equal as whole slots allow, so what is left to share is time.

        Each newcomer adds to the sequences that hold memory. So a backlog stays in its queue once
        enough are paused, and only a much shorter request still comes in.
        """
        if isinstance(claim, Sequence) and claim.is_paused and not self._slice_is_over(claim):
            return None
        if caller.running:
            rivals, has_room = caller.running, len(caller.paused) < max(1, self._slots // 8)
        else:
            rivals = [sequence for each in self._callers for sequence in each.running]
            has_room = self.paused < self._slots
        due = [each for each in rivals if self._slice_is_over(each) and not self._is_safe(each)]
        if not (has_room or is_paused(claim)):
            due = [each for each in due if is_much_shorter(job_of(claim), each.job)]
        return min(due, key=lambda sequence: sequence.since_step, default=None)

    def block_victims(self, caller: Caller, claim: Sequence, needed: int) -> list[Sequence]:
        """Sequences whose blocks are due to a claim for `needed` more. Empty if too few are."""
        victims: list[Sequence] = []
        for victim in self._owing_blocks(caller, claim, needed, victims):
            victims.append(victim)
            if self._pool.available + self._freed_by(victims) >= needed:
                return victims
        return []

    def growth_victim(self) -> Sequence:
        """The sequence to preempt when the running ones need more blocks than there are."""
        by_wealth = sorted(self._callers, key=lambda each: -self._pool.held[each.name])
        return next(victim for each in by_wealth for victim in self._preemption_order(each))

    def _owing_blocks(
        self, caller: Caller, claim: Sequence, needed: int, taken: list[Sequence]
    ) -> Iterator[Sequence]:
        """Candidates in order. `taken` grows as they are accepted."""
        held, share = self._pool.held, self._pool.limit // len(self._callers)
        is_overdue = self._is_overdue(claim.job)
        if is_overdue or held[caller.name] + needed <= share:
            for other in sorted(self._callers, key=lambda each: -held[each.name]):
                left = held[other.name] + self._freed_by(taken)
                for victim in self._preemption_order(other):
                    if not is_overdue and left - self._freed_by(taken) <= share:
                        break
                    if victim is not claim:
                        yield victim
        elif not claim.job.running:
            for victim in self._preemption_order(caller):
                if is_much_shorter(claim.job, victim.job):
                    yield victim

    def _preemption_order(self, caller: Caller) -> list[Sequence]:
        """Paused ones, then those of the job with most slots, and the newest of them first."""
        running = [sequence for sequence in caller.running if not self._is_safe(sequence)]
        running.sort(key=lambda sequence: (sequence.job.running, sequence.id), reverse=True)
        return [*reversed(caller.paused), *running]

    def _of_widest_job(self, running: list[Sequence]) -> Sequence | None:
        exposed = [sequence for sequence in running if not self._is_safe(sequence)]
        return max(exposed, key=lambda sequence: (sequence.job.running, sequence.id), default=None)

    def _freed_by(self, victims: list[Sequence]) -> int:
        return self._pool.freed_by([victim.table for victim in victims])

    def _slice_is_over(self, sequence: Sequence) -> bool:
        return self.step - sequence.since_step >= TIME_SLICE

    def _is_overdue(self, job: Job) -> bool:
        return job is self.right_of_way and not job.running

    def _is_safe(self, sequence: Sequence) -> bool:
        """The right of way covers one sequence: the job's last that still runs."""
        return sequence.job is self.right_of_way and sequence.job.running == 1
