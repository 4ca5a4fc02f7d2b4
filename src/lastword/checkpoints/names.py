"""From a file of weights to the name of its model, however that was spelled when it was loaded."""

import re
from pathlib import Path

_IN_HUB_CACHE = re.compile(r".*/models--(?P<repository>[^/]+)/snapshots/[^/]+/(?P<file>.+)")
_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


def name_of(weights: Path) -> str:
    """A repository or a folder; for GGUF, `REPOSITORY:FILE` or a file, with its first part's name."""
    is_gguf = weights.suffix.lower() == ".gguf"
    if cached := _IN_HUB_CACHE.fullmatch(weights.absolute().as_posix()):
        repository = cached["repository"].replace("--", "/")
        name = f"{repository}:{cached['file']}" if is_gguf else repository
    else:
        name = str(weights.resolve() if is_gguf else weights.parent.resolve())
    return _PART.sub("-00001", name)
