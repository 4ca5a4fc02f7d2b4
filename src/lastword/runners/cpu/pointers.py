"""Typed pointers, and records of them, as both Python and the kernels see them.

As in C, `pointer + n` is n items further on, and a null pointer is false. In a kernel, a pointer is
an address. In Python it is an offset into a `Region`, so a program can be written before any of its
memory exists, and before the size of a buffer that many layers share is known.
"""

import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lastword.runners.cpu.layout import KEYS, WEIGHTS

WORD = 8
"""Bytes that each field of a stored record takes."""


class Region:
    """Bytes that are given their memory later."""

    memory: NDArray[np.uint8]

    def __init__(self, size: int = 0) -> None:
        self.size = size

    def view(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return self.memory[:size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Pointer:
    stride: ClassVar[int]
    item: ClassVar[str | None] = None
    """The NumPy name of the type that indexing gives, if it can be indexed."""

    region: Region | None = None
    offset: int = 0

    @classmethod
    def to(cls, array: NDArray[Any]) -> Self:
        region = Region(array.nbytes)
        region.memory = array.reshape(-1).view(np.uint8)
        return cls(region)

    @property
    def address(self) -> int:
        return self.region.memory.ctypes.data + self.offset if self.region else 0

    def __add__(self, items: int) -> Self:
        return type(self)(self.region, self.offset + items * self.stride)

    def __bool__(self) -> bool:
        return self.region is not None

    if TYPE_CHECKING:  # Only kernels index a pointer.

        def __getitem__(self, index: int) -> Any: ...

        def __setitem__(self, index: int, value: Any) -> None: ...


class BytePointer(Pointer):
    stride, item = 1, "int8"


class FloatPointer(Pointer):
    stride, item = 4, "float32"


class Int32Pointer(Pointer):
    stride, item = 4, "int32"


class Int64Pointer(Pointer):
    stride, item = 8, "int64"


class ByteGroups(Pointer):
    """Its items are 8-bit row groups."""

    stride = WEIGHTS.row_group


class ShortGroups(Pointer):
    """Its items are 16-bit row groups."""

    stride = KEYS.row_group


def stored(record: tuple[Any, ...]) -> bytes:
    """A named tuple as the kernels read it: a word for each field, with inner records in line."""
    words = []
    for kind, value in zip(type(record).__annotations__.values(), record, strict=True):
        if issubclass(kind, tuple):
            words.append(stored(value))
        elif issubclass(kind, Pointer):
            words.append(struct.pack("q", value.address))
        else:
            words.append(struct.pack("f4x" if kind is float else "q", value))
    return b"".join(words)
