"""A checkpoint's own multi-token prediction head."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lastword import Generator
from lastword.checkpoints import open_checkpoint
from lastword.engine.state.blocks import BlockPool, BlockTable
from lastword.runners.cpu.startup import prepare
from lastword.settings import EngineSettings
from tests.conftest import load_model
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.scripted import make_tokenizer

pytestmark = pytest.mark.usefixtures("own_cache")
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def save(folder, family, *, has_weights=True):
    """The head's layer is a copy of the model's attention layer."""
    model_type, config = FAMILIES[family]
    tiny.save_tiny(folder, model_type, **config, mtp_num_hidden_layers=1, initializer_range=0.06)
    make_tokenizer([f"w{n}" for n in range(38)])._inner.save(str(folder / "tokenizer.json"))
    tensors = load_file(folder / "model.safetensors")
    head = {f"mtp.{name}.weight": torch.randn(72) / 5 for name in NORMS}
    head["mtp.fc.weight"] = torch.randn(72, 144) / 40
    for name, tensor in tensors.items():
        if ".layers.1." in name:
            head[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = tensor.clone()
    save_file(
        tensors | (head if has_weights else {}), folder / "model.safetensors", {"format": "pt"}
    )
    return str(folder), head


@torch.no_grad()
def expected_drafts(source, head, prompt, tokens):
    """The head's logits for each of the tokens that follow a prompt, if the model has seen none."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, [72], 1 + head[f"mtp.{name}.weight"], 1e-6)

    hidden = torch.cat([torch.zeros(1, 72), model.model(torch.tensor([prompt]))[0][0]])
    embeddings = model.model.embed_tokens(torch.tensor(prompt + tokens))
    for length in range(len(prompt) + 1, len(embeddings) + 1):
        x = torch.cat([norm(NORMS[0], embeddings[:length]), norm(NORMS[1], hidden)], -1)
        x = (x @ head["mtp.fc.weight"].T)[None]
        angles = model.model.rotary_emb(x, torch.arange(length)[None])
        hidden = torch.cat([hidden, norm("norm", model.model.layers[1](x, angles)[0, -1:])])
    return model.lm_head(hidden[-len(tokens) :])


@pytest.mark.parametrize("family", ["qwen 3.5", "qwen 3.5 MoE"])
def test_the_head_reads_each_token_with_the_hidden_row_before_it(tmp_path, family):
    source, head = save(tmp_path, family)
    prompt, tokens = tiny.TOKENS[:30], tiny.TOKENS[30:36]
    runner = prepare(open_checkpoint(source), EngineSettings(threads=1)).start()
    table = BlockTable("")
    BlockPool(runner.capacity, 0, runner.copy).grow(table, 40)
    runner.forward([table.segment(prompt[:20], 0, 0, 0)])
    runner.forward([table.segment([*prompt[20:], 7, 7], 20, 3, 0, drafts=4)])
    actual = [
        torch.tensor(runner.predict([table.segment([token], at, 1, 0)]).rows[0, :301])
        for at, token in enumerate(tokens, 30)
    ]
    runner.close()
    expected = expected_drafts(source, head, prompt, tokens)
    assert tiny.typical_error(expected, torch.stack(actual)) < 0.06


def test_the_head_drafts_by_default_and_changes_no_bit(tmp_path, free_drafts):
    """At this temperature two models nearly agree, so the same draws mostly give the same token."""
    source, _ = save(tmp_path, "qwen 3.5")
    options = {"temperature": 100, "seed": 1, "max_tokens": 90, "ignore_eos": True, "logprobs": 0}
    prompts, steps = [tiny.TOKENS[:50], tiny.TOKENS[:75]], []
    with Generator(source, speculation=False, threads=1) as generator:
        expected = [each.logprobs for each in generator.generate_many(prompts, **options)]
    model = load_model(source, threads=1)
    forward = model.engine.runner.forward
    model.engine.runner.forward = lambda step: steps.append(step) or forward(step)
    with Generator(model) as generator:
        assert [each.logprobs for each in generator.generate_many(prompts, **options)] == expected
    assert len(steps) < 45


def test_a_checkpoint_that_has_lost_its_head_runs_without_it(tmp_path):
    source, _ = save(tmp_path, "qwen 3.5", has_weights=False)
    runner = prepare(open_checkpoint(source), EngineSettings(threads=1)).start()
    assert runner.predict is None
    runner.close()
