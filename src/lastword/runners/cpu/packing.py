"""Which of a checkpoint's numbers go where in the packed file."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint, Groups, Tensor
from lastword.runners.cpu import quantization
from lastword.runners.cpu.architecture import Architecture, padded
from lastword.runners.cpu.layout import COLUMNS, GROUP, MATRICES

EMBEDDING = "model.embed_tokens.weight"
_SLAB = 8 * COLUMNS
"""Matrix rows quantised at once: few enough to stay in the processor's cache."""
_ZERO = -1
"""In a list of rows or columns: padding."""


class Piece(NamedTuple):
    name: str
    size: int
    chunks: Callable[[], Iterator[Array]]
    bits: int = 0
    outputs: int = 0


class _Source(NamedTuple):
    name: str
    height: int
    rows: Array
    """Its row for each row of the matrix being made, or `_ZERO`."""
    sensitive: bool = False
    """Worth 8 bits even at 4-bit precision."""


def _spread(size: int) -> Array:
    return np.pad(np.arange(size), (0, padded(size) - size), constant_values=_ZERO)


def _shifted(rows: Array, by: Array | int) -> Array:
    return np.where(rows == _ZERO, _ZERO, rows + by).reshape(-1)


def _taken(values: Array, places: Array) -> Array:
    return np.where(places == _ZERO, 0, values[..., places].astype(np.float32))


class Recipe:
    """Lists the pieces in the order that a step reads them."""

    def __init__(self, model: Architecture, checkpoint: Checkpoint, bits: int) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._bits = bits
        self._hidden = _spread(model.hidden_size)
        # RoPE pairs each place in a padded head's first half with the same place in its second.
        turned, still = np.split(np.arange(model.head_size), [model.rotated_size])
        halves = np.hstack([turned.reshape(2, -1), still.reshape(2, -1)])
        spare = (padded(model.head_size) - model.head_size) // 2
        self._paired = np.pad(halves, ((0, 0), (0, spare)), constant_values=_ZERO).reshape(-1)

    def pieces(self) -> Iterator[Piece]:
        model = self._model
        for layer in range(len(model.layers)):
            for piece in self._layer(f"model.layers.{layer}"):
                yield piece._replace(name=f"{layer}.{piece.name}")
        yield self._gains("norm", "model.norm", model.logit_scale)
        name, size = (
            EMBEDDING.removesuffix(".weight") if model.tied else "lm_head",
            model.vocabulary_size,
        )
        yield self._matrix(
            "head", [_Source(name, size, _spread(size), sensitive=True)], self._hidden
        )

    def embedding(self) -> Piece:
        size, width = self._model.vocabulary_size, self._model.hidden_size
        dtype = self._checkpoint.dtype(EMBEDDING)

        def chunks() -> Iterator[Array]:
            table = self._checkpoint.tensor(EMBEDDING, (size, width))
            for start in range(0, size, _SLAB):
                yield table.values(slice(start, start + _SLAB)).astype(dtype)

        return Piece("embedding", size * width * dtype.itemsize, chunks)

    def _heads(self, count: int, within: Array) -> Array:
        return _shifted(within, np.arange(count)[:, None] * self._model.head_size)

    def _layer(self, prefix: str) -> Iterator[Piece]:
        model, family, hidden = self._model, self._model.family, self._hidden
        plain_head = _spread(model.head_size)
        counts = (model.heads, model.kv_heads, model.kv_heads)
        heights = [count * model.head_size for count in counts]
        rows = list(map(self._heads, counts, (self._paired, self._paired, plain_head)))
        q, k, v = _stacked(prefix, family.qkv, heights, rows)
        qkv = [q, k._replace(sensitive=True), v._replace(sensitive=True)]
        yield self._gains("attention_norm", f"{prefix}.input_layernorm")
        for index, (_, run) in enumerate(groupby(qkv, self._bits_of)):
            yield self._matrix(f"qkv{index}", _concatenated(list(run)), hidden)
        if family.biases:
            yield self._vector("biases", [s._replace(name=f"{s.name}.bias") for s in qkv])
        if family.head_norms:
            norms = [
                _Source(f"{prefix}.self_attn.{n}_norm.weight", model.head_size, self._paired)
                for n in "qk"
            ]
            yield self._vector("head_norms", norms, family.gain_offset)
        out = _Source(f"{prefix}.self_attn.o_proj", model.hidden_size, hidden)
        yield self._matrix("out", [out], self._heads(model.heads, plain_head), model.residual_scale)
        after_attention = f"{prefix}.post_attention_layernorm"
        if family.outer_norms:
            yield self._gains("out_norm", after_attention)
        yield self._gains(
            "mlp_norm",
            f"{prefix}.pre_feedforward_layernorm" if family.outer_norms else after_attention,
        )
        mlp = _spread(model.mlp_size)
        gap = np.full((len(mlp) // COLUMNS, COLUMNS), _ZERO)
        alternating = [
            np.hstack([mlp.reshape(gap.shape), gap][::side]).reshape(-1) for side in (1, -1)
        ]
        yield self._matrix(
            "gate", _stacked(prefix, family.gate_and_up, [model.mlp_size] * 2, alternating), hidden
        )
        down = _Source(f"{prefix}.{family.down}", model.hidden_size, hidden)
        yield self._matrix("down", [down], mlp, model.residual_scale)
        if family.outer_norms:
            yield self._gains("down_norm", f"{prefix}.post_feedforward_layernorm")

    def _gains(self, name: str, source: str, scale: float = 1.0) -> Piece:
        whole = _Source(f"{source}.weight", self._model.hidden_size, self._hidden)
        return self._vector(name, [whole], self._model.family.gain_offset, scale)

    def _vector(
        self, name: str, sources: Sequence[_Source], offset: float = 0, scale: float = 1
    ) -> Piece:
        def chunks() -> Iterator[Array]:
            for source in sources:
                values = self._checkpoint.tensor(source.name, (source.height,)).values(slice(None))
                yield (_taken(values.reshape(-1), source.rows) + offset) * np.float32(scale)

        return Piece(name, sum(len(source.rows) for source in sources) * 4, chunks)

    def _bits_of(self, source: _Source) -> int:
        return self._checkpoint.bits(f"{source.name}.weight") or (
            8 if source.sensitive else self._bits
        )

    def _matrix(
        self, name: str, sources: Sequence[_Source], columns: Array, scale: float = 1
    ) -> Piece:
        bits, outputs = max(map(self._bits_of, sources)), len(sources[0].rows)
        size = outputs // COLUMNS * (len(columns) // GROUP) * MATRICES[bits].panel_group
        return Piece(
            name, size, partial(self._panels, sources, columns, scale, bits), bits, outputs
        )

    def _panels(
        self, sources: Sequence[_Source], columns: Array, scale: float, bits: int
    ) -> Iterator[Array]:
        width, checkpoint = int(columns.max()) + 1, self._checkpoint
        shapes = {source.name: (source.height, width) for source in sources}
        tensors = {
            name: checkpoint.tensor(f"{name}.weight", shape) for name, shape in shapes.items()
        }
        unpadded = width == len(columns)

        def groups(tensor: Tensor, rows: Array, *, as_stored: bool) -> Groups:
            if as_stored:
                codes, scales, minimums = tensor.groups(rows)
                return Groups(codes, scales * scale, minimums * scale)
            values = tensor.values(rows).astype(np.float32) * np.float32(scale)
            return quantization.quantize(values if unpadded else _taken(values, columns), bits)

        for start in range(0, len(sources[0].rows), _SLAB):
            shape = (len(sources[0].rows[start : start + _SLAB]), len(columns) // GROUP)
            slab = Groups(
                np.zeros((*shape, GROUP), np.int16), np.zeros(shape, "f4"), np.zeros(shape, "f4")
            )
            for source in sources:
                rows = source.rows[start : start + _SLAB]
                if (own := rows != _ZERO).any():
                    as_stored = unpadded and checkpoint.bits(f"{source.name}.weight") == bits
                    for whole, part in zip(
                        slab,
                        groups(tensors[source.name], rows[own], as_stored=as_stored),
                        strict=True,
                    ):
                        whole[own] = part
            yield quantization.panels(slab, bits)


def _stacked(
    prefix: str, names: Sequence[str], heights: list[int], rows: list[Array]
) -> list[_Source]:
    """A source for each part, whether the checkpoint has a tensor for each or one for all."""
    if len(names) > 1:
        return [
            _Source(f"{prefix}.{n}", h, r) for n, h, r in zip(names, heights, rows, strict=True)
        ]
    name = f"{prefix}.{names[0]}"
    return [_Source(name, sum(heights), _shifted(r, sum(heights[:i]))) for i, r in enumerate(rows)]


def _concatenated(sources: list[_Source]) -> list[_Source]:
    lengths = [len(source.rows) for source in sources]
    return [
        source._replace(
            rows=np.pad(
                source.rows, (sum(lengths[:i]), sum(lengths[i + 1 :])), constant_values=_ZERO
            )
        )
        for i, source in enumerate(sources)
    ]
