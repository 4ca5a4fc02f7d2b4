"""An encoder that is running: its tokenizer, its limit, and its batcher."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from tokenizers import normalizers

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.core.errors import ModelError
from lastword.encoders.batcher import Batcher
from lastword.encoders.tokenizer import Tokenizer
from lastword.runners.encoding import Output, output_of
from lastword.runners.selection import choose_encoder
from lastword.settings import EngineSettings

T = TypeVar("T")

_BRIEF_CHARACTERS = 1000
"""So little is tokenized sooner than a thread can be woken."""


class Encoder:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        output = output_of(checkpoint)
        prepared = choose_encoder(checkpoint, settings, output)
        own, inner = checkpoint.settings("sentence_bert_config.json"), prepared.tokenizer
        if own.get("do_lower_case"):
            steps = filter(None, (normalizers.Lowercase(), inner.normalizer))
            inner.normalizer = normalizers.Sequence(list(steps))
        # Some embedding models expect their texts to spell a separator. Nothing else may forge one.
        reads_specials = output is Output.STATES
        self.tokenizer = Tokenizer(inner, prepared.vocabulary_size, reads_specials=reads_specials)
        by_tokenizer = checkpoint.settings("tokenizer_config.json").get("model_max_length")
        limits = prepared.positions, own.get("max_seq_length") or by_tokenizer, settings.max_context
        self.context = int(min(filter(None, limits)))
        """The most tokens of a text or a pair, with the special ones."""
        if self.context < self.tokenizer.pair.size + 2:
            raise ModelError(f"a context of {self.context} tokens leaves no room for a text")
        self.width = prepared.width
        self.batcher = Batcher(prepared.start(self.context))


async def tokenized(work: Callable[[], T], characters: int) -> T:
    return work() if characters < _BRIEF_CHARACTERS else await asyncio.to_thread(work)
