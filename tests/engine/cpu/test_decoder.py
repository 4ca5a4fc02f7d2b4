import json
from pathlib import Path

import pytest
import transformers

from lastword import ModelError
from lastword.engine.cpu import instructions
from lastword.engine.cpu.architecture import read_architecture
from lastword.settings import DEFAULT_MODEL
from tests.support import tiny

PASSAGE = (Path(tiny.__file__).parent / "passage.txt").read_text()
MULTIPLIERS = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
}
DENSE = MULTIPLIERS | {
    "layer_types": ["attention"] * 4,
    "num_local_experts": 0,
    "shared_intermediate_size": 90,
    "mamba_n_heads": 4,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, wide heads": ("llama", {"head_dim": 80, "tie_word_embeddings": True}),
    "llama, one KV head each": ("llama", {"num_key_value_heads": 6}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite 3": ("granite", MULTIPLIERS),
    "granite 4": ("granitemoehybrid", DENSE | {"position_embedding_type": "rope"}),
    "granite 4, no RoPE": ("granitemoehybrid", DENSE),
}


@pytest.fixture(autouse=True, scope="module")
def _own_weight_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LASTWORD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    model_type, config = FAMILIES[family]
    source = tiny.save_tiny(tmp_path, model_type, **config)
    expected = tiny.expected_logits(source, tiny.TOKENS)
    assert tiny.relative_error(expected, tiny.our_logits(source, tiny.TOKENS)) < 0.06


@pytest.mark.parametrize("source", ["HuggingFaceTB/SmolLM2-360M-Instruct", DEFAULT_MODEL])
def test_real_weights_stay_within_the_kl_bound(source):
    tokens = transformers.AutoTokenizer.from_pretrained(source)(PASSAGE)["input_ids"]
    divergence = tiny.mean_kl(tiny.expected_logits(source, tokens), tiny.our_logits(source, tokens))
    print(f"{source}: mean KL {divergence:.4f} over {len(tokens)} tokens")
    assert divergence <= 0.006


@pytest.mark.parametrize("isa", instructions.INSTRUCTION_SETS, ids=lambda isa: isa.name)
def test_each_instruction_set_is_right_and_blind_to_chunking_and_threads(tmp_path, isa):
    if isa not in instructions.available():
        pytest.skip(f"this processor lacks {isa.name}")
    source = tiny.save_tiny(tmp_path, "llama")
    whole = tiny.our_logits(source, tiny.TOKENS, instruction_set=isa.name)
    assert tiny.relative_error(tiny.expected_logits(source, tiny.TOKENS), whole) < 0.06
    for chunk in range(1, 8):
        parts = tiny.our_logits(
            source, tiny.TOKENS, chunk, instruction_set=isa.name, threads=chunk % 3 + 1
        )
        assert whole.equal(parts)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"model_type": "granitemoehybrid", **DENSE, "num_local_experts": 8}, "num_local_experts"),
        ({"model_type": "granitemoehybrid", **DENSE, "layer_types": ["mamba"]}, "mamba"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        read_architecture({"model_type": "llama", **tiny.SHAPE, **change})


def test_weights_that_disagree_with_the_config_are_refused(tmp_path):
    source = tiny.save_tiny(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 64}))
    with pytest.raises(ModelError, match=r"gate_proj\.weight has shape"):
        tiny.our_logits(source, [1])
