"""Random quantised weights."""

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
_MEAN_CODE = {Type.Q4_1: -7.5, Type.Q5_1: -15.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}
"""The ratio of a block's second float to its first that centres its weights on zero."""


def random_blocks(kind, shape, rng, spread=0.02):
    """A GGML tensor of random bytes, whose blocks have scales that give weights of this size."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.frombuffer(bytearray(rng.bytes(np.prod(shape) // weights * size)), np.uint8)
    blocks = blocks.reshape(-1, size)
    if kind is Type.MXFP4:
        blocks[:, 0] = blocks[:, 0] % 3 + round(126 + np.log2(spread / 6))
        return blocks.reshape(shape[0], -1)
    floats = np.array([1, _MEAN_CODE[kind]] if kind in _MEAN_CODE else [1], np.float16)
    place = slice(-2, None) if kind is Type.Q6_K else slice(floats.nbytes)
    blocks[:64, place] = floats.view(np.uint8)
    scale = spread / gguf.quants.dequantize(blocks[:64], kind).std()
    factors = scale * rng.uniform(0.8, 1.2, (len(blocks), 1))
    blocks[:, place] = (floats * factors).astype(np.float16).view(np.uint8)
    return blocks.reshape(shape[0], -1)


def values_of(groups, coding):
    codes, scales, minimums, factors = groups
    scales, minimums = scales * factors[..., :1], minimums * factors[..., -1:]
    levels = np.array(coding.levels, np.float32)[codes]
    return (levels * scales.repeat(32 // coding.scales, -1) - minimums).reshape(len(codes), -1)
