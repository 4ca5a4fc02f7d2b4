"""Which tensors a model has in the packed file, and where in its checkpoint each comes from.

They are listed in the order that a step reads them, so a step reads the file from start to end.
`program` finds them by the names given here. The residual and logit scales are folded into the
weights, as is a family's gain offset, so the kernels know nothing of them.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint
from lastword.runners.cpu.architecture import Architecture, padded
from lastword.runners.cpu.layout import COLUMNS
from lastword.runners.cpu.packing import (
    PADDING,
    PackedTensor,
    Packer,
    Source,
    concatenated,
    padded_range,
    shifted,
)

EMBEDDING = "model.embed_tokens.weight"


class Recipe:
    def __init__(self, model: Architecture, checkpoint: Checkpoint, bits: int) -> None:
        self._model = model
        self._packer = Packer(checkpoint, bits)
        # These are index maps: of the hidden state, of a value head, and of a query or key head.
        self._hidden = padded_range(model.hidden_size)
        self._plain_head = padded_range(model.head_size)
        self._rotary_head = _rotary_order(model.head_size, model.rotated_size)

    def tensors(self) -> Iterator[PackedTensor]:
        """All but the embedding table."""
        model = self._model
        for layer in range(len(model.layers)):
            prefix = f"model.layers.{layer}"
            for tensor in (*self._attention(prefix), *self._mlp(prefix)):
                yield tensor._replace(name=f"{layer}.{tensor.name}")
        yield self._norm("norm", "model.norm", model.logit_scale)
        name = EMBEDDING if model.tied else "lm_head.weight"
        rows = padded_range(model.vocabulary_size)
        head = Source(name, model.vocabulary_size, rows, sensitive=True)
        yield self._packer.matrix("head", [head], self._hidden)

    def embedding(self) -> PackedTensor:
        model = self._model
        return self._packer.table("embedding", EMBEDDING, model.vocabulary_size, model.hidden_size)

    def _attention(self, prefix: str) -> Iterator[PackedTensor]:
        model, family, packer = self._model, self._model.family, self._packer
        yield self._norm("attention_norm", f"{prefix}.input_layernorm")

        # A matrix has one precision, so Q, K and V share one only where their bits agree.
        qkv = self._qkv(prefix)
        for index, (_, same_bits) in enumerate(groupby(qkv, packer.bits_for)):
            yield packer.matrix(f"qkv{index}", concatenated(list(same_bits)), self._hidden)
        if family.biases:
            yield packer.vector("biases", [_bias_of(source) for source in qkv])
        if family.head_norms:
            norms = [
                Source(f"{prefix}.self_attn.{name}.weight", model.head_size, self._rotary_head)
                for name in ("q_norm", "k_norm")
            ]
            yield packer.vector("head_norms", norms, family.gain_offset)

        out = Source(f"{prefix}.self_attn.o_proj.weight", model.hidden_size, self._hidden)
        columns = self._heads(model.heads, self._plain_head)
        yield packer.matrix("out", [out], columns, model.residual_scale)
        if family.outer_norms:
            yield self._norm("out_norm", f"{prefix}.post_attention_layernorm")

    def _qkv(self, prefix: str) -> list[Source]:
        model = self._model
        query_height, kv_height = model.heads * model.head_size, model.kv_heads * model.head_size
        rows = [
            self._heads(model.heads, self._rotary_head),
            self._heads(model.kv_heads, self._rotary_head),
            self._heads(model.kv_heads, self._plain_head),
        ]
        q, k, v = _projections(prefix, model.family.qkv, [query_height, kv_height, kv_height], rows)
        return [q, k._replace(sensitive=True), v._replace(sensitive=True)]

    def _mlp(self, prefix: str) -> Iterator[PackedTensor]:
        model, family, packer = self._model, self._model.family, self._packer
        # Llama's name for the norm before the MLP is Gemma's for the one on attention's output.
        norm = "pre_feedforward_layernorm" if family.outer_norms else "post_attention_layernorm"
        yield self._norm("mlp_norm", f"{prefix}.{norm}")

        intermediate = padded_range(model.mlp_size)
        heights, rows = [model.mlp_size, model.mlp_size], _alternating_panels(intermediate)
        gate_and_up = _projections(prefix, family.gate_and_up, heights, rows)
        yield packer.matrix("gate", gate_and_up, self._hidden)

        down = Source(f"{prefix}.{family.down}.weight", model.hidden_size, self._hidden)
        yield packer.matrix("down", [down], intermediate, model.residual_scale)
        if family.outer_norms:
            yield self._norm("down_norm", f"{prefix}.post_feedforward_layernorm")

    def _norm(self, name: str, module: str, scale: float = 1.0) -> PackedTensor:
        gains = Source(f"{module}.weight", self._model.hidden_size, self._hidden)
        return self._packer.vector(name, [gains], self._model.family.gain_offset, scale)

    def _heads(self, count: int, head: Array) -> Array:
        """The index map of `count` heads, given that of one."""
        size = self._model.head_size
        return np.concatenate([shifted(head, index * size) for index in range(count)])


def _rotary_order(head_size: int, rotated_size: int) -> Array:
    """The index map of a query or key head.

    The kernel pairs each place in a padded head's first half with the same place in its second, so
    each half is padded by itself. Queries and keys share the order, so their products are unchanged.
    A head of 6 whose first 4 dimensions are rotated, padded to 8, is `0 1 4 . 2 3 5 .`.
    """
    rotated, unrotated = np.split(np.arange(head_size), [rotated_size])
    halves = np.hstack([rotated.reshape(2, -1), unrotated.reshape(2, -1)])
    padding = (padded(head_size) - head_size) // 2
    return np.pad(halves, ((0, 0), (0, padding)), constant_values=PADDING).reshape(-1)


def _alternating_panels(rows: Array) -> list[Array]:
    """Index maps that put each gate panel just before its up panel, since one task reads both."""
    panels = rows.reshape(-1, COLUMNS)
    gaps = np.full(panels.shape, PADDING)
    return [np.hstack([panels, gaps]).reshape(-1), np.hstack([gaps, panels]).reshape(-1)]


def _projections(
    prefix: str, modules: Sequence[str], heights: list[int], maps: list[Array]
) -> list[Source]:
    """A source for each projection, whether the checkpoint has a tensor for each or one for all."""
    names = [f"{prefix}.{module}.weight" for module in modules]
    fused = len(names) == 1
    if fused:
        return [
            Source(names[0], sum(heights), shifted(rows, sum(heights[:index])))
            for index, rows in enumerate(maps)
        ]
    return [
        Source(name, height, rows) for name, height, rows in zip(names, heights, maps, strict=True)
    ]


def _bias_of(weight: Source) -> Source:
    return weight._replace(name=weight.name.removesuffix(".weight") + ".bias")
