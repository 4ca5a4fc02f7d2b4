"""A model in one GGUF file, or split over several.

Reading a file's metadata takes many seconds, so it is translated once into a cached *summary*. That
is a JSON object with an entry for each file that Hugging Face would have (`config.json`,
`tokenizer.json` and so on), and `tensors`, which gives each tensor's *location* under its Hugging
Face name:

    file, offset, bytes    which part of a split model holds it, and where
    type, shape            its GGML type, and its shape with the rows first
    interleaved_heads      if its rows were reordered for RoPE, the number of heads; or null
    shift                  what to add to its values to get Hugging Face's
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from lastword.checkpoints import gguf_config, gguf_tokenizer, hub
from lastword.checkpoints.checkpoint import Array, Groups, check_shape, identity_of
from lastword.checkpoints.derived import derived
from lastword.core.errors import ModelError

VERSION = 1
"""Raise this when the summary changes."""

_Type = gguf.GGMLQuantizationType
_BITS = {_Type.Q8_0: 8, _Type.Q4_0: 4, _Type.Q4_K: 4}
"""The types that the kernels can take with no second rounding."""
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
"""The end of a part's name, as in `model-00001-of-00003.gguf`."""


class _GgufTensor:
    def __init__(self, data: Array, ggml_type: _Type, order: Array, shift: float) -> None:
        """`data` holds each row's bytes, and Hugging Face's row i is the file's row `order[i]`."""
        self._data, self._type, self._order, self._shift = data, ggml_type, order, shift

    def values(self, rows: Array | slice) -> Array:
        values: Array = gguf.quants.dequantize(self._data[self._order[rows]], self._type)
        return values + self._shift if self._shift else values

    def groups(self, rows: Array) -> Groups:
        blocks = self._data[self._order[rows]].reshape(-1, _block_bytes(self._type))
        codes, scales, minimums = _unpack(blocks, self._type)
        count = len(rows)
        return Groups(
            codes.reshape(count, -1, 32), scales.reshape(count, -1), minimums.reshape(count, -1)
        )


def _block_bytes(ggml_type: _Type) -> int:
    _, size = gguf.GGML_QUANT_SIZES[ggml_type]
    return size


def _unpack(blocks: Array, ggml_type: _Type) -> tuple[Array, Array, Array]:
    """The codes, scales and minimums of blocks, each of which starts with a float16 scale."""
    scales = blocks[:, :2].view(np.float16).astype(np.float32)
    if ggml_type is _Type.Q8_0:
        # 32 signed bytes follow.
        return blocks[:, 2:].view(np.int8), scales, 0 * scales
    if ggml_type is _Type.Q4_0:
        # 16 bytes follow, whose low halves are the first 16 codes. A code of 8 stands for zero.
        return np.hstack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4]), scales, 8 * scales
    # A Q4_K block has 8 groups. A float16 minimum follows, then 6-bit multipliers of the scale and
    # the minimum for each group, and then 32 bytes for each pair of groups.
    minimums = blocks[:, 2:4].view(np.float16).astype(np.float32)
    scale_multipliers, minimum_multipliers = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    pairs = blocks[:, 16:].reshape(-1, 4, 32)
    codes = np.stack([pairs & 15, pairs >> 4], axis=2)
    return codes, scales * scale_multipliers, minimums * minimum_multipliers


class GgufCheckpoint:
    """Implements `Checkpoint`."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._files = _find_files(source)
        self.identity = identity_of(self._files)
        path = derived("gguf", (VERSION, self.identity), partial(_summarize, self._files))
        self._summary = json.loads(path.read_bytes())
        self.config: dict[str, Any] = self._summary["config.json"]

    def weight_files(self) -> list[Path]:
        return self._files

    def text(self, name: str) -> str | None:
        text: str | None = self._summary.get(name)
        return text

    def settings(self, name: str) -> dict[str, Any]:
        return dict(self._summary.get(name, {}))

    def has(self, name: str) -> bool:
        return name in self._summary["tensors"]

    def bits(self, name: str) -> int | None:
        return _BITS.get(self._location(name)["type"])

    def dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype(np.float32 if self._location(name)["type"] == _Type.F32 else np.float16)

    def tensor(self, name: str, shape: tuple[int, ...]) -> _GgufTensor:
        location = self._location(name)
        check_shape(name, tuple(location["shape"]), shape)
        file = self._files[location["file"]]
        data = np.memmap(file, np.uint8, "r", location["offset"], (location["bytes"],))
        order = np.arange(shape[0])
        if heads := location["interleaved_heads"]:
            # The file has each RoPE pair side by side. Hugging Face has them half a head apart.
            order = order.reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1)
        rows = np.asarray(data).reshape(shape[0], -1)
        return _GgufTensor(rows, _Type(location["type"]), order, location["shift"])

    def _location(self, name: str) -> dict[str, Any]:
        if name not in self._summary["tensors"]:
            raise ModelError(f"{self.source} has no tensor for {name}")
        return dict(self._summary["tensors"][name])


def _find_files(source: str) -> list[Path]:
    """All the parts of a model, given a path or `ID:FILE.gguf` for any one of them."""
    repository, _, name = source.partition(":")
    path = Path(source).expanduser()
    local = path.exists() or not name
    names = _part_names(str(path) if local else name)
    files = [Path(each) for each in names] if local else _fetch(repository, names)
    for file, each in zip(files, names, strict=True):
        if not file.is_file():
            where = "" if local else f" in {repository}"
            raise ModelError(f"there is no file {each}{where}")
    return files


def _part_names(name: str) -> list[str]:
    split = _SPLIT.search(name)
    if not split:
        return [name]
    total = int(split[1])
    return [_SPLIT.sub(f"-{part:05}-of-{total:05}", name) for part in range(1, total + 1)]


def _fetch(repository: str, names: list[str]) -> list[Path]:
    cached = [file for name in names if (file := hub.cached(repository, name))]
    if len(cached) == len(names):
        return cached
    folder = hub.download(repository, names)
    return [folder / name for name in names]


def _summarize(files: list[Path], path: Path) -> None:
    metadata: dict[str, Any] = {}
    tensors: dict[str, dict[str, Any]] = {}
    for index, file in enumerate(files):
        try:
            reader = gguf.GGUFReader(file)
            metadata = {name: field.contents() for name, field in reader.fields.items()} | metadata
        except (ValueError, IndexError, KeyError, OverflowError, OSError) as error:
            raise ModelError(f"{file} is truncated, or is not a GGUF file: {error}") from None
        if reader.byte_order != "I":  # "I" is for the same order as this machine's.
            raise ModelError(f"{file} is big-endian, which is not supported")
        for tensor in reader.tensors:
            if tensor.name.startswith("rope_"):
                # These are RoPE's scaling factors, which Hugging Face keeps in the config.
                metadata[tensor.name] = tensor.data.tolist()
            _check_type(tensor)
            tensors[tensor.name] = {
                "file": index,
                "offset": int(tensor.data_offset),
                "bytes": int(tensor.n_bytes),
                "type": int(tensor.tensor_type),
                "shape": tensor.shape[::-1].tolist(),
            }
    config, named = gguf_config.translate(metadata, tensors)
    summary = {"config.json": config, "tensors": named, **gguf_tokenizer.translate(metadata)}
    path.write_text(json.dumps(summary))


def _check_type(tensor: Any) -> None:
    """A type is supported if the `gguf` package can dequantise a block of it."""
    block = np.zeros((1, _block_bytes(tensor.tensor_type)), np.uint8)
    try:
        gguf.quants.dequantize(block, tensor.tensor_type)
    except NotImplementedError:
        raise ModelError(
            f"{tensor.name} is {tensor.tensor_type.name}, which is not supported"
        ) from None
