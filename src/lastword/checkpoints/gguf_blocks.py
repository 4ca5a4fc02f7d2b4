"""The GGML types that the kernels take as they are, and how to read their blocks.

A block is one group of 32 weights, or a superblock of eight for the K types and IQ4_XS.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from lastword.checkpoints import codings
from lastword.checkpoints.checkpoint import Array
from lastword.checkpoints.codings import SUPERBLOCK, Coding, Groups


class _Parts(NamedTuple):
    """The fields of `Groups`, with a line for each block."""

    codes: Array
    scales: Array
    minimums: Array | None = None
    factors: Array | None = None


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
    return _Parts(blocks[:, 2:] ^ 128, _half(blocks, 0))


def _q4_0(blocks: Array) -> _Parts:
    return _Parts(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0))


def _q4_1(blocks: Array) -> _Parts:
    return _Parts(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), -_half(blocks, 2))


def _q5_0(blocks: Array) -> _Parts:
    return _Parts(_five_bits(blocks[:, 2:]), _half(blocks, 0))


def _q5_1(blocks: Array) -> _Parts:
    return _Parts(_five_bits(blocks[:, 4:]), _half(blocks, 0), -_half(blocks, 2))


def _q4_k(blocks: Array) -> _Parts:
    scales, minimums = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    factors = np.hstack([_half(blocks, 0), _half(blocks, 2)])
    return _Parts(_fields(blocks[:, -128:], 4, 32), scales, minimums, factors)


def _q5_k(blocks: Array) -> _Parts:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _fields(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Array) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _Parts(codes, blocks[:, 192:208].view(np.int8), factors=_half(blocks, 208))


def _iq4_xs(blocks: Array) -> _Parts:
    scales = (_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4).view(np.int8) - 32
    return _Parts(_fields(blocks[:, 8:], 4, 16), scales, factors=_half(blocks, 0))


def _mxfp4(blocks: Array) -> _Parts:
    return _Parts(_fields(blocks[:, 1:], 4, 16), quants.MXFP4.e8m0_to_fp32_half(blocks[:, :1]))


class BlockType(NamedTuple):
    coding: Coding
    read: Callable[[Array], _Parts]

    def groups(self, blocks: Array, rows: int) -> Groups:
        """`blocks` has a line of bytes for each block of so many rows."""
        codes, scales, minimums, factors = self.read(blocks)
        scales = scales.reshape(rows, -1, self.coding.scales).astype(np.float32)
        if minimums is None:
            minimums = np.zeros_like(scales[..., :1])
        groups = Groups(codes.reshape(rows, -1, 32), scales, minimums.reshape(rows, -1, 1))
        if factors is None:
            return groups
        by_superblock = factors.reshape(rows, -1, factors.shape[-1])
        return groups._replace(factors=by_superblock.repeat(SUPERBLOCK, axis=1))


BLOCK_TYPES = {
    Type.Q8_0: BlockType(codings.INT8, _q8_0),
    Type.Q6_K: BlockType(codings.INT6_K, _q6_k),
    Type.Q5_0: BlockType(codings.INT5, _q5_0),
    Type.Q5_1: BlockType(codings.UINT5, _q5_1),
    Type.Q5_K: BlockType(codings.UINT5_K, _q5_k),
    Type.Q4_0: BlockType(codings.INT4, _q4_0),
    Type.Q4_1: BlockType(codings.UINT4, _q4_1),
    Type.Q4_K: BlockType(codings.UINT4_K, _q4_k),
    Type.IQ4_NL: BlockType(codings.IQ4, _q4_0),
    Type.IQ4_XS: BlockType(codings.IQ4_K, _iq4_xs),
    Type.MXFP4: BlockType(codings.FP4, _mxfp4),
}
