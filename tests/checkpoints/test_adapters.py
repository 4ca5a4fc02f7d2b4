"""Adapters that PEFT makes, against PEFT's own logits."""

import json

import peft
import pytest
import torch
import transformers

from lastword import Generator, ModelError
from tests.conftest import SMALL
from tests.support.tiny import TOKENS, expected_logits, our_logits, relative_error, save_tiny

pytestmark = [
    pytest.mark.usefixtures("own_cache"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
PROMPT = TOKENS[:40]
LINEAR = {"target_modules": "all-linear"}
KINDS = {
    "plain": LINEAR,
    "scaled": {
        **LINEAR,
        "use_rslora": True,
        "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {"1.mlp.up_proj": 1},
    },
    "dora": {**LINEAR, "use_dora": True},
    "tied embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "tied head": {"target_modules": ["lm_head", "v_proj"]},
    "saved modules": {**LINEAR, "modules_to_save": ["norm", "lm_head"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), "llama", tie_word_embeddings=True)


def train(base, folder, config, vocabulary=None):
    """Saves an adapter whose every trainable number has moved, and gives its logits."""
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.05
        model.save_pretrained(folder)
        return model(torch.tensor([PROMPT])).logits[0]


def lora(**options):
    return peft.LoraConfig(r=4, lora_alpha=8, **options)


@pytest.mark.parametrize("kind", [*KINDS, "added tokens"])
def test_an_adapter_alone_gives_pefts_logits_on_both_runners(base, tmp_path, kind):
    vocabulary = 320 if kind == "added tokens" else None
    expected = train(base, tmp_path, lora(**KINDS.get(kind, LINEAR)), vocabulary)
    assert relative_error(expected, our_logits(str(tmp_path), PROMPT, runner="torch")) < 1e-4
    assert relative_error(expected, our_logits(str(tmp_path), PROMPT, threads=1)) < 0.07
    assert relative_error(expected[:, :301], expected_logits(base, PROMPT)) > 0.15


def test_transposed_weights_and_trained_biases_are_merged(tmp_path):
    base = save_tiny(tmp_path / "base", "gpt2")
    config = lora(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, bias="lora_only")
    expected = train(base, tmp_path / "lora", config)
    assert (
        relative_error(expected, our_logits(str(tmp_path / "lora"), PROMPT, runner="torch")) < 1e-4
    )


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.IA3Config(), "peft_type = 'IA3'"),
        (lora(init_lora_weights="pissa"), "init_lora_weights = 'pissa'"),
        (lora(lora_bias=True), "lora_bias"),
        (lora(trainable_token_indices=[5]), "trainable_token_indices"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(base, tmp_path, config, named):
    train(base, tmp_path, config)
    with pytest.raises(ModelError, match=named):
        Generator(adapter=tmp_path)


@pytest.mark.parametrize("runner", ["cpu", "torch"])
@pytest.mark.parametrize("other", [{"num_hidden_layers": 2}, {"intermediate_size": 64}])
def test_an_adapter_for_another_model_is_refused(base, tmp_path, runner, other):
    train(base, tmp_path / "lora", lora(**LINEAR))
    path = tmp_path / "lora/adapter_config.json"
    wrong = {"base_model_name_or_path": save_tiny(tmp_path / "other", "llama", **other)}
    path.write_text(json.dumps(json.loads(path.read_text()) | wrong))
    with pytest.raises(ModelError, match=r"adapter for another model.*mlp"):
        our_logits(str(path.parent), PROMPT, runner=runner)


@pytest.mark.large
def test_a_real_model_takes_an_adapter_and_its_chat_template(tmp_path):
    expected = train(SMALL, tmp_path, lora(target_modules=["q_proj", "v_proj"]))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with Generator(SMALL, adapter=tmp_path, threads=1) as generator:
        scored = generator.generate(PROMPT, echo=True, logprobs=0, max_tokens=0).logprobs
        usage = generator.generate([{"role": "user", "content": "Hi"}], max_tokens=1).usage
    theirs = expected.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert relative_error(theirs, torch.tensor([each.logprob for each in scored[1:]])) < 0.03
    assert usage.prompt_tokens == 1
