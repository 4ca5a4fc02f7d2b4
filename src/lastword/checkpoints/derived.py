"""Files derived from a model or from the kernels' source. Any of them can be deleted and rebuilt."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash
from filelock import FileLock

from lastword import logs
from lastword.core.errors import ModelError

_CHECKSUM = ".lastword-xxh3"
"""A file beside each, whose time is that of its last use."""
_UNUSED_SECONDS = 30 * 24 * 3600


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LASTWORD_CACHE_DIR") or home / "lastword")


def derived(name: str, inputs: object, build: Callable[[Path], None]) -> Path:
    """The file made from `inputs`, built now unless one is there that matches its checksum.

    It is built under another name and then renamed, so a reader never sees half of it.
    """
    path = folder() / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]}"
    partial, checksum = (path.with_name(path.name + end) for end in (".partial", _CHECKSUM))
    try:
        if _is_sound(path, checksum):
            with suppress(OSError):  # A read-only folder serves as well.
                checksum.touch()
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not _is_sound(path, checksum):
                damaged = (path.exists() and checksum.exists()) or None
                logs.info("building a cache file", path=str(path), damaged=damaged)
                path.unlink(missing_ok=True)
                _remove_unused()
                try:
                    checksum.touch()  # So that what a kill leaves is also removed in time.
                    build(partial)
                    checksum.write_bytes(_checksum_of(partial))
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        if error.filename and not (
            path.is_relative_to(error.filename) or Path(error.filename).parent == path.parent
        ):
            raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error
        raise ModelError(
            f"cannot write to the cache folder {path.parent}: {error.strerror}."
            " Set LASTWORD_CACHE_DIR to a writable folder with room."
        ) from error
    return path


def _checksum_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).digest()


def _is_sound(path: Path, checksum: Path) -> bool:
    return path.exists() and checksum.exists() and checksum.read_bytes() == _checksum_of(path)


def _remove_unused() -> None:
    for checksum in folder().glob(f"*{_CHECKSUM}"):
        with suppress(OSError):
            if time.time() - checksum.stat().st_mtime > _UNUSED_SECONDS:
                for suffix in ("", ".partial", _CHECKSUM):
                    checksum.with_suffix(suffix).unlink(missing_ok=True)
