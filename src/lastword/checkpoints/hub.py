"""Files from Hugging Face. What is already downloaded needs no network."""

import errno
from pathlib import Path

from lastword import logs
from lastword.core.errors import ModelError

_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR}


def cached(repository: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, name)
    except ValueError as error:
        raise ModelError(f"{repository} is neither a folder nor a Hugging Face id") from error
    return Path(found) if isinstance(found, str) else None


def download(repository: str, names: list[str], revision: str | None = None) -> Path:
    """Returns the folder that holds those of the files which exist."""
    from huggingface_hub import constants, errors, snapshot_download

    logs.info("downloading", model=repository, files=len(names))
    try:
        return Path(snapshot_download(repository, allow_patterns=names, revision=revision))
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repository} is gated: accept its terms at https://huggingface.co/{repository},"
            " then run `hf auth login` or set HF_TOKEN"
        ) from error
    except (OSError, errors.HfHubHTTPError) as error:
        if error.errno in _DISK_ERRORS:
            raise ModelError(
                f"cannot save {repository} in {constants.HF_HUB_CACHE}: {error.strerror}."
                " Set HF_HUB_CACHE to a writable folder with room."
            ) from error
        raise ModelError(
            f"{repository} is not a folder, and cannot be downloaded from Hugging Face."
            f" Check its spelling, your connection and, if it is private, HF_TOKEN. ({error})"
        ) from error
