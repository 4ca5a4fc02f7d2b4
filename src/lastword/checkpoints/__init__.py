"""A model's files, in Hugging Face's layout or as GGUF, behind one `Checkpoint` interface."""

from lastword.checkpoints.adapter import AdaptedCheckpoint, Adapter
from lastword.checkpoints.checkpoint import Checkpoint
from lastword.checkpoints.folder import Folder
from lastword.checkpoints.safetensors import FolderCheckpoint
from lastword.core.errors import ModelError


def open_checkpoint(source: str, adapter: str | None = None) -> Checkpoint:
    """A Hugging Face id, a folder, a `.gguf` file, or `ID:FILE.gguf`; with a PEFT adapter merged in.

    `source` may itself be the adapter, which then names its base model.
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
    if source.lower().endswith(".gguf"):
        from lastword.checkpoints.gguf import GgufCheckpoint

        return GgufCheckpoint(source)
    folder = Folder(source)
    return folder if folder.holds_only_an_adapter else FolderCheckpoint(folder)
