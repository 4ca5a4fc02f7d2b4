"""Weights in the kernels' layout: packed once into the cache, then memory-mapped."""

import contextlib
import mmap
from functools import partial
from pathlib import Path

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint
from lastword.checkpoints.derived import derived
from lastword.checkpoints.progress import track
from lastword.runners import machine
from lastword.runners.cpu.architecture import Architecture
from lastword.runners.cpu.layout import LINE
from lastword.runners.cpu.packing import EMBEDDING, Piece, Recipe

VERSION = 2
"""Raise this when the packed bytes change."""

_HUGE_PAGE = 2 << 20


def advise_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only some systems have them.
        memory.madvise(mmap.MADV_HUGEPAGE)


class Weights:
    """`address[name]` is where a piece starts."""

    def __init__(self, model: Architecture, checkpoint: Checkpoint, bits: int = 8) -> None:
        recipe = Recipe(model, checkpoint, bits)
        pieces = list(recipe.pieces())
        advice = "--precision int4 or a smaller model" if bits == 8 else "a smaller model"
        packed = sum(piece.size for piece in pieces)
        machine.check_room(checkpoint.source, packed, machine.memory(), advice)
        pieces.append(recipe.embedding())
        size = sum(piece.size for piece in pieces)
        path = derived(
            "weights",
            (VERSION, model, bits, checkpoint.identity),
            partial(_write, pieces),
        )
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        advise_huge_pages(memory)
        self.memory = np.frombuffer(memory, np.uint8)
        self.pieces = {piece.name: piece for piece in pieces}
        self.address: dict[str, int] = {}
        offset = 0
        for piece in pieces:
            self.address[piece.name] = self.memory.ctypes.data + offset
            offset += piece.size
        table = self.memory[size - pieces[-1].size :].view(checkpoint.dtype(EMBEDDING))
        self.embedding: Array = table.reshape(model.vocabulary_size, model.hidden_size)


def _write(pieces: list[Piece], path: Path) -> None:
    assert all(piece.size % LINE == 0 for piece in pieces[:-1])
    pending = bytearray()
    with path.open("wb") as file:
        for piece in track(pieces, "Packing weights", lambda piece: piece.size):
            for chunk in piece.chunks():
                pending += chunk.reshape(-1).view(np.uint8).data
                # Whole, aligned huge pages let the system cache the file in huge pages too.
                whole = len(pending) // _HUGE_PAGE * _HUGE_PAGE
                file.write(memoryview(pending)[:whole])
                del pending[:whole]
        file.write(pending)
        assert file.tell() == sum(piece.size for piece in pieces)
