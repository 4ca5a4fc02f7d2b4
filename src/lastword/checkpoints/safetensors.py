"""A model in Hugging Face's layout."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from lastword.checkpoints.checkpoint import Array, Tensor, check_shape, identity_of
from lastword.checkpoints.folder import INDEX, Folder
from lastword.core.errors import ModelError

_DTYPES: dict[str, type[np.generic]] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}


class FloatTensor(NamedTuple):
    array: Array

    def values(self, rows: Array | slice) -> Array:
        return self.array[rows]


class _StoredTensor(NamedTuple):
    """Only the rows that are asked for are read, since one tensor can take gigabytes."""

    stored: Any

    def values(self, rows: Array | slice) -> Array:
        indices = np.arange(self.stored.get_shape()[0])[rows]
        first = int(indices.min())
        span: Array = self.stored[first : int(indices.max()) + 1]
        return span if isinstance(rows, slice) and not rows.step else span[indices - first]


class _Location(NamedTuple):
    path: Path
    key: str


class FolderCheckpoint:
    """Weights are downloaded only when first needed, so an unsupported model is refused early."""

    def __init__(self, files: Folder) -> None:
        self.files = files
        self.source, self.folder = files.source, files.path
        self.config = self.settings("config.json")
        if not self.config:
            raise ModelError(f"{self.source} has no config.json, and no GGUF file")

    def text(self, name: str) -> str | None:
        return self.files.text(name)

    def settings(self, name: str) -> dict[str, Any]:
        return self.files.settings(name)

    @property
    def identity(self) -> object:
        return identity_of(location.path for location in self._locations.values())

    def weight_files(self) -> list[Path]:
        return list(self.fetch_weights())

    def has(self, name: str) -> bool:
        return name in self._locations

    def coding(self, name: str) -> None:
        return None

    def _dtype(self, name: str) -> np.dtype[Any]:
        if name not in self._locations:
            raise ModelError(f"{self.source} has no tensor {name}")
        path, key = self._locations[name]
        with safe_open(path, "numpy") as file:
            stored = file.get_slice(key).get_dtype()
        if stored == "U8" and name.endswith(("_blocks", "_scales")):  # The two parts of MXFP4.
            return np.dtype(np.uint8)
        if stored not in _DTYPES:
            raise ModelError(f"the tensor {name} is stored as {stored}, which is not supported")
        return np.dtype(_DTYPES[stored])

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self._dtype(name)  # This refuses a tensor that is missing, or of an unsupported type.
        path, key = self._locations[name]
        with safe_open(path, "numpy") as file:
            stored = file.get_slice(key)
        check_shape(name, tuple(stored.get_shape()), shape)
        return _StoredTensor(stored)

    def fetch_code(self) -> None:
        """Download the model's own Python files."""
        self.files.fetch(["*.py"])

    def fetch_weights(self) -> dict[Path, list[str]]:
        """Download the weights if need be. Returns each file, and the keys that it holds."""
        listed = self.settings(INDEX).get("weight_map", {}).values()
        names = sorted(set(listed)) or ["model.safetensors"]
        self.files.fetch(names)
        keys = {}
        for path in (self.folder / name for name in names):
            try:
                with safe_open(path, "numpy") as file:
                    keys[path] = file.keys()
            except (OSError, SafetensorError) as error:
                message = f"cannot read the weights in {path}: {error}"
                if self.files.is_remote and path.exists():
                    message += f". Delete {path.resolve()} to download it again"
                raise ModelError(message) from error
        return keys

    @cached_property
    def _locations(self) -> dict[str, _Location]:
        locations = {
            text_model_name(key): _Location(path, key)
            for path, keys in self.fetch_weights().items()
            for key in keys
        }
        if "embed_tokens.weight" in locations:  # A decoder that was saved without its head.
            return {f"model.{name}": location for name, location in locations.items()}
        return locations


def text_model_name(key: str) -> str:
    """A tensor's name, less the prefix that a multimodal model gives its text model.

    Nemotron calls its `model` a `backbone`.
    """
    name = key.replace("language_model.", "")
    return f"model.{name.removeprefix('backbone.')}" if name.startswith("backbone.") else name
