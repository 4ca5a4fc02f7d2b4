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
from lastword.runners.cpu.packing import PackedTensor
from lastword.runners.cpu.recipe import EMBEDDING, Recipe

VERSION = 2
"""Raise this when the packed bytes change."""

_HUGE_PAGE = 2 << 20


def advise_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only some systems have them.
        memory.madvise(mmap.MADV_HUGEPAGE)


class Weights:
    """The packed file holds the recipe's tensors end to end, with no header, and then the embedding.

    `address[name]` is where a tensor starts in memory.
    """

    def __init__(self, model: Architecture, checkpoint: Checkpoint, bits: int = 8) -> None:
        recipe = Recipe(model, checkpoint, bits)
        tensors = list(recipe.tensors())
        # Check before describing the embedding, whose type is known only once it is downloaded.
        advice = "--precision int4 or a smaller model" if bits == 8 else "a smaller model"
        needed = sum(tensor.nbytes for tensor in tensors)
        machine.check_room(checkpoint.source, needed, machine.memory(), advice)
        tensors.append(recipe.embedding())

        inputs = (VERSION, model, bits, checkpoint.identity)
        self.memory = _map(derived("weights", inputs, partial(_write, tensors)))
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.address: dict[str, int] = {}
        offset = 0
        for tensor in tensors:
            self.address[tensor.name] = self.memory.ctypes.data + offset
            offset += tensor.nbytes
        table = self.memory[needed:].view(checkpoint.dtype(EMBEDDING))
        self.embedding: Array = table.reshape(model.vocabulary_size, model.hidden_size)


def _map(path: Path) -> Array:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    advise_huge_pages(memory)
    return np.frombuffer(memory, np.uint8)


def _write(tensors: list[PackedTensor], path: Path) -> None:
    # Every tensor must start on a cache line.
    assert all(tensor.nbytes % LINE == 0 for tensor in tensors[:-1])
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
