"""A model in Hugging Face's layout."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from lastword.checkpoints import hub
from lastword.checkpoints.checkpoint import Array, Groups, check_shape, identity_of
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


class _Floats(NamedTuple):
    array: Array

    def values(self, rows: Array | slice) -> Array:
        return self.array[rows]

    def groups(self, rows: Array) -> Groups:
        raise NotImplementedError


class FolderCheckpoint:
    """Weights are downloaded only when first needed, so an unsupported model is refused early."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = Path(source).expanduser()
        self._remote = not self.folder.is_dir()
        if self._remote:
            self.folder = self._downloaded() or hub.download(source, _SETTINGS)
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
        return identity_of(path for path, _ in self._places.values())

    def bits(self, name: str) -> None:
        return None

    def dtype(self, name: str) -> np.dtype[Any]:
        if name not in self._places:
            raise ModelError(f"{self.source} has no tensor {name}")
        path, key = self._places[name]
        with safe_open(path, "numpy") as file:
            stored = file.get_slice(key).get_dtype()
        if stored not in _DTYPES:
            raise ModelError(f"the tensor {name} is stored as {stored}, which is not supported")
        return np.dtype(_DTYPES[stored])

    def tensor(self, name: str, shape: tuple[int, ...]) -> _Floats:
        self.dtype(name)
        path, key = self._places[name]
        with safe_open(path, "numpy") as file:
            array = file.get_tensor(key)
        check_shape(name, array.shape, shape)
        return _Floats(array)

    def fetch_code(self) -> None:
        if self._remote:
            hub.download(self.source, ["*.py"], revision=self.folder.name)

    def fetch_weights(self) -> dict[Path, list[str]]:
        """Each file, and the keys that it holds."""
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
                advice = f". Delete {path.resolve()} to download it again"
                advice *= self._remote and path.exists()
                raise ModelError(f"cannot read the weights in {path}: {error}{advice}") from error
        return keys

    @cached_property
    def _places(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and key. The text model of a multimodal one has a prefix."""
        files = self.fetch_weights().items()
        return {key.replace("language_model.", ""): (p, key) for p, keys in files for key in keys}

    def _downloaded(self) -> Path | None:
        """The folder of an earlier download that got as far as the weights."""
        if not (config := hub.cached(self.source, "config.json")):
            return None
        whole = (config.parent / "tokenizer.json").exists() and any(
            config.parent.glob("*.safetensors")
        )
        return config.parent if whole else None
