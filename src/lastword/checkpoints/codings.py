"""The ways in which a group of 32 weights is held as small integers.

A weight is `scale * level - minimum`, where its *level* is what its stored *code* stands for.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SUPERBLOCK = 8
"""Groups that share their factors, in a coding that has superblocks."""


class Coding(NamedTuple):
    name: str
    bits: int
    levels: tuple[int, ...]
    """The level of each code."""
    scales: int = 1
    """How many equal parts of a group have a scale of their own."""
    has_minimums: bool = False
    has_superblocks: bool = False
    """Scales and minimums are small integers, times a *factor* for each that a superblock shares."""

    @property
    def is_table(self) -> bool:
        """The levels do not simply count up from the first."""
        return self.levels != tuple(range(self.levels[0], self.levels[0] + len(self.levels)))


def _signed(bits: int) -> tuple[int, ...]:
    return tuple(range(-(1 << bits - 1), 1 << bits - 1))


INT8 = Coding("int8", 8, _signed(8))
INT5 = Coding("int5", 5, _signed(5))
INT4 = Coding("int4", 4, _signed(4))
UINT5 = Coding("uint5", 5, tuple(range(32)), has_minimums=True)
UINT4 = Coding("uint4", 4, tuple(range(16)), has_minimums=True)
IQ4 = Coding("iq4", 4, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
FP4 = Coding("fp4", 4, (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
INT6_K = Coding("int6_k", 6, _signed(6), scales=2, has_superblocks=True)
UINT5_K = UINT5._replace(name="uint5_k", has_superblocks=True)
UINT4_K = UINT4._replace(name="uint4_k", has_superblocks=True)
IQ4_K = IQ4._replace(name="iq4_k", has_superblocks=True)
CODINGS = (INT8, INT5, INT4, UINT5, UINT4, IQ4, FP4, INT6_K, UINT5_K, UINT4_K, IQ4_K)


class Groups(NamedTuple):
    """Rows of weights in one coding."""

    codes: NDArray[Any]
    """(rows, groups, 32), in uint8."""
    scales: NDArray[Any]
    """(rows, groups, `Coding.scales`), in float32."""
    minimums: NDArray[Any]
    """(rows, groups, 1), in float32. They are zero if the coding has none."""
    factors: NDArray[Any] = np.ones((1, 1, 2), np.float32)
    """What the scales and then the minimums are multiplied by. It broadcasts to (rows, groups, 2)."""
