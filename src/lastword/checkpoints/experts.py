"""One name for each expert's tensors, however a checkpoint stores them.

That name is like `model.layers.3.experts.17.gate.weight`, with `gate`, `up` or `down`, and `weight`
or `bias`. A GGUF checkpoint has these names itself. Hugging Face's have a tensor for each expert, or
*stacks* with the experts on the first axis, in which the gate's rows come before those of `up`.
gpt-oss's stacks alternate those rows, and are either transposed or in MXFP4.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint, Tensor
from lastword.checkpoints.safetensors import FloatTensor
from lastword.core.errors import ModelError

_NAME = re.compile(r"(.+)\.experts\.(\d+)\.(gate|up|down)\.(weight|bias)")
_SEPARATE = {
    "gate": ("mlp.experts.{}.gate_proj", "feed_forward.experts.{}.w1"),
    "up": ("mlp.experts.{}.up_proj", "feed_forward.experts.{}.w3", "mixer.experts.{}.up_proj"),
    "down": (
        "mlp.experts.{}.down_proj",
        "feed_forward.experts.{}.w2",
        "mixer.experts.{}.down_proj",
    ),
}
_MODULES = ("mlp.experts", "experts", "feed_forward.experts", "block_sparse_moe.experts")
_GATE_AND_UP = (
    *(f"{each}.gate_up_proj" for each in _MODULES),
    "block_sparse_moe.input_linear.weight",
)
_DOWN = (*(f"{each}.down_proj" for each in _MODULES), "block_sparse_moe.output_linear.weight")
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class ExpertCheckpoint(NamedTuple):
    """Implements `Checkpoint`, for reading the tensors of `count` experts."""

    base: Checkpoint
    experts: int

    @property
    def source(self) -> str:
        return self.base.source

    @property
    def config(self) -> dict[str, Any]:
        return self.base.config

    @property
    def identity(self) -> object:
        return self.base.identity

    def weight_files(self) -> list[Path]:
        return self.base.weight_files()

    def text(self, name: str) -> str | None:
        return self.base.text(name)

    def settings(self, name: str) -> dict[str, Any]:
        return self.base.settings(name)

    def has(self, name: str) -> bool:
        return self.base.has(name)

    def bits(self, name: str) -> int | None:
        return self.base.bits(name)

    def dtype(self, name: str) -> np.dtype[Any]:
        return self.base.dtype(name)

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        match = _NAME.fullmatch(name)
        if not match or self.has(name):
            return self.base.tensor(name, shape)
        layer, expert, part, suffix = match.groups()
        for module in _SEPARATE[part]:
            if self.has(separate := f"{layer}.{module.format(expert)}.{suffix}"):
                return self.base.tensor(separate, shape)
        height = shape[0] if part == "down" else 2 * shape[0]
        for module in _DOWN if part == "down" else _GATE_AND_UP:
            stack = f"{layer}.{module}"
            if self.has(f"{stack}_bias"):
                values = self._of_gpt_oss(stack, int(expert), (height, *shape[1:]))
                return FloatTensor(values if part == "down" else values[int(part == "up") :: 2])
            if self.has(stack):
                values = self._slab(stack, int(expert), (height, *shape[1:]))
                return FloatTensor(values[-shape[0] :] if part == "up" else values[: shape[0]])
        raise ModelError(f"{self.source} has no tensor for {name}")

    def _slab(self, stack: str, expert: int, shape: tuple[int, ...]) -> Array:
        values: Array = self.base.tensor(stack, (self.experts, *shape)).values(
            slice(expert, expert + 1)
        )[0]
        return values

    def _of_gpt_oss(self, stack: str, expert: int, shape: tuple[int, ...]) -> Array:
        if len(shape) == 1:
            return self._slab(f"{stack}_bias", expert, shape)
        if self.has(stack):
            return self._slab(stack, expert, shape[::-1]).T
        # A byte holds two neighbouring codes, the first in its low half. A scale is a power of two.
        height, groups = shape[0], shape[1] // 32
        pairs = self._slab(f"{stack}_blocks", expert, (height, groups, 16))
        exponents = self._slab(f"{stack}_scales", expert, (height, groups)).astype(np.int32) - 127
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(height, groups, 32)
        values: Array = np.ldexp(_FP4[codes], exponents[..., None]).reshape(shape)
        return values
