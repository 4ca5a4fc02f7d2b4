"""What the engine needs from a model's files. Names and settings are always Hugging Face's."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from lastword.checkpoints.codings import Coding, Groups
from lastword.core.errors import ModelError

Array: TypeAlias = NDArray[Any]

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
"""The chat template for conversations with tools, in a model that has a second one for them."""


class Tensor(Protocol):
    def values(self, rows: Array | slice) -> Array: ...


class QuantizedTensor(Tensor, Protocol):
    """A tensor for which `Checkpoint.coding` is not None."""

    def groups(self, rows: Array) -> Groups:
        """The rows as the file holds them, with no rounding."""


class Checkpoint(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def config(self) -> dict[str, Any]: ...

    @property
    def identity(self) -> object:
        """Changes when the weights do."""

    def weight_files(self) -> list[Path]:
        """They are downloaded now, if need be."""

    def text(self, name: str) -> str | None:
        """The text of `tokenizer.json` or of a chat template."""

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if the model has no such file."""

    def has(self, name: str) -> bool:
        """Whether there is a tensor of this name."""

    def coding(self, name: str) -> Coding | None:
        """That of a tensor which is already in groups that the kernels can take as they are."""

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


def identity_of(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Each file's path, size and time of change, which cost far less to read than its contents."""
    return [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in sorted(set(files))]


def check_shape(name: str, actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise ModelError(f"{name} has shape {actual}, but the model's config implies {expected}")
