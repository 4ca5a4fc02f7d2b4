"""The instruction sets that tiles are generated for, fastest first."""

import ctypes
import platform
from enum import Enum, auto
from typing import NamedTuple

import llvmlite.binding as llvm

from lastword.core.errors import ModelError


class Dot(Enum):
    """How a lane gets the sum of its four byte products, or its two 16-bit products."""

    VNNI = auto()
    MULTIPLY_ADD = auto()
    NEON = auto()
    NEON_MATRIX = auto()
    PLAIN = auto()


class InstructionSet(NamedTuple):
    name: str
    machine: str | None
    features: tuple[str, ...]
    dot: Dot
    lanes: int
    """32-bit lanes in a register."""
    registers: int
    """How many a tile may fill with integer sums and the weights that they are waiting for."""
    rows: int
    """Rows in the tallest tile."""
    has_stacks: bool = False
    """It has tiles for `SHORT_STACK` and `TALL_STACK` too."""
    prefetches_weights: bool = True
    """On Zen 3, which has only AVX2, the processor's own prefetcher is faster when left alone."""


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_I8MM = ("dotprod", "i8mm")

INSTRUCTION_SETS = (
    InstructionSet("avx512-vnni", "x86_64", _AVX512, Dot.VNNI, lanes=16, registers=14, rows=6),
    InstructionSet(
        "avx-vnni", "x86_64", (*_AVX2, "avxvnni"), Dot.VNNI, lanes=8, registers=14, rows=6
    ),
    InstructionSet(
        "avx2",
        "x86_64",
        _AVX2,
        Dot.MULTIPLY_ADD,
        lanes=8,
        registers=14,
        rows=6,
        has_stacks=True,
        prefetches_weights=False,
    ),
    InstructionSet("neon-i8mm", "aarch64", _I8MM, Dot.NEON_MATRIX, lanes=4, registers=20, rows=8),
    InstructionSet("neon-dot", "aarch64", ("dotprod",), Dot.NEON, lanes=4, registers=20, rows=8),
    InstructionSet("plain", None, (), Dot.PLAIN, lanes=4, registers=6, rows=2),
)


_AT_HWCAP, _AT_HWCAP2 = 16, 26
_LINUX_ARM_FLAGS = {"dotprod": (_AT_HWCAP, 1 << 20), "i8mm": (_AT_HWCAP2, 1 << 13)}
"""Where the kernel's auxiliary vector has `asimddp` and `i8mm`."""


def _features(machine: str) -> set[str]:
    """LLVM knows an x86 processor's, but misses these on Arm, where the system must be asked."""
    if (machine, platform.system()) == ("aarch64", "Linux"):
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        return {name for name, (word, bit) in _LINUX_ARM_FLAGS.items() if getauxval(word) & bit}
    if (machine, platform.system()) == ("aarch64", "Darwin"):
        # Every Apple processor has dot products. A name that the system lacks leaves the zero.
        has_i8mm, size = ctypes.c_int(0), ctypes.c_size_t(4)
        answer = (ctypes.byref(has_i8mm), ctypes.byref(size), None, ctypes.c_size_t(0))
        ctypes.CDLL(None).sysctlbyname(b"hw.optional.arm.FEAT_I8MM", *answer)
        return set(_I8MM) if has_i8mm.value else {"dotprod"}
    return {name for name, is_on in llvm.get_host_cpu_features().items() if is_on}


def available() -> list[InstructionSet]:
    """The sets that this processor can run, fastest first."""
    machine = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    features = _features(machine)
    return [
        isa
        for isa in INSTRUCTION_SETS
        if isa.machine in (None, machine) and features.issuperset(isa.features)
    ]


def choose(name: str | None = None) -> InstructionSet:
    """The named set, or the fastest one."""
    usable = available()
    for isa in usable:
        if name in (None, isa.name):
            return isa
    names = ", ".join(isa.name for isa in usable)
    raise ModelError(f"this processor cannot run the instruction set {name!r}; it has: {names}")
