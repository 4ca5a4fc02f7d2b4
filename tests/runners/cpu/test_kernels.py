"""Each kernel beside a plain NumPy version of it."""

import os
import subprocess
import sys
from array import array

import numpy as np

from lastword.checkpoints import open_checkpoint
from lastword.runners.cpu import instructions
from lastword.runners.cpu.startup import prepare
from lastword.runners.interface import Segment
from lastword.settings import EngineSettings
from tests.support import tiny


def rounded(x, limit=127, *, half_scales=False):
    """Integers in groups of 32, and back."""
    groups = x.reshape(*x.shape[:-1], -1, 32)
    scales = np.abs(groups).max(-1, keepdims=True).clip(1e-30) / limit
    if half_scales:
        near = scales.astype(np.float16)
        scales = np.where(near < scales, np.nextafter(near, np.float16("inf")), near)
    return (np.rint(groups / scales) * scales).reshape(x.shape)


def rounded_for_avx2(x):
    """The axes of a group are its half, quad, subtotal and item."""
    groups = x.reshape(-1, 2, 4, 2, 2)
    singles_and_pairs = np.maximum(np.abs(groups), np.abs(groups.sum(-1, keepdims=True)))
    sizes = np.abs(groups).sum((2, 4), keepdims=True) * 127 / 251
    peaks = np.maximum(singles_and_pairs, sizes).max((1, 2, 4), keepdims=True)
    power = 2 ** np.floor(np.log2(peaks.max(3, keepdims=True)))
    units = np.floor(peaks / power * 8191 + 1.5) * power / (127 * 8191)
    return (np.rint(groups / units) * units).reshape(x.shape)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_the_forward_pass_is_the_arithmetic_that_it_claims(tmp_path, monkeypatch):
    from safetensors.numpy import load_file

    monkeypatch.setenv("LASTWORD_CACHE_DIR", str(tmp_path / "cache"))
    shape = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 1}
    source = tiny.save_tiny(tmp_path, "llama", **shape)
    tensors = load_file(tmp_path / "model.safetensors")
    w = {name.split(".")[-2]: tensor for name, tensor in tensors.items()}
    tokens = tiny.TOKENS[:256]

    def normalize(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    def project(x, name):
        rows = rounded_for_avx2(x) if instructions.choose().name == "avx2" else rounded(x)
        return rows @ rounded(w[name], half_scales=True).T

    def rotate(x):
        turned = np.arange(256)[:, None] / 1e4 ** (np.arange(16) / 16)
        turned = (x[..., :16] + 1j * x[..., 16:]) * np.exp(1j * turned)
        return np.concatenate([turned.real, turned.imag], -1)

    x = rounded(w["embed_tokens"], half_scales=True)[tokens]
    q, k, v = (
        project(normalize(x, "input_layernorm"), f"{name}_proj").reshape(256, -1, 32).swapaxes(0, 1)
        for name in "qkv"
    )
    scores = (
        rounded(rotate(q), 8191) @ rounded(rotate(k), 8191).repeat(3, 0).swapaxes(1, 2) / 32**0.5
    )
    v = rounded(v).repeat(3, 0)
    peaks = np.abs(v).max(-1)[:, None]
    mixed = rounded(softmax(np.where(np.tri(256), scores, -np.inf)) * peaks) / peaks @ v
    x = x + project(mixed.swapaxes(0, 1).reshape(256, -1), "o_proj")
    gate, up = (
        project(normalize(x, "post_attention_layernorm"), n) for n in ("gate_proj", "up_proj")
    )
    x = x + project(gate / (1 + np.exp(-gate)) * up, "down_proj")
    expected = project(normalize(x, "norm"), "lm_head")

    runner = prepare(open_checkpoint(source), EngineSettings()).start()
    actual = runner.forward([Segment(tokens, 0, array("i", range(8)), 256)]).rows[:256, :301]
    runner.close()
    # A row is either the same to float precision, or has one rounding that fell the other way.
    errors = np.abs(actual - expected).max(-1)
    assert np.median(errors) < 1e-5 and errors.max() < 0.15


def test_each_instruction_set_compiles_to_its_instructions_and_needs_no_runtime():
    script = """
from lastword.runners.cpu.kernels.build import INSTRUCTION_SETS, LIBRARIES, optimized
for isa in INSTRUCTION_SETS[:-1]:
    module, machine = optimized(isa._replace(rows=1), f"{isa.machine}-unknown-linux-gnu")
    words = set(machine.emit_assembly(module).replace("%", " ").replace("mm", "mm ").split())
    print(*sorted(words & {"vpdpbusd", "vpdpwssd", "vpmaddubsw", "sdot", "smlal", "tbl", "zmm"}))
    outside = {f.name for f in module.functions if f.is_declaration and "llvm." not in f.name}
    assert outside <= {"sched_yield", "sqrt"}, outside
for library in LIBRARIES:
    module, _ = optimized(INSTRUCTION_SETS[-1]._replace(rows=1), "x86_64-unknown-linux-gnu", library)
    assert not [f.name for f in module.functions if f.is_declaration and "numba" in f.name]
"""
    environment = os.environ | {"NUMBA_OPT": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.splitlines() == [
        "vpdpbusd vpdpwssd zmm",
        "vpdpbusd vpdpwssd",
        "vpmaddubsw",
        "sdot smlal tbl",
        "sdot smlal tbl",
    ]
