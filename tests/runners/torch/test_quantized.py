"""Checkpoints that transformers has to dequantize."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lastword import ModelError
from tests.support import tiny

BLOCK = 32


def declare(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def test_an_fp8_checkpoint_gives_the_logits_of_its_weights(tmp_path):
    tiny.save_tiny(tmp_path, "llama", hidden_size=192, intermediate_size=128, head_dim=32)
    tensors = load_file(path := tmp_path / "model.safetensors")
    stored = dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        stored[name] = (tensors[name] * 16).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([n // BLOCK for n in stored[name].shape], 1 / 16)
        tensors[name] = stored[name].float() / 16
    save_file(tensors, path, {"format": "pt"})
    expected = tiny.expected_logits(tmp_path, tiny.TOKENS)
    save_file(stored, path, {"format": "pt"})
    declare(tmp_path, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})
    actual = tiny.our_logits(str(tmp_path), tiny.TOKENS, runner="torch", device="cpu")
    assert tiny.relative_error(expected, actual) < 1e-3


@pytest.mark.parametrize(
    ("method", "message"), [("awq", "pip install gptqmodel"), ("unheard-of", "unheard-of")]
)
def test_a_method_that_cannot_be_loaded_is_refused_without_its_weights(tmp_path, method, message):
    tiny.save_tiny(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    declare(tmp_path, {"quant_method": method})
    with pytest.raises(ModelError, match=message):
        tiny.our_logits(str(tmp_path), tiny.TOKENS, runner="torch", device="cpu")
