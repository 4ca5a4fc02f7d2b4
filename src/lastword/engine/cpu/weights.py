"""Weights in the kernels' layout: packed once into the cache, then memory-mapped."""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lastword.engine import cache
from lastword.engine.checkpoint import Checkpoint
from lastword.engine.cpu.architecture import Architecture, padded
from lastword.engine.cpu.layout import BYTE_LIMIT, COLUMNS, GROUP, LINE, WEIGHTS
from lastword.engine.progress import track

VERSION = 1
"""Raise this when the packed bytes change."""

_EMBEDDING = "model.embed_tokens.weight"
_SLAB = 8 * COLUMNS
"""Matrix rows quantised at once: few enough to stay in the processor's cache."""
_HUGE_PAGE = 2 << 20

Array = NDArray[Any]


class Piece(NamedTuple):
    name: str
    size: int
    chunks: Callable[[], Iterator[Array]]


def pack_matrix(matrix: Array) -> NDArray[np.uint8]:
    """Quantise an (outputs, inputs) matrix into panels, padding it with zeros."""
    outputs, inputs = matrix.shape
    full = np.zeros((padded(outputs), padded(inputs)), np.float32)
    full[:outputs, :inputs] = matrix
    groups = full.reshape(-1, COLUMNS, padded(inputs) // GROUP, GROUP)
    exact = np.abs(groups).max(axis=-1, keepdims=True) / BYTE_LIMIT
    scales = exact.astype(np.float16)
    # Rounding a scale down would clip the group's largest weight.
    scales = np.where(scales < exact, np.nextafter(scales, np.float16("inf")), scales)
    groups /= np.maximum(scales.astype(np.float32), 1e-30)
    stored = (np.rint(groups) + 128).astype(np.uint8).view(np.uint32)
    panels = np.empty((len(groups), groups.shape[2], WEIGHTS.panel_group), np.uint8)
    items = np.ascontiguousarray(stored.transpose(0, 2, 3, 1)).view(np.uint8)
    panels[..., : WEIGHTS.panel_items] = items.reshape(*panels.shape[:2], -1)
    panels[..., WEIGHTS.panel_items :] = scales[..., 0].transpose(0, 2, 1).copy().view(np.uint8)
    return panels


def _pad(array: Array, axis: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, padded(array.shape[axis]) - array.shape[axis])
    return np.pad(array, widths)


class _Recipe:
    """Lists the pieces of the packed file in the order that a step reads them."""

    def __init__(self, model: Architecture, checkpoint: Checkpoint) -> None:
        self._model = model
        self._checkpoint = checkpoint

    def pieces(self) -> Iterator[Piece]:
        model = self._model
        hidden, mlp, head = model.hidden_size, padded(model.mlp_size), padded(model.head_size)
        for layer in range(model.layers):
            prefix = f"model.layers.{layer}"
            qkv = (model.heads + 2 * model.kv_heads) * head
            yield self._gains(f"{layer}.attention_norm", f"{prefix}.input_layernorm")
            yield self._matrix(f"{layer}.qkv", qkv, hidden, partial(self._qkv, prefix))
            yield self._matrix(
                f"{layer}.out", hidden, model.heads * head, partial(self._out, prefix)
            )
            yield self._gains(f"{layer}.mlp_norm", f"{prefix}.post_attention_layernorm")
            yield self._matrix(f"{layer}.gate", 2 * mlp, hidden, partial(self._gate, prefix))
            yield self._matrix(f"{layer}.down", hidden, mlp, partial(self._down, prefix))
        yield self._gains("norm", "model.norm", model.logit_scale)
        shape = (model.vocabulary_size, hidden)
        read = self._checkpoint.read
        output = _EMBEDDING if model.tied else "lm_head.weight"
        yield self._matrix("head", *shape, partial(read, output, shape))
        size = model.vocabulary_size * hidden * self._checkpoint.dtype(_EMBEDDING).itemsize
        yield Piece("embedding", size, lambda: iter([read(_EMBEDDING, shape)]))

    def _read(self, name: str, *shape: int) -> Array:
        return self._checkpoint.read(f"{name}.weight", shape)

    def _gains(self, name: str, source: str, scale: float = 1.0) -> Piece:
        def chunks() -> Iterator[Array]:
            yield _pad(self._read(source, self._model.hidden_size).astype(np.float32) * scale, 0)

        return Piece(name, padded(self._model.hidden_size) * 4, chunks)

    def _matrix(self, name: str, outputs: int, inputs: int, read: Callable[[], Array]) -> Piece:
        def chunks() -> Iterator[Array]:
            matrix = read()
            for start in range(0, len(matrix), _SLAB):
                yield pack_matrix(matrix[start : start + _SLAB])

        groups = padded(outputs) // COLUMNS * (padded(inputs) // GROUP)
        return Piece(name, groups * WEIGHTS.panel_group, chunks)

    def _heads(self, array: Array) -> Array:
        """Pad each half of each head along the first axis, so RoPE's pairs stay half a head apart."""
        size = self._model.head_size
        halves = array.reshape(-1, size // 2, array.shape[1])
        widths = ((0, 0), (0, (padded(size) - size) // 2), (0, 0))
        return np.pad(halves, widths).reshape(-1, array.shape[1])

    def _qkv(self, prefix: str) -> Array:
        model = self._model
        parts = [
            self._read(
                f"{prefix}.self_attn.{name}_proj", heads * model.head_size, model.hidden_size
            )
            for name, heads in (("q", model.heads), ("k", model.kv_heads), ("v", model.kv_heads))
        ]
        by_kv_head = [self._heads(p).reshape(model.kv_heads, -1, model.hidden_size) for p in parts]
        return np.concatenate(by_kv_head, axis=1).reshape(-1, model.hidden_size)

    def _out(self, prefix: str) -> Array:
        model = self._model
        shape = (model.hidden_size, model.heads * model.head_size)
        matrix = self._read(f"{prefix}.self_attn.o_proj", *shape).astype(np.float32)
        return self._heads(matrix.T).T * np.float32(model.residual_scale)

    def _gate(self, prefix: str) -> Array:
        model, names = self._model, self._model.family.gate_and_up
        shape = (2 * model.mlp_size // len(names), model.hidden_size)
        both = np.concatenate([self._read(f"{prefix}.{name}", *shape) for name in names])
        panels = _pad(both.reshape(2, model.mlp_size, -1), 1).reshape(2, -1, COLUMNS, shape[1])
        return panels.swapaxes(0, 1).reshape(-1, model.hidden_size)

    def _down(self, prefix: str) -> Array:
        model = self._model
        matrix = self._read(f"{prefix}.{model.family.down}", model.hidden_size, model.mlp_size)
        return matrix.astype(np.float32) * np.float32(model.residual_scale)


def advise_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only some systems have them.
        memory.madvise(mmap.MADV_HUGEPAGE)


class Weights:
    """A model's packed weights. `address[name]` is where a piece starts."""

    def __init__(self, model: Architecture, checkpoint: Checkpoint) -> None:
        pieces = list(_Recipe(model, checkpoint).pieces())
        size = sum(piece.size for piece in pieces)
        path = cache.derived(
            "weights",
            (VERSION, model, checkpoint.identity),
            partial(_write, pieces),
            lambda path: path.stat().st_size == size,
        )
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        advise_huge_pages(memory)
        self.memory = np.frombuffer(memory, np.uint8)
        self.address: dict[str, int] = {}
        offset = 0
        for piece in pieces:
            self.address[piece.name] = self.memory.ctypes.data + offset
            offset += piece.size
        table = self.memory[size - pieces[-1].size :].view(checkpoint.dtype(_EMBEDDING))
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
