"""One step of the model, shared between threads without a barrier.

Each operation is cut into tasks, and each thread owns a run of them, so it reads weights in order.
A thread that runs out steals from the end of another's run. It waits for *tasks* to finish, never
for *threads* to arrive: a helper that is asleep or has lost its core holds nobody up.

A cursor packs (epoch, end, next) into one word. A helper that is still in an old step cannot claim
a task, because its epoch is wrong.
"""

from lastword.runners.cpu import layout
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.attention import attend
from lastword.runners.cpu.kernels.emit import I32, I64, Builder
from lastword.runners.cpu.kernels.language import (
    Operation,
    Plan,
    entry,
    external,
    int64s,
    kernel,
    operation_at,
    plan_at,
    primitive,
)
from lastword.runners.cpu.kernels.products import (
    add_normalized,
    gate,
    normalize,
    panel_bytes,
    project,
)
from lastword.runners.cpu.kernels.rotation import rotate
from lastword.runners.cpu.kernels.vectors import prefetch
from lastword.runners.cpu.layout import (
    BUNDLES,
    COLUMNS,
    EPOCH,
    LINE,
    ROWS,
    WANTED_BUNDLES,
    WANTED_ROWS,
    Opcode,
)

OPERATION_BYTES = layout.OPERATION.itemsize
NORM, PROJECT, ADD, GATE, ROTATE, ATTEND, ADD_NORM = (int(opcode) for opcode in Opcode)
FIELD = 20
"""Bits in a cursor for each of `end` and `next`."""
FIELD_MASK = (1 << FIELD) - 1
EPOCH_MASK = (1 << 23) - 1
SPINS = 400
"""Pauses before a waiting thread starts to offer its core to others."""
IDLE_YIELDS = 6000
"""Offers, a few milliseconds' worth, before an idle helper goes to sleep."""

spin_hint = external("spin_hint", 0)


@primitive
def _read(b: Builder, address: int) -> int:
    return b.load_atomic(emit.pointer(b, I64, address), "acquire", 8)


@primitive
def _publish(b: Builder, address: int, value: int) -> None:
    b.store_atomic(value, emit.pointer(b, I64, address), "release", 8)


@primitive
def _subtract(b: Builder, address: int, amount: int) -> None:
    b.atomic_rmw("sub", emit.pointer(b, I64, address), amount, "acq_rel")


@primitive
def _replace(b: Builder, address: int, expected: int, value: int) -> bool:
    outcome = b.cmpxchg(emit.pointer(b, I64, address), expected, value, "acq_rel", "acquire")
    return b.extract_value(outcome, 1)


@primitive
def _yield_core(b: Builder) -> None:
    emit.call(b, "sched_yield", I32)


@kernel
def _cursor(plan: Plan, thread: int, index: int) -> int:
    return plan.cursors + (thread * (plan.operation_count + LINE // 8) + index) * 8


@kernel
def _claim(cursor: int, epoch: int, own: bool) -> int:
    """The next task of a run, from its start for the owner and its end for others; or -1."""
    while True:
        word = _read(cursor)
        start, end = word & FIELD_MASK, word >> FIELD & FIELD_MASK
        if word >> 2 * FIELD != epoch or start == end:
            return -1
        if _replace(cursor, word, word + 1 if own else word - (1 << FIELD)):
            return start if own else end - 1


@kernel
def _task_count(plan: Plan, op: Operation) -> int:
    step = int64s(plan.epoch_at)
    rows: int = step[ROWS + op.wanted_only]
    if op.opcode in (NORM, ADD_NORM) or rows == 0:
        return rows
    if op.opcode == ROTATE:
        return rows * plan.kv_heads
    if op.opcode == ATTEND:
        return step[BUNDLES + op.wanted_only] * plan.kv_heads
    return op.outputs // COLUMNS


@kernel
def _run_task(plan: Plan, op: Operation, task: int, scratch: int) -> None:
    step = int64s(plan.epoch_at)
    if op.opcode == NORM:
        normalize(plan, op, task)
    elif op.opcode == ADD_NORM:
        add_normalized(plan, op, task)
    elif op.opcode == GATE:
        gate(op, task, step[ROWS + op.wanted_only], scratch)
    elif op.opcode == ROTATE:
        rotate(plan, op, task, scratch)
    elif op.opcode == ATTEND:
        kv_head, bundle = divmod(task, step[BUNDLES + op.wanted_only])
        attend(plan, op, kv_head, bundle, scratch)
    else:
        project(op, task, step[ROWS + op.wanted_only], op.opcode == ADD)


@kernel
def _next_weights(plan: Plan, index: int, thread: int) -> int:
    """The weights that a thread will read first after operation `index`."""
    for following in range(index + 1, plan.operation_count):
        op = operation_at(plan.operations + following * OPERATION_BYTES)
        if PROJECT <= op.opcode <= GATE:
            panel = op.outputs // COLUMNS * thread // plan.threads * (2 if op.opcode == GATE else 1)
            return op.weights + panel * panel_bytes(op)
    return plan.operations


@kernel
def _work(plan: Plan, thread: int, epoch: int) -> None:
    scratch = plan.scratch + thread * plan.scratch_bytes
    ahead = 0
    for index in range(plan.operation_count):
        op = operation_at(plan.operations + index * OPERATION_BYTES)
        unfinished = plan.unfinished + index * LINE
        for offset in range(plan.threads):
            cursor = _cursor(plan, (thread + offset) % plan.threads, index)
            done, task = 0, _claim(cursor, epoch, offset == 0)
            while task >= 0:
                _run_task(plan, op, task, scratch)
                done, task = done + 1, _claim(cursor, epoch, offset == 0)
            if done:
                _subtract(unfinished, done)
            if _read(unfinished) == 0:
                break
        if PROJECT <= op.opcode <= GATE or ahead == 0:
            ahead = _next_weights(plan, index, thread)
        spins = 0
        while _read(unfinished):
            if _read(plan.epoch_at) != epoch:
                return
            spins += 1
            if spins > SPINS:
                _yield_core()
                continue
            for _ in range(8):  # Keep memory busy while waiting.
                prefetch(ahead)
                ahead += LINE
            spin_hint()


@entry
def lead(address: int, rows: int, wanted_rows: int, bundles: int, wanted_bundles: int) -> int:
    """Run one step to its end."""
    plan = plan_at(address)
    step = int64s(plan.epoch_at)
    epoch = step[EPOCH] % EPOCH_MASK + 1
    step[ROWS], step[WANTED_ROWS] = rows, wanted_rows
    step[BUNDLES], step[WANTED_BUNDLES] = bundles, wanted_bundles
    for index in range(plan.operation_count):
        tasks = _task_count(plan, operation_at(plan.operations + index * OPERATION_BYTES))
        _publish(plan.unfinished + index * LINE, tasks)
        for thread in range(plan.threads):
            start, end = tasks * thread // plan.threads, tasks * (thread + 1) // plan.threads
            _publish(_cursor(plan, thread, index), (epoch << FIELD | end) << FIELD | start)
    _publish(plan.epoch_at, epoch)
    _work(plan, 0, epoch)
    return 0


@entry
def assist(address: int, thread: int) -> int:
    """Join each step as it starts, and return when none has come for a while."""
    plan = plan_at(address)
    joined = idle = 0
    while idle < IDLE_YIELDS:
        epoch = _read(plan.epoch_at)
        if epoch == joined:
            idle += 1
            _yield_core()
        else:
            _work(plan, thread, epoch)
            joined, idle = epoch, 0
    return 0
