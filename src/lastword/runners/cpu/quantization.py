"""Floats to groups of integers, and groups to the kernels' panels and back."""

import functools

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.checkpoints.codings import INT8, SUPERBLOCK, UINT4, Coding, Groups
from lastword.runners.cpu.layout import BYTE_LIMIT, CODE_FIELDS, COLUMNS, GROUP, encoding_of

_REFITS = 2
_TINY = np.float32(1e-30)
_EACH_BYTE = 0x01010101


def quantize(rows: Array, coding: Coding) -> Groups:
    """`rows` is float32 in whole groups, and the coding is INT8 or UINT4."""
    return {INT8: _bytes, UINT4: _nibbles}[coding](rows.reshape(len(rows), -1, GROUP))


def _bytes(values: Array) -> Groups:
    exact = np.abs(values).max(axis=-1) / BYTE_LIMIT
    scales = exact.astype(np.float16)
    # Rounding a scale down would clip the group's largest weight.
    rounded_up = np.nextafter(scales, np.float16("inf"))
    scales = np.where(scales < exact, rounded_up, scales).astype(np.float32)
    levels = np.rint(values / np.maximum(scales, _TINY)[..., None])
    return Groups((levels + 128).astype(np.uint8), scales[..., None], 0 * scales[..., None])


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
    codes = codes_for(scales, minimums).astype(np.uint8)
    return Groups(codes, scales[..., None], minimums[..., None])


def planes(groups: Groups, coding: Coding) -> list[Array]:
    """What a whole number of panels add to each of a matrix's planes."""
    # Viewed as uint32, a quad's four codes move together.
    words = quads = groups.codes.view(np.uint32)
    if coding.bits < 8:
        words = np.zeros((*quads.shape[:2], coding.bits), np.uint32)
        for quad, fields in enumerate(CODE_FIELDS[coding.bits]):
            for word, shift, width, position in fields:
                words[..., word] |= (quads[..., quad] >> position & _mask(width)) << shift
    of_codes = np.split(words, coding.bits // encoding_of(coding).plane_words, axis=-1)
    return [*map(_by_panel, of_codes), _last_plane(groups, coding)]


def _last_plane(groups: Groups, coding: Coding) -> Array:
    kinds = 1 + coding.has_minimums
    numbers = np.concatenate([groups.scales, groups.minimums][:kinds], axis=-1)
    if not coding.has_superblocks:
        return _by_panel((numbers * groups.factors[..., :kinds]).astype(np.float16))
    factors = _by_panel(groups.factors[:, ::SUPERBLOCK, :kinds])
    integers = _by_panel(numbers.astype(np.int8)).reshape(*factors.shape[:2], -1)
    return np.concatenate([factors, integers], axis=-1)


def _by_panel(array: Array) -> Array:
    """(rows, groups, n) to (panels, groups, the bytes of n by 32 columns)."""
    turned = array.reshape(-1, COLUMNS, *array.shape[1:]).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(turned).view(np.uint8).reshape(*turned.shape[:2], -1)


def _mask(width: int) -> int:
    return ((1 << width) - 1) * _EACH_BYTE


class Table:
    """A packed matrix as a table of rows, so that it can also serve as an embedding."""

    def __init__(self, memory: Array, coding: Coding, groups: int) -> None:
        encoding = encoding_of(coding)
        panels = len(memory) // encoding.panel_group // groups
        of_codes, last = np.split(memory, [panels * groups * encoding.panel_items])
        by_plane = of_codes.view(np.uint32).reshape(
            -1, panels, groups, encoding.plane_words, COLUMNS
        )
        self._words = by_plane.transpose(1, 4, 2, 0, 3)
        self._numbers: Array
        if coding.has_superblocks:
            superblocks = last.reshape(panels, groups // SUPERBLOCK, -1)
            factors, integers = np.split(superblocks, [encoding.factor_bytes], axis=-1)
            shape = superblocks.shape[:2]
            self._factors = factors.view(np.float32).reshape(*shape, 1, -1, COLUMNS)
            self._numbers = integers.view(np.int8).reshape(*shape, SUPERBLOCK, -1, COLUMNS)
        else:
            self._numbers = last.view(np.float16).reshape(panels, groups, -1, COLUMNS)
        self._coding = coding
        self._levels = np.array(coding.levels, np.float32)

    def rows(self, indices: Array) -> Array:
        """In float32."""
        coding, (panel, column) = self._coding, np.divmod(indices, COLUMNS)
        words = self._words[panel, column].reshape(len(indices), -1, coding.bits)
        numbers = self._numbers[panel, ..., column].astype(np.float32)
        if coding.has_superblocks:
            numbers *= self._factors[panel, ..., column]
        numbers = numbers.reshape(*words.shape[:2], -1, 1)
        # The fields of one quad do not overlap, so adding them up joins them.
        word, shift, mask, position, firsts = _all_fields(coding.bits)
        quads = np.add.reduceat(
            (words[..., word] >> shift & mask) << position, firsts, -1, np.uint32
        )
        codes = np.ascontiguousarray(quads).view(np.uint8)
        levels = self._levels.take(codes).reshape(*codes.shape[:2], coding.scales, -1)
        values: Array = levels * numbers[:, :, : coding.scales]
        if coding.has_minimums:
            values -= numbers[:, :, coding.scales :]
        return values.reshape(len(indices), -1)


@functools.cache
def _all_fields(bits: int) -> tuple[Array, Array, Array, Array, Array]:
    """Every field's word, shift, mask and position, and the index of each quad's first field."""
    fields = [field for quad in CODE_FIELDS[bits] for field in quad]
    word, shift, width, position = np.array(fields, np.uint32).T
    masks = np.array([_mask(int(each)) for each in width], np.uint32)
    return word, shift, masks, position, np.flatnonzero(position == 0)
