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
from lastword.runners.cpu.layout import LINE
from lastword.runners.cpu.packing import PackedTensor, gather
from lastword.runners.cpu.program import Program

VERSION = 3
"""Raise this when the packed bytes change."""

_HUGE_PAGE = 2 << 20


def advise_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only some systems have them.
        memory.madvise(mmap.MADV_HUGEPAGE)


class Weights:
    """The packed file holds a program's tensors end to end, with no header, and then its tables."""

    def __init__(self, program: Program, model: object) -> None:
        """Gives each of the program's tensors its memory. The program follows from `model`."""
        checkpoint, bits = program.checkpoint, program.bits
        tensors = [tensor for _, tensor in program.tensors]
        # Check before describing the tables, whose types are known only once they are downloaded.
        advice = "--precision int4 or a smaller model" if bits == 8 else "a smaller model"
        self.step_bytes = sum(tensor.nbytes for tensor in tensors)
        machine.check_room(checkpoint.source, self.step_bytes, machine.memory(), advice)
        tables = [
            program.packer.table(each.name, each.name, each.height, int(each.columns.max()) + 1)
            for each in program.lookups
        ]
        inputs = (VERSION, model, bits, checkpoint.identity)
        label = Label(tuple(dict.fromkeys(map(name_of, checkpoint.weight_files()))), f"int{bits}")
        path = derived("weights", inputs, partial(_write, tensors + tables), label)
        self.memory = rest = _map(path)
        for region, tensor in program.tensors:
            assert tensor.nbytes % LINE == 0
            region.memory, rest = rest[: tensor.nbytes], rest[tensor.nbytes :]
        self._tables = []
        for lookup, table in zip(program.lookups, tables, strict=True):
            values, rest = rest[: table.nbytes], rest[table.nbytes :]
            rows = values.view(checkpoint.dtype(lookup.name)).reshape(lookup.height, -1)
            self._tables.append((lookup, rows))

    def look_up(self, tokens: Sequence[int]) -> None:
        """Put the tokens' embeddings where the program reads them."""
        for lookup, table in self._tables:
            rows, width = table[tokens], len(lookup.columns)
            target = lookup.target.view(np.float32, len(tokens), width)
            target[:] = rows if width == rows.shape[1] else gather(rows, lookup.columns)
            target *= lookup.scale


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
