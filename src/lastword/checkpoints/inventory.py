"""The models that take up room on this machine: downloaded, packed, or both.

A model goes by the name that `lastword serve` takes. Downloads are in Hugging Face's cache, which
other programs share. A folder or file of the user's own is listed only if it has been packed, and is
never deleted.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from huggingface_hub import CachedFileInfo, CachedRepoInfo, constants, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from lastword.checkpoints import derived
from lastword.checkpoints.derived import DerivedFile
from lastword.checkpoints.names import means, name_of
from lastword.core.errors import ModelError

_UNNAMED = "unnamed"
"""For packed weights that have no label, so that they too can be seen and removed."""


class Holding(NamedTuple):
    sources: tuple[str, ...]
    """One name; or for merged weights, a base model's and an adapter's."""
    downloads: list[CachedFileInfo]
    packed: list[DerivedFile]

    @property
    def name(self) -> str:
        return " with ".join(self.sources)

    @property
    def packed_bytes(self) -> Counter[str]:
        """By form, such as `int8`."""
        sizes: Counter[str] = Counter()
        for file in self.packed:
            sizes[file.label.form if file.label else ""] += file.bytes
        return sizes

    @property
    def downloaded_bytes(self) -> int:
        """Revisions share the files that did not change."""
        return sum({file.blob_path: file.size_on_disk for file in self.downloads}.values())


def holdings() -> list[Holding]:
    downloads: defaultdict[tuple[str, ...], list[CachedFileInfo]] = defaultdict(list)
    for repository in _repositories():
        for file in _files_of(repository):
            is_gguf = file.file_name.lower().endswith(".gguf")
            name = name_of(file.file_path) if is_gguf else repository.repo_id
            downloads[name,].append(file)
    packed: defaultdict[tuple[str, ...], list[DerivedFile]] = defaultdict(list)
    for each in derived.listed("weights"):
        packed[each.label.sources if each.label else (_UNNAMED,)].append(each)
    return [Holding(key, downloads[key], packed[key]) for key in sorted({*downloads, *packed})]


def named(name: str) -> list[Holding]:
    """A model, the GGUF files of its repository, and any weights that it was merged into."""
    found = [
        each
        for each in holdings()
        if name == each.name or any(means(name, source) for source in each.sources)
    ]
    if not found:
        raise ModelError(f"{name} is neither downloaded nor packed: see lastword models list")
    return found


def remove(holding: Holding, *, keeps_download: bool) -> int:
    """Returns the bytes freed. A server that has the model loaded is not disturbed."""
    try:
        for packed in holding.packed:
            derived.remove(packed.path)
        freed = 0 if keeps_download or not holding.downloads else _delete(holding.downloads)
    except OSError as error:
        raise ModelError(f"cannot remove {error.filename}: {error.strerror}") from error
    return freed + holding.packed_bytes.total()


def _delete(files: list[CachedFileInfo]) -> int:
    cache, paths = scan_cache_dir(constants.HF_HUB_CACHE), {file.file_path for file in files}
    (repository,) = (r for r in cache.repos if files[0].file_path.is_relative_to(r.repo_path))
    own = [file for file in _files_of(repository) if file.file_path in paths]
    if len(own) < len(list(_files_of(repository))):
        strategy = cache.delete_files(*own)
    else:  # A fork has the same commits, so the search for them is kept to this repository.
        alone = replace(cache, repos=frozenset([repository]))
        strategy = alone.delete_revisions(*(each.commit_hash for each in repository.revisions))
    strategy.execute()
    # The library only logs a file that it may not delete.
    if left := [path for path in paths if path.exists()]:
        raise ModelError(f"cannot remove {left[0]}: check its folder's permissions")
    return strategy.expected_freed_size


def _repositories() -> list[CachedRepoInfo]:
    try:
        return [
            each
            for each in scan_cache_dir(constants.HF_HUB_CACHE).repos
            if each.repo_type == "model"
        ]
    except CacheNotFound:
        return []


def _files_of(repository: CachedRepoInfo) -> Iterator[CachedFileInfo]:
    return (file for revision in repository.revisions for file in revision.files)
