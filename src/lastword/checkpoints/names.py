"""A model's one name, and the other ways to spell it."""

import re
from pathlib import Path

from lastword.checkpoints.gguf_names import part_names, quantization_of

_HUB_HOST = re.compile(r"\A(?:hf|huggingface)\.co/")
"""How Ollama and model pages begin a repository's name."""
_IN_HUB_CACHE = re.compile(r".*/models--(?P<repository>[^/]+)/snapshots/[^/]+/(?P<file>.+)")


def without_hub_host(source: str) -> str:
    return _HUB_HOST.sub("", source)


def means(typed: str, name: str) -> bool:
    """Whether a user's words cover a name. A repository covers all its GGUF files."""
    repository, _, file = name.partition(":")
    spellings = [name, repository]
    if file:
        spellings.append(f"{repository}:{quantization_of(file)}")
    is_its_path = str(Path(typed).expanduser().resolve()) == name
    return is_its_path or without_hub_host(typed).casefold() in map(str.casefold, spellings)


def name_of(weights: Path) -> str:
    """A repository or a folder; for GGUF, `REPOSITORY:FILE` or a file, with its first part's name."""
    is_gguf = weights.suffix.lower() == ".gguf"
    if cached := _IN_HUB_CACHE.fullmatch(weights.absolute().as_posix()):
        repository = cached["repository"].replace("--", "/")
        name = f"{repository}:{cached['file']}" if is_gguf else repository
    else:
        name = str(weights.resolve() if is_gguf else weights.parent.resolve())
    return part_names(name)[0]
