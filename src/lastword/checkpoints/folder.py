"""Files in Hugging Face's layout: a local folder, or one snapshot of a repository."""

import json
from pathlib import Path
from typing import Any

from lastword.checkpoints import hub
from lastword.checkpoints.checkpoint import TOOL_TEMPLATE
from lastword.core.errors import ModelError

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
MODULES = "modules.json"
SENTENCE_FILES = [MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"]
_SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE,
    INDEX,
    ADAPTER_CONFIG,
    "vocab.txt",
    "added_tokens.json",
    *SENTENCE_FILES,
    "[0-9]_*/config.json",
]


class Folder:
    """A repository's settings and tokenizer are downloaded at once, and the rest by `fetch`."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.path = Path(source).expanduser()
        self.is_remote = not self.path.is_dir()
        if self.is_remote:
            self.path = self._cached() or hub.download(source, _SETTINGS)

    def text(self, name: str) -> str | None:
        path = self.path / name
        return path.read_text(encoding="utf-8-sig") if path.is_file() else None

    def settings(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.text(name) or "{}"))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.path / name} is not a JSON object: {error}") from error

    def fetch(self, names: list[str]) -> None:
        """Download those of the files, or patterns, that the repository has."""
        if self.is_remote and not all((self.path / name).exists() for name in names):
            # A snapshot's folder is named for its commit, so later files match the earlier ones.
            hub.download(self.source, names, revision=self.path.name)

    @property
    def holds_only_an_adapter(self) -> bool:
        """Some trainers leave the base model's config beside an adapter, without its weights."""
        may_have_weights = self.is_remote or any(self.path.glob("model*.safetensors"))
        has_model = (self.path / "config.json").exists() and may_have_weights
        return (self.path / ADAPTER_CONFIG).exists() and not has_model

    def _cached(self) -> Path | None:
        """The folder of an earlier download that got as far as the weights."""
        if not (config := hub.cached(self.source, "config.json")):
            return None
        folder = config.parent
        has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "vocab.txt").exists()
        complete = has_tokenizer and any(folder.glob("*.safetensors"))
        return folder if complete else None
