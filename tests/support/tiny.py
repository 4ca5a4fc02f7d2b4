"""Comparing a runner with transformers in float32."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers

from lastword.checkpoints import open_checkpoint
from lastword.engine.state.blocks import BlockPool, BlockTable
from lastword.runners.cpu import instructions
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
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 or name.endswith("bias"):
                tensor += torch.randn_like(tensor) * 0.2
            if name.endswith("A_log"):  # Or a state would forget each token by the next.
                tensor.uniform_(-5, 0)
    model.save_pretrained(folder)
    return str(folder)


def expected_logits(source, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def rounded_logits(source, tokens):
    """transformers' logits if embeddings and both sides of each product are rounded to 8 bits."""

    def rounded(x, pairs=False):
        groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        if pairs:
            sums = (groups[..., ::2] + groups[..., 1::2]).abs().amax(-1, keepdim=True)
            scales = scales.maximum(sums / 128)
        return ((groups / scales).round() * scales).flatten(-2)[..., : x.shape[-1]]

    linear = torch.nn.functional.linear
    embedding, pairs = torch.nn.functional.embedding, instructions.choose().name == "avx2"
    with patch.multiple(
        torch.nn.functional,
        linear=lambda x, w, b=None: linear(rounded(x, pairs), rounded(w), b),
        embedding=lambda *arguments, **options: rounded(embedding(*arguments, **options)),
    ):
        return expected_logits(source, tokens)


def our_logits(source, tokens, chunk=256, **settings):
    prepared = choose_runner(
        open_checkpoint(source), EngineSettings(**{"runner": "cpu"} | settings)
    )
    runner = prepared.start()
    pool = BlockPool(runner.capacity, 0, runner.copy)
    table = BlockTable("", runner.capacity.variant_for(len(tokens)))
    rows = []
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        assert pool.grow(table, len(tokens), start)
        logits = runner.forward([table.segment(part, start, len(part), sequence_id=0)])
        made = torch.as_tensor(logits.rows[: len(part), : prepared.vocabulary_size])
        rows.append(made.to("cpu", torch.float32, copy=True))
    runner.close()
    return torch.cat(rows)


def mean_kl(expected, actual):
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def typical_error(expected, actual):
    """That of the median row, which a rare change in the choice of experts does not move."""
    return float(((expected - actual).norm(dim=-1) / expected.norm(dim=-1)).median())


def relative_error(expected, actual):
    return float((expected - actual).norm() / expected.norm())
