"""A GGUF file's header, read from a stream, so that a remote file can be judged before its download.

The `gguf` package reads only a whole file on disk. The layout, all little-endian, is:

    "GGUF"  version  tensor count  field count
    each field:   name, type, value
    each tensor:  name, dimensions, type, offset from the start of the data
    padding to the alignment, and then the data
"""

import io
import math
import struct
from typing import IO, Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from lastword.core.errors import ModelError
from lastword.core.events import Json

_CODES = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", GGUFValueType.UINT64))
"""For each type of number, its letter in `struct`."""
_VERSIONS = (2, 3)


class Header(NamedTuple):
    metadata: Json
    tensors: dict[str, Json]
    """Each one's `offset`, `bytes`, `type` and `shape`, with the rows first."""


def read_header(file: IO[bytes], name: str) -> Header:
    """RoPE's scaling factors are small tensors, which Hugging Face keeps in the config.

    So their values are read too, and put in the metadata.
    """
    try:
        return _Reader(file, name).header()
    except (ValueError, KeyError, TypeError, ArithmeticError, RecursionError) as error:
        raise ModelError(f"{name} is truncated, or is not a GGUF file: {error}") from None


class _Reader:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)

    def header(self) -> Header:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start as one")
        version, tensor_count, field_count = self._numbers("IQQ")
        if not version & 0xFFFF:
            raise ModelError(f"{self._name} is big-endian, which is not supported")
        if version not in _VERSIONS:
            raise ModelError(f"{self._name} is of GGUF version {version}, which is not supported")
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(field_count)}
        tensors = dict(self._tensor() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        data_start = -(-self._file.tell() // alignment) * alignment
        for name, tensor in tensors.items():
            tensor["offset"] += data_start
            if tensor["offset"] + tensor["bytes"] > self._size:
                raise ValueError(f"it ends before {name} does")
            if name.startswith("rope_"):
                self._file.seek(tensor["offset"])
                metadata[name] = np.frombuffer(self._bytes(tensor["bytes"]), "<f4").tolist()
        return Header(metadata, tensors)

    def _tensor(self) -> tuple[str, Json]:
        name = self._string()
        shape = self._numbers(f"{self._count('I')}Q")[::-1]
        kind, offset = self._numbers("IQ")
        if kind not in GGML_QUANT_SIZES:
            raise ModelError(f"{name} has the GGML type {kind}, which is not supported")
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
        total = math.prod(shape) * size // weights
        return name, {"offset": offset, "bytes": total, "type": kind, "shape": list(shape)}

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(_CODES[kind])[0]
        (item_kind,), count = self._numbers("I"), self._count("Q")
        if item_kind in _CODES:
            return list(self._numbers(f"{count}{_CODES[item_kind]}"))
        return [self._value(item_kind) for _ in range(count)]

    def _string(self) -> str:
        return self._bytes(self._count("Q")).decode(errors="replace")

    def _count(self, code: str) -> int:
        """A length. That of a damaged file could ask for any amount of memory."""
        count: int = self._numbers(code)[0]
        if count > self._size:
            raise ValueError("a length is beyond its end")
        return count

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._bytes(struct.calcsize(f"<{codes}")))

    def _bytes(self, count: int) -> bytes:
        if count > self._size or len(data := self._file.read(count)) < count:
            raise ValueError("it ends within its header")
        return data
