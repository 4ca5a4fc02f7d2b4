"""Comparing a runner with transformers in float32."""

from array import array
from pathlib import Path

import numpy as np
import torch
import transformers

from lastword.checkpoints import open_checkpoint
from lastword.runners.interface import Segment
from lastword.runners.selection import choose_runner
from lastword.settings import EngineSettings

PASSAGE = Path(__file__).with_name("passage.txt").read_text()
SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENS = np.random.default_rng(0).integers(3, 300, 300).tolist()
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def save_tiny(folder, model_type, **config):
    """A random model with awkward sizes, and gains and biases that matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder)
    return str(folder)


def expected_logits(source, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def our_logits(source, tokens, chunk=256, **settings):
    prepared = choose_runner(
        open_checkpoint(source), EngineSettings(**{"runner": "cpu"} | settings)
    )
    runner = prepared.start()
    blocks = array("i", reversed(range(len(tokens) // runner.capacity.block_size + 1)))
    variant = runner.capacity.variant_for(len(tokens))
    rows = []
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        logits = runner.forward([Segment(part, start, blocks, len(part), variant=variant)])
        made = torch.as_tensor(logits.rows[: len(part), : prepared.vocabulary_size])
        rows.append(made.to("cpu", torch.float32, copy=True))
    runner.close()
    return torch.cat(rows)


def mean_kl(expected, actual):
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def relative_error(expected, actual):
    return float((expected - actual).norm() / expected.norm())
