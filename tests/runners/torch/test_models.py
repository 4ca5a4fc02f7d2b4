"""The torch runner beside transformers' own passes, on the CPU and on a GPU if there is one."""

import gc
import logging
from array import array

import pytest
import torch
import transformers

from lastword import Generator
from lastword.checkpoints import open_checkpoint
from lastword.runners.interface import Segment
from lastword.runners.selection import choose_runner
from lastword.settings import EngineSettings
from tests.support import tiny
from tests.support.families import FAMILIES, PHI
from tests.support.scripted import make_tokenizer
from tests.support.serving import eventually

ROUND = {"hidden_size": 96, "intermediate_size": 64}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
PAGED = {
    "dense": ("smollm3", {"no_rope_layer_interval": 2}),
    "experts": (
        "qwen3_moe",
        ROUND | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "sinks": ("gpt_oss", ROUND | {"num_local_experts": 4, "sliding_window": 40, "head_dim": 16}),
    "capped": ("gemma2", {"attn_logit_softcapping": 2.0, "sliding_window": 70, "head_dim": 40}),
    "long RoPE": ("phi3", PHI),
}
STATEFUL = {
    "Granite 4 H": (
        "granitemoehybrid",
        ROUND | MAMBA | {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 4},
    ),
    "Nemotron H": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M*-M",
            "mamba_num_heads": 8,
            "ssm_state_size": 16,
            "chunk_size": 16,
        },
    ),
    "Mamba": ("mamba", {}),
    "ALiBi": ("bloom", {}),
}
MODELS = PAGED | STATEFUL
PROMPTS = [tiny.TOKENS[:size] for size in (1, 40, 9, 290, 70)]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def saved(folder, model_type, config):
    make_tokenizer()._inner.save(str(folder / "tokenizer.json"))
    return tiny.save_tiny(folder, model_type, **config)


def generated(source, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    options = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": None, "pad_token_id": 0}
    return [model.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]


def check_greedy(source, prompts, **settings):
    expected = generated(source, prompts)
    with Generator(source, device="cpu", **settings) as generator:
        assert [each.token_ids for each in generator.generate_many(prompts, **GREEDY)] == expected
        alone = [generator.generate(prompt, **GREEDY) for prompt in prompts]
    assert [each.token_ids for each in alone] == expected
    return alone


@pytest.mark.parametrize("name", MODELS)
def test_greedy_output_is_that_of_generate_alone_and_batched(tmp_path, name):
    alone = check_greedy(saved(tmp_path, *MODELS[name]), PROMPTS)
    assert alone[3].usage.cached_tokens == (288 if name in PAGED else 0)


def test_gpt_2_gives_the_output_of_generate():
    source = "openai-community/gpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(source)(tiny.PASSAGE)["input_ids"]
    check_greedy(source, [tokens[:5], tokens[:300], tokens[20:90]])


@pytest.mark.parametrize("name", ["dense", "Granite 4 H"])
def test_a_sequence_that_loses_its_place_is_computed_again(tmp_path, name):
    source = saved(tmp_path, *MODELS[name])
    with Generator(source, device="cpu", kv_cache_mib=1) as generator:
        options = GREEDY | {"max_tokens": 40}
        prompts = [tiny.TOKENS[start : start + 250] for start in range(12)]
        together = [each.token_ids for each in generator.generate_many(prompts, **options)]
        assert together == [generator.generate(each, **options).token_ids for each in prompts]
        states = getattr(generator._model.engine.runner, "_states", None)
        eventually(lambda: not states)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpu_runners_families_match_and_are_paged_unless_recurrent(tmp_path, family, caplog):
    caplog.set_level(logging.INFO, "lastword")
    source = saved(tmp_path, *FAMILIES[family])
    actual = tiny.our_logits(source, tiny.TOKENS, chunk=50, runner="torch", device="cpu")
    assert tiny.relative_error(tiny.expected_logits(source, tiny.TOKENS), actual) < 1e-4
    is_recurrent = family.startswith(("qwen 3.5", "lfm", "granite 4 H", "nemotron"))
    assert ("mode=paged" in caplog.text) != is_recurrent


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_passes_the_trial_and_samples(tmp_path, name, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "lastword")
    monkeypatch.setattr("lastword.runners.torch.devices.dtype_for", lambda _: torch.bfloat16)
    with Generator(saved(tmp_path, *MODELS[name]), device="cpu") as generator:
        for result in generator.generate_many(
            PROMPTS, structured_outputs={"regex": "[0-9]{5}"}, top_p=0.9
        ):
            assert result.text.isdigit() and len(result.text) == 5
    assert ("mode=paged" in caplog.text) == (name in PAGED)


needs_cuda = pytest.mark.skipif("cuda" not in tiny.DEVICES, reason="needs a CUDA device")


@needs_cuda
@pytest.mark.parametrize("name", [*PAGED, "Granite 4 H"])
def test_on_cuda_mixed_steps_match_transformers(tmp_path, name, caplog):
    caplog.set_level(logging.INFO, "lastword")
    model_type, config = MODELS[name]
    source = saved(tmp_path, model_type, config | {"max_position_embeddings": 2048})
    runner = choose_runner(open_checkpoint(source), EngineSettings()).start()
    assert ("CUDA graphs" in caplog.text) == (name in PAGED and name != "long RoPE"), caplog.text
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    texts = [(tiny.TOKENS * 5)[n : n + size] for n, size in enumerate((1300, 700, 60))]
    tables = [array("i", range(140 - n, 0, -3)) for n in range(3)]
    done, parts = [0, 0, 0], [[], [], []]
    for sizes in ((900, 1, 20), (1, 300, 1), (1, 1, 1), (3, 0, 0), (200, 20, 30), (1, 0, 0)):
        segments = [
            Segment(
                text[at : at + size],
                at,
                table,
                size,
                variant=runner.capacity.variant_for(len(text)),
            )
            for text, at, table, size in zip(texts, done, tables, sizes, strict=True)
            if size
        ]
        for n, rows in enumerate(runner.forward(segments).rows.float().cpu().split(sizes)):
            done[n] += len(rows)
            parts[n].append(rows)
    runner.close()
    for text, rows in zip(texts, parts, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([text])).logits[0, : sum(map(len, rows))]
        errors = (torch.cat(rows) - expected).norm(dim=1) / expected.norm(dim=1)
        worst = max(part.median() for part in errors.split(list(map(len, rows))) if len(part))
        assert errors.median() < 0.06 and worst < 0.2


@needs_cuda
def test_on_cuda_sampling_and_grammars_work_and_closing_frees_the_memory(tmp_path):
    with Generator(saved(tmp_path, *MODELS["dense"])) as generator:
        options = {"max_tokens": 30, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.2}
        digits = {"structured_outputs": {"regex": "[0-9]{5}"}, "logprobs": 2}
        for result in generator.generate_many(PROMPTS * 20, **options, **digits):
            assert result.text.isdigit() and len(result.text) == 5
        first, again = (generator.generate(PROMPTS[2], **options).token_ids for _ in range(2))
        assert first == again
        held = torch.cuda.memory_allocated()
    gc.collect()
    assert torch.cuda.memory_allocated() < held - (20 << 20)  # The KV cache takes 25 MB.
