"""Weights in the kernels' layout: packed once into the cache, then memory-mapped."""

import contextlib
import mmap
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.checkpoints.derived import Label, derived
from lastword.checkpoints.names import name_of
from lastword.checkpoints.progress import track
from lastword.runners import machine
from lastword.runners.cpu.layout import LINE, MATRICES
from lastword.runners.cpu.operations import Matrix
from lastword.runners.cpu.packing import PackedTensor
from lastword.runners.cpu.program import Program
from lastword.runners.cpu.quantization import Table

VERSION = 4
"""Raise this when the packed bytes change."""

_HUGE_PAGE = 2 << 20


def advise_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only some systems have them.
        memory.madvise(mmap.MADV_HUGEPAGE)


def check_room(program: Program) -> None:
    advice = "--precision int4 or a smaller model" if program.bits == 8 else "a smaller model"
    needed = sum(tensor.nbytes for _, tensor in program.tensors)
    machine.check_room(program.checkpoint.source, needed, machine.memory(), advice)


class Weights:
    """The packed file holds a program's tensors end to end, with no header."""

    def __init__(self, program: Program, model: object) -> None:
        """Gives each of the program's tensors its memory. The program follows from `model`."""
        checkpoint, bits = program.checkpoint, program.bits
        tensors = [tensor for _, tensor in program.tensors]
        check_room(program)
        inputs = (VERSION, model, bits, checkpoint.identity)
        label = Label(tuple(dict.fromkeys(map(name_of, checkpoint.weight_files()))), f"int{bits}")
        self.memory = rest = _map(derived("weights", inputs, partial(_write, tensors), label))
        for region, tensor in program.tensors:
            assert tensor.nbytes % LINE == 0
            region.memory, rest = rest[: tensor.nbytes], rest[tensor.nbytes :]
        self._tables = [(lookup, _table_of(lookup.table)) for lookup in program.lookups.values()]

    def look_up(self, tokens: Sequence[int]) -> None:
        """Put the tokens' embeddings where the program reads them."""
        for lookup, table in self._tables:
            rows = table.rows(np.array(tokens))
            np.multiply(rows, lookup.scale, out=lookup.target.view(np.float32, *rows.shape))


def _table_of(matrix: Matrix) -> Table:
    coding, region = MATRICES[matrix.encoding].coding, matrix.panels.region
    assert coding and region
    return Table(region.memory, coding, matrix.groups)


def _map(path: Path) -> Array:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    advise_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)


def _write(tensors: list[PackedTensor], path: Path) -> None:
    pending = bytearray()
    with path.open("wb") as file:
        for tensor in track(tensors, "Packing weights", lambda tensor: tensor.nbytes):
            for chunk in tensor.chunks():
                pending += chunk.reshape(-1).view(np.uint8).data
                # Whole, aligned huge pages let the system cache the file in huge pages too.
                whole = len(pending) // _HUGE_PAGE * _HUGE_PAGE
                file.write(memoryview(pending)[:whole])
                del pending[:whole]
        file.write(pending)
        assert file.tell() == sum(tensor.nbytes for tensor in tensors)
