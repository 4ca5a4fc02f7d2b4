"""The GGML types that the kernels take as they are, and how to read their blocks.

A block is one group of 32 weights, or eight groups for the K types and IQ4_XS. Those eight share
a float16 scale, and each has a small integer multiplier of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from lastword.checkpoints import codings
from lastword.checkpoints.checkpoint import Array
from lastword.checkpoints.codings import Coding, Groups

_Parts = tuple[Array, Array, Array | None]
"""Codes, scales and any minimums, in order but in any shape."""


def _half(blocks: Array, offset: int) -> Array:
    return blocks[:, offset : offset + 2].view(np.float16).astype(np.float32)


def _fields(data: Array, width: int, run: int) -> Array:
    """Fields of `width` bits, by block: the lowest of each of `run` bytes, then their next."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields: Array = data.reshape(len(data), -1, 1, run) >> shifts & (1 << width) - 1
    return fields.reshape(len(data), -1)


def _five_bits(data: Array) -> Array:
    """Four bytes of top bits, and then the low four bits of each code."""
    codes: Array = _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4
    return codes


def _q8_0(blocks: Array) -> _Parts:
    return blocks[:, 2:] ^ 128, _half(blocks, 0), None


def _q4_0(blocks: Array) -> _Parts:
    return _fields(blocks[:, 2:], 4, 16), _half(blocks, 0), None


def _q4_1(blocks: Array) -> _Parts:
    return _fields(blocks[:, 4:], 4, 16), _half(blocks, 0), -_half(blocks, 2)


def _q5_0(blocks: Array) -> _Parts:
    return _five_bits(blocks[:, 2:]), _half(blocks, 0), None


def _q5_1(blocks: Array) -> _Parts:
    return _five_bits(blocks[:, 4:]), _half(blocks, 0), -_half(blocks, 2)


def _q4_k(blocks: Array) -> _Parts:
    of_scale, of_minimum = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    codes = _fields(blocks[:, -128:], 4, 32)
    return codes, _half(blocks, 0) * of_scale, _half(blocks, 2) * of_minimum


def _q5_k(blocks: Array) -> _Parts:
    low, scales, minimums = _q4_k(blocks)
    return low | _fields(blocks[:, 16:48], 1, 32) << 4, scales, minimums


def _q6_k(blocks: Array) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _iq4_xs(blocks: Array) -> _Parts:
    multipliers = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _fields(blocks[:, 8:], 4, 16), _half(blocks, 0) * (multipliers.view(np.int8) - 32), None


def _mxfp4(blocks: Array) -> _Parts:
    return _fields(blocks[:, 1:], 4, 16), quants.MXFP4.e8m0_to_fp32_half(blocks[:, :1]), None


class BlockType(NamedTuple):
    coding: Coding
    read: Callable[[Array], _Parts]

    def groups(self, blocks: Array, rows: int) -> Groups:
        """`blocks` has a line of bytes for each block of so many rows."""
        codes, scales, minimums = self.read(blocks)
        codes, scales = codes.reshape(rows, -1, 32), scales.reshape(rows, -1, self.coding.scales)
        if minimums is None:
            return Groups(codes, scales, np.zeros_like(scales[..., :1]))
        return Groups(codes, scales, minimums.reshape(rows, -1, 1))


BLOCK_TYPES = {
    Type.Q8_0: BlockType(codings.INT8, _q8_0),
    Type.Q6_K: BlockType(codings.INT6, _q6_k),
    Type.Q5_0: BlockType(codings.INT5, _q5_0),
    Type.Q5_1: BlockType(codings.UINT5, _q5_1),
    Type.Q5_K: BlockType(codings.UINT5, _q5_k),
    Type.Q4_0: BlockType(codings.INT4, _q4_0),
    Type.Q4_1: BlockType(codings.UINT4, _q4_1),
    Type.Q4_K: BlockType(codings.UINT4, _q4_k),
    Type.IQ4_NL: BlockType(codings.IQ4, _q4_0),
    Type.IQ4_XS: BlockType(codings.IQ4, _iq4_xs),
    Type.MXFP4: BlockType(codings.FP4, _mxfp4),
}
