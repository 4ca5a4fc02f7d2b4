import json

import pytest
import transformers

from lastword import Generator, ModelError
from lastword.runners.cpu import instructions
from lastword.runners.cpu.architecture import read_architecture
from lastword.settings import DEFAULT_MODEL
from tests.support import tiny
from tests.support.families import DENSE, FAMILIES, GEMMA, PHI
from tests.support.scripted import make_tokenizer

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    model_type, config = FAMILIES[family]
    source = tiny.save_tiny(tmp_path, model_type, **config)
    # Under LongRoPE, the same tokens differ within the original context and past it.
    for tokens in (tiny.TOKENS[:60], tiny.TOKENS) if config is PHI else [tiny.TOKENS]:
        expected, actual = tiny.expected_logits(source, tokens), tiny.our_logits(source, tokens)
        rounded = tiny.rounded_logits(source, tokens)
        for error in (tiny.typical_error, tiny.relative_error):
            assert error(expected, actual) < 1.5 * error(expected, rounded)
    assert actual.equal(tiny.our_logits(source, tokens, chunk=1))


def test_older_configs_say_the_same_in_other_keys():
    def same(model_type, new, old):
        config = transformers.AutoConfig.for_model(model_type, **tiny.SHAPE | new).to_dict()
        legacy = {k: v for k, v in config.items() if k not in ("rope_parameters", "layer_types")}
        assert read_architecture(legacy | old) == read_architecture(config)

    same("gemma3_text", GEMMA, {"sliding_window_pattern": 2, "rope_scaling": GEMMA["rope_scaling"]})
    factors = {"type": "su", "short_factor": [1, 1.5, 2], "long_factor": [2, 9, 20]}
    same("phi3", PHI, {"rope_scaling": factors, "partial_rotary_factor": 0.5})
    same(*FAMILIES["qwen 2"], {})


def test_a_reply_that_outgrows_the_original_context_is_computed_again(tmp_path):
    source = tiny.save_tiny(tmp_path, "phi3", **PHI)
    make_tokenizer()._inner.save(str(tmp_path / "tokenizer.json"))
    with Generator(source, runner="cpu") as generator:
        options = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
        across = generator.generate(tiny.TOKENS[:50], max_tokens=30, echo=True, **options)
        after = generator.generate(
            tiny.TOKENS[:50] + across.token_ids[:20], max_tokens=10, echo=True, **options
        )
    assert across.logprobs[-10:] == after.logprobs[-10:]


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path):
    config = tiny.SHAPE | {"model_type": "llama", "hidden_size": 60_000, "num_hidden_layers": 400}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"does not fit: its weights need .* GB.*int4"):
        tiny.our_logits(str(tmp_path), [1])


@pytest.mark.parametrize("source", ["HuggingFaceTB/SmolLM2-360M-Instruct", DEFAULT_MODEL])
def test_real_weights_stay_within_the_kl_bound(source):
    tokens = transformers.AutoTokenizer.from_pretrained(source)(tiny.PASSAGE)["input_ids"]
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
    small = tiny.our_logits(source, tiny.TOKENS, instruction_set=isa.name, precision="int4")
    assert tiny.relative_error(tiny.our_logits(source, tiny.TOKENS, precision="int4"), small) < 0.06
    assert small.equal(
        tiny.our_logits(source, tiny.TOKENS, 1, instruction_set=isa.name, precision="int4")
    )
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
        ({"model_type": "granitemoe", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "granitemoehybrid", **DENSE, "time_step_limit": [0, 1]}, "time_step_limit"),
        ({"model_type": "granitemoehybrid", **DENSE, "layer_types": ["conv"]}, "conv"),
        ({"model_type": "nemotron_h"}, "hybrid_override_pattern"),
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
