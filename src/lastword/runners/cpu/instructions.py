"""The instruction sets that tiles are generated for, fastest first."""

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
    PLAIN = auto()


class InstructionSet(NamedTuple):
    name: str
    machine: str | None
    features: tuple[str, ...]
    dot: Dot
    lanes: int
    """32-bit lanes in a register."""
    sums: int
    """16-lane integer sums that a tile can keep in registers."""
    rows: int
    """Rows in the tallest tile."""


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

INSTRUCTION_SETS = (
    InstructionSet("avx512-vnni", "x86_64", _AVX512, Dot.VNNI, lanes=16, sums=12, rows=6),
    InstructionSet("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), Dot.VNNI, lanes=8, sums=6, rows=6),
    InstructionSet("avx2", "x86_64", _AVX2, Dot.MULTIPLY_ADD, lanes=8, sums=4, rows=4),
    InstructionSet("neon-dot", "aarch64", ("dotprod",), Dot.NEON, lanes=4, sums=4, rows=4),
    InstructionSet("plain", None, (), Dot.PLAIN, lanes=4, sums=2, rows=2),
)


def available() -> list[InstructionSet]:
    """The sets that this processor can run, fastest first."""
    machine = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    if (platform.system(), machine) == ("Darwin", "aarch64"):
        features = {"dotprod"}  # LLVM lists no features there; every Apple processor has it.
    else:
        features = {name for name, on in llvm.get_host_cpu_features().items() if on}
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
