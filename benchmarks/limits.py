"""What this machine can do at best: bytes read from memory, and int8 products, a second."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from lastword.checkpoints import open_checkpoint
from lastword.runners import machine
from lastword.runners.cpu import instructions, layout
from lastword.runners.cpu.architecture import read_architecture
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I8, I16, I32, I64
from lastword.runners.cpu.weights import Weights

_CHAINS = 12


def _dot(b, isa, sums, operand):
    """Four byte products in each lane, added to `sums` by the fewest instructions that there are."""
    octets, shorts = emit.vector(I8, 4 * isa.lanes), emit.vector(I16, 2 * isa.lanes)
    if isa.dot is instructions.Dot.VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * isa.lanes}"
        return emit.call(b, name, sums.type, sums, operand, operand)
    sides = b.bitcast(sums, octets), b.bitcast(operand, octets)
    if isa.dot is instructions.Dot.MULTIPLY_ADD:
        pairs = emit.call(b, "llvm.x86.avx2.pmadd.ub.sw", shorts, *sides)
        ones = emit.constant(shorts, 1)
        return b.add(sums, emit.call(b, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, ones))
    if isa.machine == "aarch64":
        return emit.call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *sides)
    raise SystemExit("the plain kernels have no limit to measure")


class Limits:
    """Two bare loops on every core: one only reads the weights, and one only multiplies registers."""

    def __init__(self, source, instruction_set=None):
        self._isa = isa = instructions.choose(instruction_set)
        module, kind = ir.Module(), emit.vector(I32, isa.lanes)
        for name, chains in (("read", 1), ("multiply", _CHAINS)):
            b = emit.define(module, name, 3)
            address, count, sink = b.function.args
            sums = [b.alloca(kind) for _ in range(chains)]
            for index, total in enumerate(sums):
                b.store(emit.read(b, kind, address, index * 64), total)
            operand = emit.read(b, kind, address)
            with emit.repeat(b, count) as index:
                for total in sums:
                    if name == "read":
                        line = b.add(address, b.mul(index, I64(64)))
                        emit.prefetch(b, b.add(line, I64(4096)))
                        b.store(b.add(b.load(total), emit.read(b, kind, line)), total)
                    else:
                        so_far = b.load(total)
                        b.store(_dot(b, isa, so_far, operand), total)
            for index, total in enumerate(sums):
                emit.write(b, b.load(total), sink, index * 64)
            b.ret(I64(0))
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
        checkpoint = open_checkpoint(source)
        model = read_architecture(checkpoint.config)
        self._weights = Weights(model.program(checkpoint, 8), model)
        self._share = self._weights.memory.size // machine.cores()
        self._sink = np.zeros(_CHAINS * 64, np.uint8)

    def _rate(self, name, count, repeats):
        """Passes through the loop a second, over all cores."""
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(self._engine.get_function_address(name))
        cores, sink = machine.cores(), self._sink.ctypes.data
        starts = [
            self._weights.memory.ctypes.data + self._share // 64 * 64 * core
            for core in range(cores)
        ]
        with ThreadPoolExecutor(cores) as pool:
            began = time.perf_counter()
            list(
                pool.map(
                    lambda start: [function(start, count, sink) for _ in range(repeats)], starts
                )
            )
            return cores * count * repeats / (time.perf_counter() - began)

    def measure(self):
        lines = self._rate("read", self._share // 64, 10**10 // self._share)
        return lines * 64, self._rate("multiply", 10**8, 2) * _CHAINS * self._isa.lanes * 4


def ceiling(source, limits, streams, *, decoding, position):
    """Tokens a second if only the scarcer of the two limited a step. `position` is the mean one."""
    bandwidth, products = limits
    model = read_architecture(open_checkpoint(source).config)
    mixer, mlp = model.layers[0].mixer.body, model.layers[0].feed_forward.body
    attention = (2 * mixer.heads + 2 * mixer.kv_heads) * mixer.head_size
    body = len(model.layers) * model.stream.size * (attention + 3 * mlp.size)
    head = model.vocabulary_size * model.stream.size
    work = body + 2 * len(model.layers) * mixer.heads * mixer.head_size * position
    if not decoding:
        return products / work
    weights = (body + head) * layout.WEIGHTS.panel_group / layout.WEIGHTS.panel_items
    kv = (
        len(model.layers)
        * mixer.kv_heads
        * layout.head_bytes(mixer.head_size)
        * position
        / layout.BLOCK
    )
    return min(streams * bandwidth / (weights + streams * kv), products / (work + head))
