"""A model in one GGUF file, or split over several."""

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
_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


class _Stored:
    def __init__(self, data: Array, kind: _Type, order: Array, shift: float) -> None:
        """`data` holds each row's bytes, and `order` says which of them each of our rows is."""
        self._data, self._kind, self._order, self._shift = data, kind, order, shift

    def values(self, rows: Array | slice) -> Array:
        values: Array = gguf.quants.dequantize(self._data[self._order[rows]], self._kind)
        return values + self._shift if self._shift else values

    def groups(self, rows: Array) -> Groups:
        blocks = self._data[self._order[rows]].reshape(-1, gguf.GGML_QUANT_SIZES[self._kind][1])
        scales = blocks[:, :2].view(np.float16).astype(np.float32)
        if self._kind is _Type.Q8_0:
            codes, minimums = blocks[:, 2:].view(np.int8), 0 * scales
        elif self._kind is _Type.Q4_0:
            codes, minimums = np.hstack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4]), 8 * scales
        else:
            scale_codes, minimum_codes = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
            pairs = blocks[:, 16:].reshape(-1, 4, 32)
            codes, scales = np.stack([pairs & 15, pairs >> 4], axis=2), scales * scale_codes
            minimums = blocks[:, 2:4].view(np.float16).astype(np.float32) * minimum_codes
        count = len(rows)
        return Groups(
            codes.reshape(count, -1, 32), scales.reshape(count, -1), minimums.reshape(count, -1)
        )


class GgufCheckpoint:
    """Reading a file's metadata takes many seconds, so a summary of it is cached."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._files = _locate(source)
        self.identity = identity_of(self._files)
        path = derived("gguf", (VERSION, self.identity), partial(_summarize, self._files))
        self._summary = json.loads(path.read_bytes())
        self.config: dict[str, Any] = self._summary["config.json"]

    def text(self, name: str) -> str | None:
        text: str | None = self._summary.get(name)
        return text

    def settings(self, name: str) -> dict[str, Any]:
        return dict(self._summary.get(name, {}))

    def bits(self, name: str) -> int | None:
        return _BITS.get(self._place(name)["type"])

    def dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype(np.float32 if self._place(name)["type"] == _Type.F32 else np.float16)

    def tensor(self, name: str, shape: tuple[int, ...]) -> _Stored:
        place = self._place(name)
        check_shape(name, tuple(place["shape"]), shape)
        data = np.memmap(
            self._files[place["file"]], np.uint8, "r", place["offset"], (place["bytes"],)
        )
        order = np.arange(shape[0])
        if heads := place["interleaved_heads"]:  # Each RoPE pair was stored side by side.
            order = order.reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1)
        return _Stored(
            np.asarray(data).reshape(shape[0], -1), _Type(place["type"]), order, place["shift"]
        )

    def _place(self, name: str) -> dict[str, Any]:
        if name not in self._summary["tensors"]:
            raise ModelError(f"{self.source} has no tensor for {name}")
        return dict(self._summary["tensors"][name])


def _locate(source: str) -> list[Path]:
    repository, _, name = source.partition(":")
    local = Path(source).expanduser().exists() or not name
    name = str(Path(source).expanduser()) if local else name
    total = int(split[1]) if (split := _SPLIT.search(name)) else 1
    names = [_SPLIT.sub(f"-{part:05}-of-{total:05}", name) for part in range(1, total + 1)]
    if local:
        files = [Path(each) for each in names]
    else:
        files = list(filter(None, (hub.cached(repository, each) for each in names)))
        if len(files) < total:
            folder = hub.download(repository, names)
            files = [folder / each for each in names]
    for file, each in zip(files, names, strict=True):
        if not file.is_file():
            raise ModelError(f"there is no file {each}" + ("" if local else f" in {repository}"))
    return files


def _summarize(files: list[Path], path: Path) -> None:
    metadata: dict[str, Any] = {}
    tensors: dict[str, dict[str, Any]] = {}
    for index, file in enumerate(files):
        try:
            reader = gguf.GGUFReader(file)
            metadata = {name: field.contents() for name, field in reader.fields.items()} | metadata
        except (ValueError, IndexError, KeyError, OverflowError, OSError) as error:
            raise ModelError(f"{file} is truncated, or is not a GGUF file: {error}") from None
        if reader.byte_order != "I":
            raise ModelError(f"{file} is big-endian, which is not supported")
        for tensor in reader.tensors:
            if tensor.name.startswith("rope_"):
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
    block = np.zeros((1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]), np.uint8)
    try:
        gguf.quants.dequantize(block, tensor.tensor_type)
    except NotImplementedError:
        raise ModelError(
            f"{tensor.name} is {tensor.tensor_type.name}, which is not supported"
        ) from None
