"""Weights in the kernels' layout: packed once into the cache, then memory-mapped."""

import contextlib
import mmap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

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

VERSION = 5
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
    with path.open("wb") as file:
        pages, start = _Pages(file, sum(tensor.nbytes for tensor in tensors)), 0
        for tensor in track(tensors, "Packing weights", lambda tensor: tensor.nbytes):
            places = [start + offset for offset in tensor.plane_starts]
            for chunk in tensor.chunks():
                for plane, array in enumerate(chunk):
                    pages.put(places[plane], array.reshape(-1).view(np.uint8))
                    places[plane] += array.nbytes
            start += tensor.nbytes
            assert places[-1] == start


class _Pages:
    """Writes a file in whole, aligned huge pages, which lets the system cache it in such pages too.

    Each byte must be put once, in any order. A page is held here until it is full.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self._unfinished: dict[int, tuple[Array, int]] = {}
        """By its place in the file, a page and how many bytes it has."""

    def put(self, place: int, data: Array) -> None:
        while len(data):
            offset = place % _HUGE_PAGE
            start, part = place - offset, data[: _HUGE_PAGE - offset]
            if start in self._unfinished:
                page, filled = self._unfinished.pop(start)
            else:
                page, filled = np.empty(min(_HUGE_PAGE, self._size - start), np.uint8), 0
            page[offset : offset + len(part)] = part
            if filled + len(part) < len(page):
                self._unfinished[start] = page, filled + len(part)
            else:
                self._file.seek(start)
                self._file.write(page.data)
            place, data = place + len(part), data[len(part) :]
