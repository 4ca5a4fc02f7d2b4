"""Floats to groups of integers, and groups to the kernels' panels."""

import numpy as np

from lastword.checkpoints.checkpoint import Array, Groups
from lastword.runners.cpu.layout import BYTE_LIMIT, COLUMNS, GROUP

_REFITS = 2
_TINY = np.float32(1e-30)


def quantize(rows: Array, bits: int) -> Groups:
    """`rows` is float32, with a width that is a whole number of groups."""
    values = rows.reshape(len(rows), -1, GROUP)
    return _bytes(values) if bits == 8 else _nibbles(values)


def _bytes(values: Array) -> Groups:
    exact = np.abs(values).max(axis=-1) / BYTE_LIMIT
    scales = exact.astype(np.float16)
    # Rounding a scale down would clip the group's largest weight.
    rounded_up = np.nextafter(scales, np.float16("inf"))
    scales = np.where(scales < exact, rounded_up, scales).astype(np.float32)
    codes = np.rint(values / np.maximum(scales, _TINY)[..., None])
    return Groups(codes, scales, 0 * scales)


def _nibbles(values: Array) -> Groups:
    """Start from each group's range, then refit its scale and minimum by least squares."""

    def codes_for(scales: Array, minimums: Array) -> Array:
        steps = (values + minimums[..., None]) / np.maximum(scales, _TINY)[..., None]
        return np.rint(steps, out=steps).clip(0, 15, out=steps)  # type: ignore[no-any-return]

    minimums, mean = -values.min(axis=-1), values.mean(axis=-1)
    scales = (values.max(axis=-1) + minimums) / 15
    for _ in range(_REFITS):
        codes = codes_for(scales, minimums)
        mean_code = codes.mean(axis=-1)
        covariance = np.einsum("rgi,rgi->rg", codes, values) / GROUP - mean_code * mean
        variance = np.einsum("rgi,rgi->rg", codes, codes) / GROUP - mean_code * mean_code
        scales = np.where(variance > 0, covariance / np.maximum(variance, _TINY), 0)
        minimums = scales * mean_code - mean
    scales, minimums = (each.astype(np.float16).astype(np.float32) for each in (scales, minimums))
    return Groups(codes_for(scales, minimums), scales, minimums)


def panels(groups: Groups, bits: int) -> Array:
    """The bytes of a whole number of panels. `codes` is int16."""

    def by_panel(array: Array) -> Array:
        """(rows, groups, n) to (panels, groups, the bytes of n by 32 columns)."""
        turned = array.reshape(-1, COLUMNS, *array.shape[1:]).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(turned).view(np.uint8).reshape(*turned.shape[:2], -1)

    stored: Array
    if bits == 8:
        stored, numbers = (groups.codes + 128).astype(np.uint8), [groups.scales]
    else:
        quads = groups.codes.astype(np.uint8).reshape(*groups.scales.shape, 4, 2, 4)
        pairs = quads[..., 0, :] | quads[..., 1, :] << 4
        stored = pairs.reshape(*groups.scales.shape, GROUP // 2)
        numbers = [groups.scales, groups.minimums]
    halves = np.stack(numbers, axis=-1).astype(np.float16)
    # Viewed as uint32, each four bytes of a column stay together, as the dot products need.
    return np.concatenate([by_panel(stored.view(np.uint32)), by_panel(halves)], axis=-1)
