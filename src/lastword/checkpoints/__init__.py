"""A model's files, in Hugging Face's layout or as GGUF, behind one `Checkpoint` interface."""

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.core.errors import ModelError


def open_checkpoint(source: str) -> Checkpoint:
    """A Hugging Face id, a folder, a `.gguf` file, or `ID:FILE.gguf`."""
    if "://" in source:
        raise ModelError(
            "a model is not a URL. To stand in front of a server, use serve --upstream"
        )
    if source.lower().endswith(".gguf"):
        from lastword.checkpoints.gguf import GgufCheckpoint

        return GgufCheckpoint(source)
    from lastword.checkpoints.safetensors import FolderCheckpoint

    return FolderCheckpoint(source)
