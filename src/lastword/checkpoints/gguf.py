"""A model in one GGUF file, or split over several.

Building a file's tokenizer takes seconds, so its header is translated once into a cached *summary*.
That is a JSON object with an entry for each file that Hugging Face would have (`config.json`,
`tokenizer.json` and so on), and `tensors`, which gives each tensor's *location* under its Hugging
Face name:

    file, offset, bytes    which part of a split model holds it, and where
    type, shape            its GGML type, and its shape with the rows first
    interleaved_heads      if its rows were reordered for RoPE, the number of heads; or null
    shift                  what to add to its values to get Hugging Face's
    is_negated_exponential   it holds -exp(x), where Hugging Face has x
"""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from lastword.checkpoints import gguf_config, gguf_tokenizer, hub
from lastword.checkpoints.checkpoint import Array, check_shape, identity_of
from lastword.checkpoints.codings import Coding, Groups
from lastword.checkpoints.derived import derived
from lastword.checkpoints.gguf_blocks import BLOCK_TYPES
from lastword.checkpoints.gguf_header import Header, read_header
from lastword.checkpoints.gguf_names import part_names
from lastword.checkpoints.names import place_and_tag
from lastword.core.errors import ModelError

VERSION = 5
"""Raise this when the summary changes."""

_Type = gguf.GGMLQuantizationType


class _GgufTensor:
    def __init__(self, data: Array, order: Array, location: dict[str, Any]) -> None:
        """`data` holds each row's bytes, and Hugging Face's row i is the file's row `order[i]`."""
        self._data, self._order, self._type = data, order, _Type(location["type"])
        self._shift, self._is_exponential = location["shift"], location["is_negated_exponential"]

    def values(self, rows: Array | slice) -> Array:
        values: Array = gguf.quants.dequantize(self._data[self._order[rows]], self._type)
        if self._is_exponential:
            values = np.log(-values)
        return values + self._shift if self._shift else values

    def groups(self, rows: Array) -> Groups:
        blocks = self._data[self._order[rows]].reshape(-1, _block_bytes(self._type))
        return BLOCK_TYPES[self._type].groups(blocks, len(rows))


def _block_bytes(ggml_type: _Type) -> int:
    _, size = gguf.GGML_QUANT_SIZES[ggml_type]
    return size


class GgufCheckpoint:
    """Implements `Checkpoint`. A remote file is downloaded only once its weights are needed.

    Until then its header stands in for it, so a model that cannot run is refused early.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        repository, name = place_and_tag(source)
        path = Path(source).expanduser()
        self._repository = None if path.exists() or not name else repository
        self._names = part_names(name if self._repository else str(path))
        if self._repository and not self._cached_files():
            self._summary = _summary_of(self._remote_headers(repository))
        else:
            self._summary = self._stored_summary
        self.config: dict[str, Any] = self._summary["config.json"]

    def weight_files(self) -> list[Path]:
        return self._files

    @property
    def identity(self) -> object:
        return identity_of(self._files)

    def text(self, name: str) -> str | None:
        text: str | None = self._summary.get(name)
        return text

    def settings(self, name: str) -> dict[str, Any]:
        return dict(self._summary.get(name, {}))

    def has(self, name: str) -> bool:
        return name in self._summary["tensors"]

    def coding(self, name: str) -> Coding | None:
        block_type = BLOCK_TYPES.get(self._location(name)["type"])
        return block_type.coding if block_type else None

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
        return _GgufTensor(rows, order, location)

    def _location(self, name: str) -> dict[str, Any]:
        if name not in self._stored_summary["tensors"]:
            raise ModelError(f"{self.source} has no tensor for {name}")
        return dict(self._stored_summary["tensors"][name])

    @cached_property
    def _stored_summary(self) -> dict[str, Any]:
        path = derived("gguf", (VERSION, self.identity), partial(_summarize, self._files))
        return dict(json.loads(path.read_bytes()))

    @cached_property
    def _files(self) -> list[Path]:
        if not self._repository:
            files = [Path(name) for name in self._names]
        elif not (files := self._cached_files()):
            folder = hub.download(self._repository, self._names)
            files = [folder / name for name in self._names]
        if missing := next((file for file in files if not file.is_file()), None):
            raise ModelError(f"there is no file {missing}")
        return files

    def _cached_files(self) -> list[Path]:
        """All of a repository's parts, or none."""
        assert self._repository
        files = [file for name in self._names if (file := hub.cached(self._repository, name))]
        return files if len(files) == len(self._names) else []

    def _remote_headers(self, repository: str) -> Iterator[Header]:
        for name in self._names:
            with hub.remote_file(repository, name) as file:
                yield read_header(file, name)


def _summarize(files: list[Path], path: Path) -> None:
    path.write_text(json.dumps(_summary_of(map(_local_header, files))))


def _local_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return read_header(file, str(path))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _summary_of(headers: Iterable[Header]) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    tensors: dict[str, dict[str, Any]] = {}
    for index, header in enumerate(headers):
        metadata = header.metadata | metadata
        for name, location in header.tensors.items():
            _check_type(name, _Type(location["type"]))
            tensors[name] = location | {"file": index}
    config, named = gguf_config.translate(metadata, tensors)
    return {"config.json": config, "tensors": named, **gguf_tokenizer.translate(metadata)}


def _check_type(name: str, ggml_type: _Type) -> None:
    """A type is supported if the `gguf` package can dequantise a block of it."""
    try:
        gguf.quants.dequantize(np.zeros((1, _block_bytes(ggml_type)), np.uint8), ggml_type)
    except NotImplementedError:
        raise ModelError(f"{name} is {ggml_type.name}, which is not supported") from None
