"""The same weights, stored in each of the ways that checkpoints store them, give the same logits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lastword import ModelError
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.vocabulary import add_vocabulary

pytestmark = pytest.mark.usefixtures("own_cache")
TOKENS = tiny.TOKENS[:100]


def save(folder, family, **more):
    model_type, config = FAMILIES[family]
    return tiny.save_tiny(folder, model_type, **config | more)


def rewrite(folder, tensors, config):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def contents(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "model_type", "prefix"),
    [
        ("qwen 3.5 MoE", "qwen3_5_moe", "model.language_model."),
        ("gemma 4 E2B", "gemma4", "model.language_model."),
        ("ministral 3", "mistral3", "language_model.model."),
    ],
)
def test_a_multimodal_checkpoint_runs_as_its_text_model(tmp_path, family, model_type, prefix):
    expected = tiny.our_logits(save(tmp_path, family), TOKENS)
    tensors, config = contents(tmp_path)
    tensors = {
        name.replace("language_model.", "").replace(
            "model.", prefix, name.startswith("model.")
        ): each
        for name, each in tensors.items()
    }
    tensors["model.visual.weight"] = np.zeros(3, np.float32)
    rewrite(tmp_path, tensors, {"model_type": model_type, "text_config": config})
    assert tiny.our_logits(str(tmp_path), TOKENS).equal(expected)


def test_stacked_experts_are_the_same_as_separate_ones(tmp_path):
    source = save(tmp_path, "qwen 3 MoE")
    expected, (separate, config) = tiny.our_logits(source, TOKENS), contents(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    stacked = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    assert stacked.keys() != separate.keys()
    rewrite(tmp_path, stacked, config)
    assert tiny.our_logits(source, TOKENS).equal(expected)


def test_mxfp4_experts_are_read_as_transformers_reads_them(tmp_path):
    source, rng = save(tmp_path, "gpt-oss", hidden_size=64), np.random.default_rng(0)
    floats, config = contents(tmp_path)
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(120, 123, blocks.shape[:3], np.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        floats[name] = unpacked.float().contiguous().numpy()
    rewrite(tmp_path, floats, config)
    expected = tiny.expected_logits(source, TOKENS)
    rewrite(tmp_path, packed, config | {"quantization_config": {"quant_method": "mxfp4"}})
    assert tiny.typical_error(expected, tiny.our_logits(source, TOKENS)) < 0.05


def test_a_gguf_hybrid_with_stacked_experts_runs_on_the_cpu_runner_alone(tmp_path):
    source = save(tmp_path, "lfm 2 MoE")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "lfm2moe")
    for key, value in {
        "block_count": 4,
        "embedding_length": 72,
        "attention.head_count": 6,
        "expert_count": 8,
        "expert_used_count": 5,
        "expert_feed_forward_length": 40,
        "leading_dense_block_count": 1,
    }.items():
        writer.add_uint32(f"lfm2moe.{key}", value)
    writer.add_head_count_kv([0, 2, 0, 0])
    add_vocabulary(writer, 301)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LFM2MOE, 4)
    tensors, _ = contents(tmp_path)
    for name, values in tensors.items():
        if ".experts.0." in name:
            values = np.stack(
                [tensors[name.replace("experts.0", f"experts.{e}")] for e in range(8)]
            )
            name = name.replace("experts.0", "experts").removeprefix("model.")
        if theirs := names.get_name(name.replace("_bias", "_bias.bias"), (".weight", ".bias")):
            writer.add_tensor(theirs, values.squeeze())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    file = str(tmp_path / "m.gguf")
    assert tiny.our_logits(file, TOKENS).equal(tiny.our_logits(source, TOKENS))
    with pytest.raises(ModelError, match="only on the CPU runner"):
        tiny.our_logits(file, TOKENS, runner="torch")


@pytest.mark.large
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names llama.cpp's source")
def test_a_file_from_llama_cpps_converter_gives_the_logits_of_its_source(tmp_path):
    families = list(FAMILIES)[list(FAMILIES).index("granite MoE") :]
    # It cannot convert these two.
    families = [f for f in families if f not in ("qwen 3 MoE, a dense layer", "lfm 2, biases")]
    sources = [save(tmp_path / str(index), family) for index, family in enumerate(families)]
    converter = Path(tiny.__file__).with_name("conversion.py")
    subprocess.run([sys.executable, converter, os.environ["LLAMA_CPP"], *sources], check=True)
    for family, source in zip(families, sources, strict=True):
        expected, actual = (tiny.our_logits(each, TOKENS) for each in (source, f"{source}/m.gguf"))
        # Qwen 3.5's heads are in another order, and so is a sum. That can tip a later rounding.
        assert tiny.typical_error(expected[:8], actual[:8]) < 1e-5, family
        assert tiny.typical_error(expected, actual) < (0.05 if "3.5" in family else 1e-5), family
