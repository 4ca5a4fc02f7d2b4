"""Fill-in-the-middle: the order in which each family of code models wants a file's two ends."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple


class Slot(Enum):
    PREFIX = auto()
    SUFFIX = auto()


class Infill(NamedTuple):
    layout: tuple[str | Slot, ...]
    """The prompt: marker tokens, and the places of the text before and after the cursor."""
    enders: tuple[str, ...] = ()
    """Tokens that end the middle, and that a tokenizer may not mark as special."""

    @property
    def markers(self) -> list[str]:
        return [part for part in self.layout if isinstance(part, str)]


def _prefix_first(prefix: str, suffix: str, middle: str, *enders: str) -> Infill:
    return Infill((prefix, Slot.PREFIX, suffix, Slot.SUFFIX, middle), enders)


_QWEN_AND_GEMMA_ENDERS = ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>")
_INFILLS = (
    # Qwen, Granite 4 and CodeGemma
    _prefix_first("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", *_QWEN_AND_GEMMA_ENDERS),
    # StarCoder and Granite 3
    _prefix_first("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>", "<file_sep>"),
    # DeepSeek
    _prefix_first("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"),
    # Code Llama
    _prefix_first("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
    # Codestral
    Infill(("[SUFFIX]", Slot.SUFFIX, "[PREFIX]", Slot.PREFIX)),
)


def infill_of(added_tokens: Collection[str]) -> Infill | None:
    """The first layout whose markers are all tokens of the model."""
    fitting = (each for each in _INFILLS if all(m in added_tokens for m in each.markers))
    return next(fitting, None)
