"""Files from Hugging Face. What is already downloaded needs no network."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lastword import logs
from lastword.core.errors import ModelError

_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR}
_RANGE_BYTES = 1 << 21
"""How much of a remote file is asked for at once."""


def cached(repository: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with _explained(repository):
        found = try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


def cached_snapshot(repository: str) -> Path | None:
    """The folder of whichever files have been downloaded."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    with _explained(repository):
        folder = Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model")
        )
    commit = folder / "refs" / "main"
    return folder / "snapshots" / commit.read_text().strip() if commit.is_file() else None


def file_names(repository: str) -> list[str]:
    from huggingface_hub import list_repo_files

    with _explained(repository):
        return list_repo_files(repository)


@contextmanager
def remote_file(repository: str, name: str) -> Iterator[IO[bytes]]:
    """Only the parts that are read are downloaded."""
    from huggingface_hub import HfFileSystem

    if name not in file_names(repository):
        raise ModelError(f"there is no file {name} in {repository}")
    files = HfFileSystem(skip_instance_cache=True)
    with _explained(repository), files.open(f"{repository}/{name}", cache_type="none") as file:
        yield io.BufferedReader(file, _RANGE_BYTES)


def download(repository: str, names: list[str], revision: str | None = None) -> Path:
    """Returns the folder that holds those of the files which exist."""
    from huggingface_hub import snapshot_download

    logs.info("downloading", model=repository, files=len(names))
    with _explained(repository):
        return Path(snapshot_download(repository, allow_patterns=names, revision=revision))


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
    except errors.HFValidationError as error:
        raise ModelError(f"{repository} is neither a folder nor a Hugging Face id") from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repository} is gated: accept its terms at https://huggingface.co/{repository},"
            " then run `hf auth login` or set HF_TOKEN"
        ) from error
    except (OSError, httpx.TransportError) as error:
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise ModelError(
                f"cannot save {repository} in {constants.HF_HUB_CACHE}: {error.strerror}."
                " Set HF_HUB_CACHE to a writable folder with room."
            ) from error
        raise ModelError(
            f"{repository} is not a folder, and cannot be downloaded from Hugging Face."
            f" Check its spelling, your connection and, if it is private, HF_TOKEN. ({error})"
        ) from error
