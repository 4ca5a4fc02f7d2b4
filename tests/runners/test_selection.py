"""Which runner serves a model, and what is refused."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from lastword import ModelError
from lastword.checkpoints import open_checkpoint
from lastword.runners import machine, selection
from lastword.runners.torch import devices
from lastword.settings import EngineSettings
from tests.support import tiny


@pytest.fixture
def choose(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "lastword")
    monkeypatch.setattr(machine, "has_cuda_driver", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def choose(model_type, config=None, **settings):
        config = tiny.SHAPE | {"model_type": model_type} | (config or {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        return selection.choose_runner(open_checkpoint(str(tmp_path)), EngineSettings(**settings))

    return choose


def test_without_cuda_the_cpu_runner_comes_first_and_the_log_says_why(choose, caplog):
    assert choose("llama").name == "cpu/int8"
    assert choose("llama", runner="torch").name == "torch/cpu/float32"
    assert choose("llama", {"mlp_bias": True}).name == "torch/cpu/float32"
    whys = [record.fields["why"] for record in caplog.records]
    assert whys[:2] == ["there is no CUDA device", "runner = torch"] and "mlp_bias" in whys[2]


def test_cuda_comes_first_where_the_weights_fit(choose, monkeypatch, caplog):
    monkeypatch.setattr(machine, "has_cuda_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(devices, "memory", lambda _: 1 << 20)
    assert choose("llama").name == "torch/cuda/bfloat16"
    assert choose("llama", precision="int4").name == "cpu/int4"
    assert choose("llama", {"num_hidden_layers": 40}).name == "cpu/int8"
    assert "does not fit" in caplog.records[-1].fields["why"]


def test_without_the_extra_the_error_gives_the_install_command(choose, monkeypatch):
    monkeypatch.setattr(selection, "find_spec", lambda _: None)
    with pytest.raises(ModelError, match=r"pip install '\.\[torch\]'.*'gpt2' is not supported"):
        choose("gpt2")


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("gpt2", {"runner": "cpu"}, "'gpt2' is not supported"),
        ("llama", {"runner": "torch", "precision": "int4"}, "precision = int4 is for the CPU"),
        ("llama", {"device": "cuda:7"}, "but no cuda:7"),
        ("bert", {}, "not a causal language model"),
        ("t5", {}, "not a causal language model"),
        ("unheard-of", {}, "unheard-of"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(choose, model_type, settings, named):
    with pytest.raises(ModelError, match=named):
        choose(model_type, **settings)


def test_a_missing_tensor_is_refused_and_not_left_random(tmp_path):
    source = tiny.save_tiny(tmp_path, "llama")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"no tensor model\.norm\.weight"):
        tiny.our_logits(source, [1], runner="torch")


def test_a_models_own_code_runs_only_when_it_is_trusted(tmp_path, choose, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    tiny.save_tiny(tmp_path, "llama")
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    choose("llama", code, runner="torch").start().close()
    with pytest.raises(ModelError, match="--trust-remote-code"):
        choose("own", code)
    assert not ran.exists()
    choose("own", code, trust_remote_code=True).start().close()
    assert ran.exists()
