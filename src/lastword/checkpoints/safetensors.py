"""A model in Hugging Face's layout."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from lastword.checkpoints import hub
from lastword.checkpoints.checkpoint import Array, check_shape, identity_of
from lastword.core.errors import ModelError

_INDEX = "model.safetensors.index.json"
_SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]
_DTYPES: dict[str, type[np.generic]] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}


class _FloatTensor(NamedTuple):
    array: Array

    def values(self, rows: Array | slice) -> Array:
        return self.array[rows]


class _Location(NamedTuple):
    path: Path
    key: str


class FolderCheckpoint:
    """Weights are downloaded only when first needed, so an unsupported model is refused early."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = Path(source).expanduser()
        self._remote = not self.folder.is_dir()
        if self._remote:
            self.folder = self._cached_folder() or hub.download(source, _SETTINGS)
        self.config = self.settings("config.json")
        if not self.config:
            raise ModelError(f"{source} has no config.json. For a GGUF model, name its .gguf file")

    def text(self, name: str) -> str | None:
        path = self.folder / name
        return path.read_text(encoding="utf-8-sig") if path.is_file() else None

    def settings(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.text(name) or "{}"))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.folder / name} is not a JSON object: {error}") from error

    @property
    def identity(self) -> object:
        return identity_of(location.path for location in self._locations.values())

    def bits(self, name: str) -> None:
        return None

    def dtype(self, name: str) -> np.dtype[Any]:
        if name not in self._locations:
            raise ModelError(f"{self.source} has no tensor {name}")
        path, key = self._locations[name]
        with safe_open(path, "numpy") as file:
            stored = file.get_slice(key).get_dtype()
        if stored not in _DTYPES:
            raise ModelError(f"the tensor {name} is stored as {stored}, which is not supported")
        return np.dtype(_DTYPES[stored])

    def tensor(self, name: str, shape: tuple[int, ...]) -> _FloatTensor:
        self.dtype(name)  # This refuses a tensor that is missing, or of an unsupported type.
        path, key = self._locations[name]
        with safe_open(path, "numpy") as file:
            array = file.get_tensor(key)
        check_shape(name, array.shape, shape)
        return _FloatTensor(array)

    def fetch_code(self) -> None:
        """Download the model's own Python files."""
        if self._remote:
            # A snapshot's folder is named for its commit, so later files match the earlier ones.
            hub.download(self.source, ["*.py"], revision=self.folder.name)

    def fetch_weights(self) -> dict[Path, list[str]]:
        """Download the weights if need be. Returns each file, and the keys that it holds."""
        listed = self.settings(_INDEX).get("weight_map", {}).values()
        names = sorted(set(listed)) or ["model.safetensors"]
        if self._remote and not all((self.folder / name).exists() for name in names):
            hub.download(self.source, names, revision=self.folder.name)
        keys = {}
        for path in (self.folder / name for name in names):
            try:
                with safe_open(path, "numpy") as file:
                    keys[path] = file.keys()
            except (OSError, SafetensorError) as error:
                message = f"cannot read the weights in {path}: {error}"
                if self._remote and path.exists():
                    message += f". Delete {path.resolve()} to download it again"
                raise ModelError(message) from error
        return keys

    @cached_property
    def _locations(self) -> dict[str, _Location]:
        """Each tensor by its name, less the prefix that a multimodal model gives its text model."""
        return {
            key.replace("language_model.", ""): _Location(path, key)
            for path, keys in self.fetch_weights().items()
            for key in keys
        }

    def _cached_folder(self) -> Path | None:
        """The folder of an earlier download that got as far as the weights."""
        if not (config := hub.cached(self.source, "config.json")):
            return None
        folder = config.parent
        complete = (folder / "tokenizer.json").exists() and any(folder.glob("*.safetensors"))
        return folder if complete else None
