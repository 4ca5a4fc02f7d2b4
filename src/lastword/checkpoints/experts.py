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
from lastword.checkpoints.codings import FP4, Coding, Groups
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


class _Fp4Tensor(NamedTuple):
    """A byte holds two neighbouring codes, the first in its low half. A scale is a power of two."""

    pairs: Array
    exponents: Array

    def groups(self, rows: Array | slice) -> Groups:
        pairs = self.pairs[rows]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1, 32)
        # The exponent's bias is 127, and the levels are twice the format's values.
        scales = np.ldexp(np.float32(1), self.exponents[rows].astype(np.int32) - 128)[..., None]
        return Groups(codes, scales, 0 * scales)

    def values(self, rows: Array | slice) -> Array:
        codes, scales, *_ = self.groups(rows)
        values: Array = np.array(FP4.levels, np.float32)[codes] * scales
        return values.reshape(len(codes), -1)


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

    def coding(self, name: str) -> Coding | None:
        return FP4 if self._is_fp4 and _NAME.fullmatch(name) else self.base.coding(name)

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
                rows = slice(None) if part == "down" else slice(int(part == "up"), None, 2)
                return self._of_gpt_oss(stack, int(expert), (height, *shape[1:]), rows)
            if self.has(stack):
                values = self._slab(stack, int(expert), (height, *shape[1:]))
                return FloatTensor(values[-shape[0] :] if part == "up" else values[: shape[0]])
        raise ModelError(f"{self.source} has no tensor for {name}")

    def _slab(self, stack: str, expert: int, shape: tuple[int, ...]) -> Array:
        values: Array = self.base.tensor(stack, (self.experts, *shape)).values(
            slice(expert, expert + 1)
        )[0]
        return values

    def _of_gpt_oss(self, stack: str, expert: int, shape: tuple[int, ...], rows: slice) -> Tensor:
        if len(shape) == 1:
            return FloatTensor(self._slab(f"{stack}_bias", expert, shape)[rows])
        if not self._is_fp4:
            return FloatTensor(self._slab(stack, expert, shape[::-1]).T[rows])
        height, groups = shape[0], shape[1] // 32
        pairs = self._slab(f"{stack}_blocks", expert, (height, groups, 16))
        exponents = self._slab(f"{stack}_scales", expert, (height, groups))
        return _Fp4Tensor(pairs[rows], exponents[rows])

    @property
    def _is_fp4(self) -> bool:
        return bool((self.config.get("quantization_config") or {}).get("quant_method") == "mxfp4")
