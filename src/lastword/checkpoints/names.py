"""A model's one name, and the other ways to spell it."""

import os
import re
from pathlib import Path

from lastword.checkpoints.gguf_names import part_names, quantization_of

_HUB_HOST = re.compile(r"\A(?:hf|huggingface)\.co/")
"""How Ollama and model pages begin a repository's name."""
_IN_HUB_CACHE = re.compile(r".*/models--(?P<repository>[^/]+)/snapshots/[^/]+/(?P<file>.+)")


def without_hub_host(source: str) -> str:
    return _HUB_HOST.sub("", source)


def place_and_tag(source: str) -> tuple[str, str]:
    """What comes before a colon, and after it. On Windows, a drive's colon is part of the place."""
    drive, rest = os.path.splitdrive(source)
    place, _, tag = rest.partition(":")
    return drive + place, tag


def means(typed: str, name: str) -> bool:
    """Whether a user's words cover a name. A repository covers all its GGUF files."""
    repository, file = place_and_tag(name)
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
