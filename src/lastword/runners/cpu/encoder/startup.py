"""Starting an encoder on the CPU runner."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.checkpoints.vocabulary import read_tokenizer
from lastword.core.errors import ModelError
from lastword.runners.cpu.architecture import read_architecture
from lastword.runners.cpu.encoder.architecture import read_config, read_encoder
from lastword.runners.cpu.encoder.decoder import CpuDecoderStates
from lastword.runners.cpu.encoder.families import FAMILIES
from lastword.runners.cpu.encoder.heads import read_head
from lastword.runners.cpu.encoder.runner import CpuEncoder
from lastword.runners.cpu.startup import bits_of
from lastword.runners.encoding import EncoderRunner, Output, PreparedEncoder, Tokens
from lastword.settings import EngineSettings

_LONGEST_TEXT = 32_768
_MOST_TASKS = 1 << 20
"""An operation can have no more, and attention has one for each token and head."""


def prepare(checkpoint: Checkpoint, settings: EngineSettings, output: Output) -> PreparedEncoder:
    config = checkpoint.config
    if "AutoModel" in (config.get("auto_map") or ()):
        raise ModelError("a model with Python code of its own is not supported")
    make: Callable[[int], EncoderRunner]
    if config.get("model_type") in FAMILIES:
        read_config(config)  # This refuses before the weights are downloaded.
        tokenizer = read_tokenizer(checkpoint)
        model = read_encoder(checkpoint)
        make = partial(
            CpuEncoder, model, checkpoint, settings, read_head(checkpoint, model, output)
        )
        size, width = model.vocabulary_size, model.stream.size
        positions = min(len(model.positions), _MOST_TASKS // (model.layers[0].attention.heads + 1))
    else:
        if output is not Output.STATES:
            raise ModelError(f"a classifier must be one of these: {', '.join(FAMILIES)}")
        if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
            raise ModelError("a decoder whose attention looks both ways is not supported")
        decoder = read_architecture(config)
        tokenizer = read_tokenizer(checkpoint)
        make = partial(CpuDecoderStates, decoder, checkpoint, settings)
        size, width = decoder.vocabulary_size, decoder.stream.size
        positions = min(decoder.long_rope_after or decoder.context, _LONGEST_TEXT)

    def start(longest: int) -> EncoderRunner:
        runner = make(longest)
        runner.forward([Tokens(*np.zeros((2, min(8, longest)), np.int32))])  # Reads the weights in.
        return runner

    return PreparedEncoder(f"cpu/int{bits_of(settings)}", tokenizer, size, width, positions, start)
