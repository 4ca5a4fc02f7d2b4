"""One step of the model, shared between threads without a barrier.

Each operation is cut into tasks, and each thread owns a run of them, so it reads weights in order.
A thread that runs out steals from the end of another's run. It waits for *tasks* to finish, never
for *threads* to arrive: a helper that is asleep or has lost its core holds nobody up.

A cursor packs (epoch, end, next) into one word. A helper that is still in an old step cannot claim
a task, because its epoch is wrong.
"""

from typing import NamedTuple

from llvmlite import ir

from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I64, Builder
from lastword.runners.cpu.kernels.language import entry, external, int8s, kernel, primitive, reader
from lastword.runners.cpu.kernels.vectors import prefetch
from lastword.runners.cpu.layout import LINE
from lastword.runners.cpu.plan import Plan, Stage
from lastword.runners.cpu.pointers import WORD, BytePointer, Int64Pointer

STAGE_WORDS = len(Stage._fields)
LINE_WORDS = LINE // WORD
FIELD = 20
"""Bits in a cursor for each of `end` and `next`."""
FIELD_MASK = (1 << FIELD) - 1
EPOCH_MASK = (1 << 23) - 1
SPINS = 400
"""Pauses before a waiting thread starts to offer its core to others."""
IDLE_YIELDS = 6000
"""Offers, a few milliseconds' worth, before an idle helper goes to sleep."""

spin_hint = external("spin_hint", 0)
sched_yield = external("sched_yield", 0)
plan_at, stage_at = reader(Plan), reader(Stage)


@primitive
def _read(b: Builder, address: Int64Pointer) -> int:
    return b.load_atomic(emit.pointer(b, I64, address), "acquire", 8)


@primitive
def _publish(b: Builder, address: Int64Pointer, value: int) -> None:
    b.store_atomic(value, emit.pointer(b, I64, address), "release", 8)


@primitive
def _subtract(b: Builder, address: Int64Pointer, amount: int) -> None:
    b.atomic_rmw("sub", emit.pointer(b, I64, address), amount, "acq_rel")


@primitive
def _replace(b: Builder, address: Int64Pointer, expected: int, value: int) -> bool:
    outcome = b.cmpxchg(emit.pointer(b, I64, address), expected, value, "acq_rel", "acquire")
    return b.extract_value(outcome, 1)


@primitive
def _run_task(
    b: Builder, function: int, operation: BytePointer, task: int, rows: int, scratch: BytePointer
) -> None:
    kind = ir.FunctionType(I64, [I64] * 4)
    b.call(b.inttoptr(function, kind.as_pointer()), [operation, task, rows, scratch])


@kernel
def _cursor(plan: Plan, thread: int, index: int) -> Int64Pointer:
    return plan.cursors + (thread * (plan.stage_count + LINE_WORDS) + index)


@kernel
def _claim(cursor: Int64Pointer, epoch: int, own: bool) -> int:
    """The next task of a run, from its start for the owner and its end for others; or -1."""
    while True:
        word = _read(cursor)
        start, end = word & FIELD_MASK, word >> FIELD & FIELD_MASK
        if word >> 2 * FIELD != epoch or start == end:
            return -1
        if _replace(cursor, word, word + 1 if own else word - (1 << FIELD)):
            return start if own else end - 1


@kernel
def _task_count(stage: Stage) -> int:
    return min(stage.units[0] * stage.tasks_per_unit, stage.task_limit)


class Upcoming(NamedTuple):
    """The weights that a thread will read next."""

    start: BytePointer
    plane_bytes: int


@kernel
def _upcoming(plan: Plan, index: int, thread: int) -> Upcoming:
    for following in range(index + 1, plan.stage_count):
        stage = stage_at(plan.stages + following * STAGE_WORDS)
        if stage.weights:
            first_task = stage.task_limit * thread // plan.threads
            start = stage.weights + stage.plane_bytes // stage.task_limit * first_task
            return Upcoming(start, stage.plane_bytes)
    return Upcoming(int8s(plan.stages), 0)


@kernel
def _work(plan: Plan, thread: int, epoch: int) -> None:
    scratch = plan.scratch + thread * plan.scratch_bytes
    ahead, plane_bytes = _upcoming(plan, 0, thread)
    for index in range(plan.stage_count):
        stage = stage_at(plan.stages + index * STAGE_WORDS)
        unfinished = plan.unfinished + index * LINE_WORDS
        for offset in range(plan.threads):
            cursor = _cursor(plan, (thread + offset) % plan.threads, index)
            done, task = 0, _claim(cursor, epoch, offset == 0)
            while task >= 0:
                _run_task(stage.kernel, stage.operation, task, stage.rows[0], scratch)
                done, task = done + 1, _claim(cursor, epoch, offset == 0)
            if done:
                _subtract(unfinished, done)
            if _read(unfinished) == 0:
                break
        if stage.weights:
            ahead, plane_bytes = _upcoming(plan, index, thread)
        spins = 0
        while _read(unfinished):
            if _read(plan.epoch) != epoch:
                return
            spins += 1
            if spins > SPINS:
                sched_yield()
                continue
            for plane in range(4):  # Keep memory busy while waiting.
                prefetch(ahead + plane * plane_bytes)
                prefetch(ahead + plane * plane_bytes + LINE)
            ahead += 2 * LINE
            spin_hint()


@entry
def lead(address: Int64Pointer, first: int, stop: int) -> int:
    """Run one step to its end. Stages outside the range have no tasks."""
    plan = plan_at(address)
    epoch = plan.epoch[0] % EPOCH_MASK + 1
    for index in range(plan.stage_count):
        stage = stage_at(plan.stages + index * STAGE_WORDS)
        tasks = _task_count(stage) if first <= index < stop else 0
        _publish(plan.unfinished + index * LINE_WORDS, tasks)
        for thread in range(plan.threads):
            start, end = tasks * thread // plan.threads, tasks * (thread + 1) // plan.threads
            _publish(_cursor(plan, thread, index), (epoch << FIELD | end) << FIELD | start)
    _publish(plan.epoch, epoch)
    _work(plan, 0, epoch)
    return 0


@entry
def assist(address: Int64Pointer, thread: int) -> int:
    """Join each step as it starts, and return when none has come for a while."""
    plan = plan_at(address)
    joined = idle = 0
    while idle < IDLE_YIELDS:
        epoch = _read(plan.epoch)
        if epoch == joined:
            idle += 1
            sched_yield()
        else:
            _work(plan, thread, epoch)
            joined, idle = epoch, 0
    return 0
