"""Files derived from a model or from the kernels' source. Any of them can be deleted and rebuilt."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from lastword.core.errors import ModelError


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LASTWORD_CACHE_DIR") or home / "lastword")


def derived(
    name: str, inputs: object, build: Callable[[Path], None], sound: Callable[[Path], bool]
) -> Path:
    """The file made from `inputs`, built now unless a sound one is there.

    It is built under another name and then renamed, so a reader never sees half of it.
    """
    path = folder() / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]}"
    partial = path.with_name(f"{path.name}.partial")
    try:
        if path.exists() and sound(path):
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not (path.exists() and sound(path)):
                try:
                    build(partial)
                    with partial.open("rb") as written:
                        os.fsync(written.fileno())
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(
            f"cannot write to the cache folder {path.parent}: {error.strerror}."
            " Set LASTWORD_CACHE_DIR to a writable folder with room."
        ) from error
    return path
