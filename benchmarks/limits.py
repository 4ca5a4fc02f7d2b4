"""What this machine can do at best: bytes read from memory, and int8 products, a second."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from lastword.checkpoints import open_checkpoint
from lastword.runners import machine
from lastword.runners.cpu import instructions, operations
from lastword.runners.cpu.architecture import read_architecture
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I8, I16, I32, I64
from lastword.runners.cpu.layout import BLOCK, COLUMNS, GROUP, LINE

_CHAINS = 12
_READS = [(1, 4096), (4, 0), (4, 512)]
"""Ways to read: how many streams at once, and how far ahead each is prefetched. The best counts."""
_MEMORY = 1 << 30


def _dot(b, isa, sums, operand):
    """Four byte products in each lane, added to `sums` by the fewest instructions that there are.

    With AVX2 those add in 16 bits, so a real kernel also has to widen its sums.
    """
    octets, shorts = emit.vector(I8, 4 * isa.lanes), emit.vector(I16, 2 * isa.lanes)
    if isa.dot is instructions.Dot.VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * isa.lanes}"
        return emit.call(b, name, sums.type, sums, operand, operand)
    sides = b.bitcast(sums, octets), b.bitcast(operand, octets)
    if isa.dot is instructions.Dot.MULTIPLY_ADD:
        pairs = emit.call(b, "llvm.x86.avx2.pmadd.ub.sw", shorts, *sides)
        return b.bitcast(b.add(b.bitcast(sums, shorts), pairs), sums.type)
    if isa.machine == "aarch64":
        return emit.call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *sides)
    raise SystemExit("the plain kernels have no limit to measure")


def _define_multiplying(module, isa):
    b, kind = emit.define(module, "multiply", 3), emit.vector(I32, isa.lanes)
    address, count, sink = b.function.args
    sums, operand = [b.alloca(kind) for _ in range(_CHAINS)], emit.read(b, kind, address)
    for index, total in enumerate(sums):
        b.store(emit.read(b, kind, address, index * LINE), total)
    with emit.repeat(b, count):
        for total in sums:
            b.store(_dot(b, isa, b.load(total), operand), total)
    for index, total in enumerate(sums):
        emit.write(b, b.load(total), sink, index * LINE)
    b.ret(I64(0))


def _define_reading(module, streams, distance):
    """The function reads `count` lines from each stream. The streams lie end to end."""
    b, kind = emit.define(module, f"read_{streams}_{distance}", 3), emit.vector(I32, LINE // 4)
    address, count, sink = b.function.args
    total = b.alloca(kind)
    b.store(emit.constant(kind, 0), total)
    with emit.repeat(b, count) as index:
        for stream in range(streams):
            line = b.add(address, b.mul(b.add(b.mul(count, I64(stream)), index), I64(LINE)))
            if distance:
                emit.prefetch(b, b.add(line, I64(distance)))
            b.store(b.add(b.load(total), emit.read(b, kind, line)), total)
    emit.write(b, b.load(total), sink)
    b.ret(I64(0))


class Limits:
    """Bare loops on every core: some only read memory, and one only multiplies registers."""

    def __init__(self, instruction_set=None):
        self._isa = isa = instructions.choose(instruction_set)
        module = ir.Module()
        _define_multiplying(module, isa)
        for streams, distance in _READS:
            _define_reading(module, streams, distance)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = ",".join(f"+{name}" for name in isa.features)
        target = llvm.Target.from_default_triple().create_target_machine(
            features=features, jit=True
        )
        parsed = llvm.parse_assembly(str(module))
        passes = llvm.create_pass_builder(
            target, llvm.create_pipeline_tuning_options(speed_level=1)
        )
        passes.getModulePassManager().run(parsed, passes)
        self._engine = llvm.create_mcjit_compiler(parsed, target)
        self._engine.finalize_object()

    def _rate(self, name, shares, count, repeats):
        """Passes through the loop a second, over all cores."""
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(self._engine.get_function_address(name))
        sink = np.zeros(_CHAINS * LINE, np.uint8)

        def run(share):
            for _ in range(repeats):
                function(share.ctypes.data, count, sink.ctypes.data)

        with ThreadPoolExecutor(len(shares)) as pool:
            began = time.perf_counter()
            list(pool.map(run, shares))
            return len(shares) * count * repeats / (time.perf_counter() - began)

    def measure(self):
        shares = np.array_split(np.ones(_MEMORY, np.uint8), machine.cores())
        lines = len(shares[-1]) // LINE
        bandwidth = max(
            self._rate(f"read_{streams}_{distance}", shares, lines // streams, 8) * streams * LINE
            for streams, distance in _READS
        )
        return bandwidth, self._rate("multiply", shares, 10**8, 1) * _CHAINS * self._isa.lanes * 4


def ceiling(source, limits, rows, *, decoding, position):
    """Tokens a second if only the scarcer of the two limited a step. `position` is the mean one.

    It counts the weights and attention, and takes each row to choose its experts at random.
    """
    bandwidth, products = limits
    checkpoint = open_checkpoint(source)
    program = read_architecture(checkpoint.config).program(checkpoint, 8)
    read = work = 0
    for operation, counted_rows, _ in program.operations:
        # After a prompt's last state is written, only its last row goes on.
        count = rows if decoding or counted_rows == program.batch.rows else 1
        share_read = share_used = 1
        if isinstance(operation, operations.Sort):
            routes = operation.routes
        if isinstance(operation, operations.ExpandExperts | operations.ProjectExperts):
            operation, share_used = operation.each, routes.chosen / routes.expert_count
            share_read = 1 - (1 - share_used) ** count
        if isinstance(operation, operations.Expand | operations.Project):
            read += operation.matrix.all_groups * operation.matrix.group_bytes * share_read
            work += operation.matrix.all_groups * GROUP * COLUMNS * share_used * count
        if isinstance(operation, operations.Attend):
            heads, seen = operation.heads, min(position, operation.window or position)
            sequences = rows if decoding else 1
            read += sequences * heads.kv_count * operation.cache.head_bytes * seen / BLOCK
            work += count * 2 * heads.query_count * heads.size * seen
    return rows / max(read / bandwidth, work / products)
