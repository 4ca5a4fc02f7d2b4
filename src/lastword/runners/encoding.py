"""What an encoder needs from whatever runs its model: whole texts in, and rows of numbers out."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import tokenizers

from lastword.checkpoints.checkpoint import Array, Checkpoint

STEP_ROWS = 512
"""The tokens of a step. A longer text has a step to itself."""


class Output(Enum):
    STATES = auto()
    """The last hidden state of each token."""
    TEXT_LOGITS = auto()
    """One row, with a logit for each label."""
    TOKEN_LOGITS = auto()


def output_of(checkpoint: Checkpoint) -> Output:
    name = str(next(iter(checkpoint.config.get("architectures") or ()), ""))
    if name.endswith("ForSequenceClassification"):
        return Output.TEXT_LOGITS
    return Output.TOKEN_LOGITS if name.endswith("ForTokenClassification") else Output.STATES


def labels_of(checkpoint: Checkpoint) -> list[str]:
    """transformers leaves the default two out of a config."""
    names = checkpoint.config.get("id2label") or {}
    count = len(names) or checkpoint.config.get("num_labels") or 2
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]


class Tokens(NamedTuple):
    """One text, or a pair, with its special tokens."""

    ids: Array
    types: Array
    """Which text of a pair each token belongs to."""


class EncoderRunner(Protocol):
    def forward(self, texts: Sequence[Tokens]) -> list[Array]:
        """Each text's float32 rows, which are valid until the next step.

        No text is padded, and its rows do not depend on the others.
        """

    def close(self) -> None: ...


class PreparedEncoder(NamedTuple):
    """A runner that suits a model, before the slow work of starting it."""

    name: str
    tokenizer: tokenizers.Tokenizer
    vocabulary_size: int
    width: int
    """That of a hidden state."""
    positions: int
    """The longest text that the model has positions for."""
    start: Callable[[int], EncoderRunner]
    """It is given the length of the longest text that will come."""
