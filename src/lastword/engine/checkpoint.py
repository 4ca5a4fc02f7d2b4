"""A model's files: finding them by Hugging Face id or folder, and reading them."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from lastword.core.errors import ModelError

_SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
_DTYPES: dict[str, type[np.generic]] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
}


class Checkpoint:
    """Weights are downloaded only when first needed, so an unsupported model is refused early."""

    def __init__(self, source: str) -> None:
        self.source = source
        local = Path(source).expanduser()
        self._remote = not local.is_dir()
        self.folder = self._downloaded() or self._download(_SETTINGS) if self._remote else local
        self.config = self.settings("config.json")
        if not self.config:
            raise ModelError(f"{source} has no config.json")

    def text(self, name: str) -> str | None:
        path = self.folder / name
        return path.read_text(encoding="utf-8-sig") if path.is_file() else None

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if the model has no such file."""
        try:
            return dict(json.loads(self.text(name) or "{}"))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.folder / name} is not a JSON object: {error}") from error

    @property
    def identity(self) -> list[tuple[str, int, int]]:
        """Changes when the weights do."""
        files = sorted(set(self._files.values()))
        return [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]

    def dtype(self, name: str) -> np.dtype[Any]:
        with self._open(name) as file:
            stored = file.get_slice(name).get_dtype()
        if stored not in _DTYPES:
            raise ModelError(f"the tensor {name} is stored as {stored}, which is not supported")
        return np.dtype(_DTYPES[stored])

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        self.dtype(name)
        with self._open(name) as file:
            tensor: NDArray[Any] = file.get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tensor.shape}, but config.json implies {shape}")
        return tensor

    def _open(self, name: str) -> Any:
        if name not in self._files:
            raise ModelError(f"{self.source} has no tensor {name}")
        return safe_open(self._files[name], "numpy")

    @cached_property
    def _files(self) -> dict[str, Path]:
        """The file that holds each tensor."""
        index = self.settings("model.safetensors.index.json").get("weight_map", {})
        names = sorted(set(index.values())) or ["model.safetensors"]
        if self._remote and not all((self.folder / name).exists() for name in names):
            self._download(names, revision=self.folder.name)
        files: dict[str, Path] = {}
        for path in (self.folder / name for name in names):
            try:
                with safe_open(path, "numpy") as file:
                    files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read the weights in {path}: {error}") from error
        return files

    def _downloaded(self) -> Path | None:
        """The folder of an earlier download that got as far as the weights. It needs no network."""
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(self.source, "config.json")
        except ValueError as error:
            raise ModelError(f"{self.source} is neither a folder nor a Hugging Face id") from error
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        whole = (folder / "tokenizer.json").exists() and any(folder.glob("*.safetensors"))
        return folder if whole else None

    def _download(self, names: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(snapshot_download(self.source, allow_patterns=names, revision=revision))
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.source} is gated: accept its terms at https://huggingface.co/{self.source},"
                " then run `hf auth login` or set HF_TOKEN"
            ) from error
        except (OSError, errors.HfHubHTTPError) as error:
            raise ModelError(
                f"{self.source} is not a folder, and cannot be downloaded from Hugging Face."
                f" Check its spelling, your connection and, if it is private, HF_TOKEN. ({error})"
            ) from error
