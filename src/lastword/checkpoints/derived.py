"""Files derived from a model or from the kernels' source. Any of them can be deleted and rebuilt.

A file is named for a hash of its inputs, so it is never updated in place. Beside it lies a checksum
file, whose modification time is that of the last use. Processes that want the same file take turns
by a lock, and only the first builds it. Each build first removes the files unused for 30 days.
A file may also have a label, which tells a person what it is.
"""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from filelock import FileLock

from lastword import logs
from lastword.core.errors import ModelError

_CHECKSUM = ".lastword-xxh3"
_LABEL = ".label"
_PARTIAL = ".partial"
_UNUSED_SECONDS = 30 * 24 * 3600


class Label(msgspec.Struct, frozen=True):
    sources: tuple[str, ...]
    """The names of the models that it was made from."""
    form: str


class DerivedFile(NamedTuple):
    path: Path
    bytes: int
    label: Label | None


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LASTWORD_CACHE_DIR") or home / "lastword")


def derived(
    name: str, inputs: object, build: Callable[[Path], None], label: Label | None = None
) -> Path:
    """The file made from `inputs`, built now unless one is there that matches its checksum."""
    path = folder() / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]}"
    checksum = path.with_name(path.name + _CHECKSUM)
    try:
        if _is_sound(path, checksum):
            with suppress(OSError):  # A read-only folder serves as well.
                checksum.touch()
                _attach(label, path)
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            # Another process may have built it while this one waited for the lock.
            if not _is_sound(path, checksum):
                _rebuild(path, checksum, build)
                _attach(label, path)
    except OSError as error:
        raise _explained(error, path) from error
    return path


def listed(name: str) -> list[DerivedFile]:
    """The finished files of one kind."""
    paths = (checksum.with_suffix("") for checksum in sorted(folder().glob(f"{name}-*{_CHECKSUM}")))
    return [DerivedFile(p, p.stat().st_size, _label_of(p)) for p in paths if p.exists()]


def remove(path: Path) -> None:
    for suffix in ("", _PARTIAL, _LABEL, _CHECKSUM):
        path.with_name(path.name + suffix).unlink(missing_ok=True)


def _attach(label: Label | None, path: Path) -> None:
    if label and label != _label_of(path):
        path.with_name(path.name + _LABEL).write_bytes(msgspec.json.encode(label))


def _label_of(path: Path) -> Label | None:
    try:
        return msgspec.json.decode(path.with_name(path.name + _LABEL).read_bytes(), type=Label)
    except (OSError, msgspec.DecodeError):
        return None


def _rebuild(path: Path, checksum: Path, build: Callable[[Path], None]) -> None:
    """It is built under another name and then renamed, so a reader never sees half of it."""
    damaged = path.exists() and checksum.exists()
    logs.info("building a cache file", path=str(path), damaged=damaged or None)
    path.unlink(missing_ok=True)
    _remove_unused()
    partial = path.with_name(path.name + _PARTIAL)
    try:
        # `_remove_unused` finds files by their checksums, even those that a killed build leaves.
        checksum.touch()
        build(partial)
        checksum.write_bytes(_checksum_of(partial))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _explained(error: OSError, path: Path) -> ModelError:
    """A build also reads the model's files, so the fault is not always the cache folder's."""
    failed = error.filename
    in_cache = not failed or path.is_relative_to(failed) or Path(failed).parent == path.parent
    if not in_cache:
        return ModelError(f"cannot read {failed}: {error.strerror}")
    return ModelError(
        f"cannot write to the cache folder {path.parent}: {error.strerror}."
        " Set LASTWORD_CACHE_DIR to a writable folder with room."
    )


def _checksum_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).digest()


def _is_sound(path: Path, checksum: Path) -> bool:
    return path.exists() and checksum.exists() and checksum.read_bytes() == _checksum_of(path)


def _remove_unused() -> None:
    for checksum in folder().glob(f"*{_CHECKSUM}"):
        with suppress(OSError):
            if time.time() - checksum.stat().st_mtime > _UNUSED_SECONDS:
                remove(checksum.with_suffix(""))
