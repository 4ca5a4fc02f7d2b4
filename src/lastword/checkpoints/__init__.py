"""A model's files, in Hugging Face's layout or as GGUF, behind one `Checkpoint` interface."""

from pathlib import Path

from lastword.checkpoints.adapter import AdaptedCheckpoint, Adapter
from lastword.checkpoints.checkpoint import Checkpoint
from lastword.checkpoints.folder import Folder
from lastword.checkpoints.gguf_names import gguf_source
from lastword.checkpoints.names import place_and_tag, without_hub_host
from lastword.checkpoints.safetensors import FolderCheckpoint
from lastword.core.errors import ModelError


def open_checkpoint(source: str, adapter: str | None = None) -> Checkpoint:
    """A Hugging Face id, a folder, a `.gguf` file, `ID:FILE.gguf` or `ID:Q4_K_M`.

    A PEFT adapter is merged in. `source` may itself be the adapter, which then names its base model.
    """
    found = _open(source)
    if not isinstance(found, Folder):
        return AdaptedCheckpoint(found, Adapter(Folder(adapter))) if adapter else found
    if adapter not in (None, source):
        raise ModelError(f"{source} is an adapter itself, and only one can be merged")
    alone = Adapter(found)
    try:
        base = _open(alone.base_source)
    except ModelError as error:
        advice = "To use another, name it, and give this one as --adapter"
        raise ModelError(f"cannot load the base model of {source}: {error}. {advice}") from error
    if isinstance(base, Folder):
        raise ModelError(f"the base model of {source} is an adapter too")
    return AdaptedCheckpoint(base, alone)


def _open(source: str) -> Checkpoint | Folder:
    """A `Folder` is an adapter's."""
    if "://" in source:
        raise ModelError(
            "a model is not a URL. To stand in front of a server, use serve --upstream"
        )
    source = without_hub_host(source)
    is_here = Path(source).expanduser().exists()
    place, tag = (source, "") if is_here else place_and_tag(source)
    if Path(place).expanduser().is_dir() and tag.lower().endswith(".gguf"):
        return _open_gguf(str(Path(place, tag)))
    if source.lower().endswith(".gguf"):
        return _open_gguf(source)
    if tag and (chosen := gguf_source(place, tag)):
        return _open_gguf(chosen)
    folder = Folder(source)
    if folder.holds_only_an_adapter:
        return folder
    # A repository of GGUF files may have a config too, but has no tokenizer.
    is_whole = all((folder.path / name).exists() for name in ("config.json", "tokenizer.json"))
    chosen = None if is_whole else gguf_source(source, None)
    return _open_gguf(chosen) if chosen else FolderCheckpoint(folder)


def _open_gguf(source: str) -> Checkpoint:
    from lastword.checkpoints.gguf import GgufCheckpoint

    return GgufCheckpoint(source)
