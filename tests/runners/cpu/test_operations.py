"""Each operation's kernel beside a plain NumPy version of it."""

import ctypes
from array import array

import numpy as np
import pytest
from safetensors.numpy import save_file

from lastword.checkpoints import open_checkpoint
from lastword.runners.cpu import instructions, layout
from lastword.runners.cpu import operations as ops
from lastword.runners.cpu.cache import CacheLayout
from lastword.runners.cpu.executable import Executable
from lastword.runners.cpu.family import MlpStyle
from lastword.runners.cpu.layers.experts import Experts, Router
from lastword.runners.cpu.layers.mlp import Mlp
from lastword.runners.cpu.native import kernels_for
from lastword.runners.cpu.operations import NO_FLOATS, Activation
from lastword.runners.cpu.pointers import (
    ByteGroups,
    BytePointer,
    FloatPointer,
    Int32Pointer,
    Int64Pointer,
    ShortGroups,
    stored,
)
from lastword.runners.cpu.program import Output, Program, Stream
from lastword.runners.cpu.weights import Weights
from lastword.runners.interface import Segment

F = FloatPointer.to
ROWS = 11
HAS_SUBTOTALS = instructions.choose().dot is instructions.Dot.MULTIPLY_ADD
ROUNDING = 1 / 120 if HAS_SUBTOTALS else 1 / 250
"""Half a step of an 8-bit row. With AVX2, the steps are larger in a group without an outlier."""


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


def run(op, tasks, rows=ROWS, isa=None):
    address = kernels_for(instructions.choose(isa)).address_of(type(op))
    kernel = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int64] * 3)(address)
    scratch = np.zeros(1 << 20, np.uint8)
    for task in reversed(range(tasks)):
        kernel(stored(op), task, rows, scratch.ctypes.data)


def integers(*values):
    return Int64Pointer.to(np.array(values, np.int64))


def byte_rows(width, rows=ROWS):
    """Where a kernel can write 8-bit rows, and a function that reads them back."""
    groups = np.zeros((rows, width // 32, ByteGroups.stride), np.uint8)
    codes, scales = groups[..., :32].view(np.int8), groups[..., 32:36].view(np.float32)
    steps = groups[..., -4:].view(np.int16)

    def read():
        units = np.tile(steps.repeat(2, -1), 8) if HAS_SUBTOTALS else 1
        return (codes * scales * units).reshape(rows, width)

    return ByteGroups.to(groups), read


def assert_close(actual, expected, tolerance=2e-5):
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def norm_of(gains, size=None):
    return ops.Norm(F(gains), size or len(gains), size or len(gains), 1e-6)


def test_norms_scales_and_caps(normal):
    x, gains, before = normal(ROWS, 64), normal(64), normal(ROWS, 64)
    target, read = byte_rows(64)
    run(ops.Normalize(F(x), target, norm_of(gains)), ROWS)
    assert_close(read(), rms_norm(x) * gains, ROUNDING)
    run(ops.Normalize(F(x), target, norm_of(gains)._replace(gains=NO_FLOATS)), ROWS)
    assert_close(read(), x, ROUNDING)
    for add in (True, False):
        run(ops.AddNormalized(F(x), F(after := before.copy()), norm_of(gains), add), ROWS)
        assert_close(after, rms_norm(x) * gains + (before if add else 0))
    run(ops.Scale(F(after := x.copy()), 64, F(gains)), ROWS)
    assert_close(after, x * gains[0])
    run(ops.SoftCap(F(after := x * 40), 64, 30.0), ROWS)
    assert_close(after, 30 * np.tanh(x * 40 / 30))


@pytest.mark.skipif(
    "avx2" not in [isa.name for isa in instructions.available()], reason="needs AVX2"
)
def test_any_row_is_rounded_within_the_limits_that_avx2_relies_on():
    rng, count = np.random.default_rng(0), 20_000
    shapes = [
        rng.standard_cauchy((count, 32)),
        rng.uniform(0.97, 1, (count, 32)) * rng.choice([-1, 1], (count, 32), p=[0.1, 0.9]),
        rng.integers(-1, 2, (count, 32)) * (rng.random((count, 32)) < 0.2),
        np.zeros((1, 32)),
    ]
    x = (np.vstack(shapes) * 2 ** rng.uniform(-80, 80, (3 * count + 1, 1))).astype(np.float32)
    x[: 2 * count : 2] /= np.abs(x[: 2 * count : 2]).max(-1, keepdims=True) * np.float32(1 + 2**-23)
    groups = np.zeros((len(x), ByteGroups.stride), np.uint8)
    norm = ops.Norm(NO_FLOATS, x.size, x.size, 0)
    run(ops.Normalize(F(x), ByteGroups.to(groups), norm), 1, isa="avx2")

    # The axes of a group are its half, quad, subtotal and item.
    items = groups[:, :32].view(np.int8).astype(int).reshape(-1, 2, 4, 2, 2)
    floats, pairs = groups[:, 32:].view(np.float32), groups[:, 32:].view(np.int16).reshape(-1, 6, 2)
    steps, (first, second) = pairs[:, layout.ROW_STEPS], items.sum((2, 4)).swapaxes(0, 1)
    assert np.abs(items.sum(-1)).max() <= layout.PAIR_LIMIT
    assert 250 < np.abs(items).sum((2, 4)).max() <= layout.SUBTOTAL_LIMIT
    assert steps.min() >= 1 and steps.max() <= layout.STEP_LIMIT
    units = np.tile(steps.repeat(2, -1), 8) * floats[:, [layout.ROW_SCALE]].astype(float)
    values = items.reshape(-1, 32) * units
    assert (np.abs(values - x) <= 0.5001 * units).all()
    assert np.allclose(floats[:, layout.ROW_SUM], -values.sum(-1), rtol=1e-6, atol=0)
    assert (pairs[:, layout.ROW_HALF_OFFSET] == -128 * first).all()
    assert (pairs[:, layout.ROW_OFFSET] == -128 * second).all()
    assert (pairs[:, layout.ROW_NARROW_OFFSET] == -8 * (first + second)).all()


@pytest.mark.parametrize("gates_first", [True, False])
def test_gated_norm(normal, gates_first):
    rows, gains, (target, read) = normal(ROWS, 2, 3, 32), normal(3, 32), byte_rows(96)
    x, gates = rows[:, 0], silu(rows[:, 1])
    expected = (rms_norm(x * gates) if gates_first else rms_norm(x) * gates) * gains
    norm = norm_of(gains, 32)
    run(ops.GatedNormalize(F(rows), F(rows) + 96, 192, 3, norm, gates_first, target), ROWS * 3)
    assert_close(read(), expected.reshape(ROWS, 96), ROUNDING)


def routes_for(count, chosen):
    experts, weights = np.zeros((ROWS, chosen), np.int32), np.zeros((ROWS, chosen), np.float32)
    slots = Int32Pointer.to(experts.copy())
    return ops.Routes(count, chosen, Int32Pointer.to(experts), F(weights), slots), experts, weights


@pytest.mark.parametrize("is_sigmoid", [True, False])
@pytest.mark.parametrize("renormalizes", [True, False])
@pytest.mark.parametrize("chosen_groups", [2, 4])
def test_choosing_experts(normal, is_sigmoid, renormalizes, chosen_groups):
    logits, preferences, scales = normal(ROWS, 32), normal(32) / 4, normal(32)
    routes, experts, weights = routes_for(20, 3)
    how = is_sigmoid, renormalizes, 2.5, F(preferences), F(scales), 4, chosen_groups
    run(ops.Choose(F(logits), 32, routes, *how), ROWS)
    x = logits[:, :20]
    scores = sigmoid(x) if is_sigmoid else np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    keys = (scores if is_sigmoid else x) + preferences[:20]
    merits = np.sort(keys.reshape(ROWS, 4, 5))[..., -2:].sum(-1)
    allowed = merits >= np.sort(merits)[:, [-chosen_groups]]
    best = np.argsort(np.where(allowed.repeat(5, -1), -keys, np.inf))[:, :3]
    expected = np.take_along_axis(scores, best, -1)
    expected /= expected.sum(-1, keepdims=True) if renormalizes else 1
    assert (experts == best).all()
    assert_close(weights, expected * 2.5 * scales[best])


def test_a_row_that_is_not_a_number_still_chooses_distinct_experts():
    routes, experts, _ = routes_for(20, 3)
    logits = np.full((ROWS, 32), np.nan, np.float32)
    run(ops.Choose(F(logits), 32, routes, False, True, 1.0, NO_FLOATS, NO_FLOATS, 1, 1), ROWS)
    assert (experts == [0, 1, 2]).all()


ACTIVATIONS = {
    Activation.SILU: lambda gate, up: silu(gate) * up,
    Activation.GELU_TANH: lambda x, up: x * (1 + np.tanh(0.79788 * (x + 0.044715 * x**3))) / 2 * up,
    Activation.SQUARED_RELU: lambda _, up: up.clip(0) ** 2,
    Activation.CLAMPED_SWIGLU: lambda x, up: (
        silu(1.702 * x.clip(max=7)) / 1.702 * (up.clip(-7, 7) + 1)
    ),
}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.name)
def test_mlps_and_experts(tmp_path, own_cache, normal, activation):
    """It covers `Project`, `Expand` and all the operations of a mixture."""
    x, weights = normal(ROWS, 64), {"gains": normal(64), "router.weight": normal(5, 64) / 8}
    weights |= {"router.bias": normal(5), "shared_gate.weight": normal(1, 64) / 8}
    for module in ("shared", *(f"0.experts.{expert}" for expert in range(5))):
        for name, shape in {"gate": (40, 64), "up": (40, 64), "down": (64, 40)}.items():
            weights[f"{module}.{name}.weight"] = normal(*shape) / 2
            weights[f"{module}.{name}.bias"] = normal(shape[0])
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "none"}')

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def mlp(module):
        gate, up = (linear(f"{module}.{name}", normed) for name in ("gate", "up"))
        return linear(f"{module}.down", ACTIVATIONS[activation](gate, up))

    normed = rms_norm(x) * weights["gains"]
    logits = linear("router", normed)
    scores = np.where(logits >= np.sort(logits)[:, [-2]], np.exp(logits), 0)
    routed = sum(scores[:, [e]] * mlp(f"0.experts.{e}") for e in range(5)) / scores.sum(-1)[:, None]
    expected = x + (routed + sigmoid(linear("shared_gate", normed)) * mlp("shared")) / 2

    inputs = ("up",) if activation is Activation.SQUARED_RELU else ("gate", "up")
    style = MlpStyle("", inputs, "down", activation, biases=True)
    router = Router(
        "router", 5, 2, "gains", 1, True, False, True, 1, None, None, 1, 1, "shared_gate"
    )
    layer = Experts(router, Mlp("0.experts.{expert}", style, 40), Mlp("shared", style, 40), None)
    p = Program(open_checkpoint(str(tmp_path)), 8, Stream(64, 1e-6), CacheLayout({}))
    rows = p.normalize(F(normed), None, p.columns)
    layer.forward(p, rows, Output(p.hidden, add=True, scale=0.5))
    executable = Executable(p, Weights(p, layer), kernels_for(instructions.choose()), threads=2)
    hidden = p.buffers["hidden"].view(np.float32, ROWS, 64)
    hidden[:] = x
    executable.run([Segment([0] * ROWS, 0, array("i", [0]), ROWS)])
    executable.close()
    assert_close(hidden, expected, 0.02)


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("one_gate_per_head", [True, False])
def test_attention_with_norms_sinks_and_gates(normal, window, one_gate_per_head):
    rows, heads, head_bytes = 256, ops.Heads(2, 1, 32), layout.head_bytes(32)
    projected, gains, sinks = normal(rows, 6, 32), normal(32), normal(2)
    turns, scales = normal(rows, 1, 16), 1 + np.abs(normal(rows))

    def rotated(x):
        pairs = (x[..., :16] + 1j * x[..., 16:]) * np.exp(1j * turns)
        return np.concatenate([pairs.real, pairs.imag], -1)

    normed = rms_norm(projected)
    queries, keys, values = (
        rotated(normed[:, :2] * gains),
        rotated(normed[:, [2]] * gains),
        normed[:, 3],
    )
    ages = np.arange(rows)[:, None] - np.arange(rows)
    visible = (ages >= 0) & (ages < (window or rows))
    powers = 2 ** np.einsum("qhd,kd,q->hqk", queries, keys[:, 0], scales / 5) * visible
    mixed = powers @ values / (powers.sum(-1, keepdims=True) + 2 ** sinks[:, None, None])
    gates = projected[:, 4, :2, None] if one_gate_per_head else projected[:, 4:]
    expected = (mixed.swapaxes(0, 1) * sigmoid(gates)).reshape(rows, 64)

    table, blocks = (
        np.arange(8, dtype=np.int32)[::-1].copy(),
        np.full(8 * head_bytes, 255, np.uint8),
    )
    tables, positions = integers(*[table.ctypes.data] * rows), integers(*range(rows))
    cache = ops.KvCache(BytePointer.to(blocks), head_bytes, head_bytes, tables, 1, 0)
    start, angles = F(projected), F(np.concatenate([np.cos(turns), np.sin(turns)], 1))
    stored_queries = ShortGroups.to(np.zeros(rows * 2 * ShortGroups.stride, np.uint8))
    norms, turning = (norm_of(gains), norm_of(gains), True), (angles, 0.2, F(scales), positions)
    run(
        ops.Rotate(
            start, start + 64, start + 96, 192, heads, *norms, *turning, stored_queries, cache
        ),
        rows,
    )
    bundles = integers(*(word for first in range(0, 512, 16) for word in (first, 16))), integers(32)
    gating, (target, read) = (F(sinks), start + 128, 192, one_gate_per_head), byte_rows(64, rows)
    run(
        ops.Attend(stored_queries, heads, cache, window, positions, *bundles, *gating, target),
        32,
        rows,
    )
    assert_close(read(), expected, 0.02)


def run_with_drafts(make, rows, pieces, piece_bytes):
    """Run `rows` in place as three runs. The second ends in drafts, of which two are wrong."""
    blocks, table = np.full(pieces * piece_bytes, 255, np.uint8), np.arange(pieces, dtype=np.int32)
    places = integers(*range(0, len(blocks), piece_bytes))
    inputs = rows.copy()
    for start, count, drafts, wrong in ((0, 4, 0, 0), (4, 6, 5, 2), (8, ROWS - 8, 0, 0)):
        order = integers(*range(start, start + count))
        rows[start:] = inputs[start:]
        rows[start + count - wrong : start + count] += 1
        runs = integers(0, count, start, drafts, table.ctypes.data)
        run(
            make(ops.States(BytePointer.to(blocks), piece_bytes, places, pieces, runs, order)),
            pieces,
        )


@pytest.mark.parametrize("gated", [True, False])
def test_convolution(normal, gated):
    rows, weights, biases = normal(ROWS, 3, 288), normal(4, 288), normal(288)
    x = np.pad(rows[:, 0] * rows[:, 1] if gated else rows[:, 0], ((3, 0), (0, 0)))
    summed = biases + sum(weights[tap] * x[tap : tap + ROWS] for tap in range(4))
    expected, (target, read) = summed * rows[:, 2] if gated else silu(summed), byte_rows(288)
    gates = (F(rows) + 288, F(rows) + 576, target) if gated else ()

    def convolve(states):
        return ops.Convolve(F(rows), 864, 288, 4, F(weights), F(biases), states, *gates)

    run_with_drafts(convolve, rows, 2, layout.convolution_bytes(4))
    assert_close(read() if gated else rows[:, 0], expected, ROUNDING if gated else 2e-5)


def test_recall(normal):
    hidden, embeddings, gains, (target, read) = (
        normal(ROWS, 64),
        normal(ROWS, 64),
        normal(64),
        byte_rows(128),
    )
    before = rms_norm(np.pad(hidden, ((1, 0), (0, 0)))[:-1]) * gains

    def recall(states):
        return ops.Recall(F(embeddings), F(hidden), norm_of(gains), states, target)

    run_with_drafts(recall, hidden, 1, layout.recall_bytes(64))
    assert_close(read(), np.hstack([embeddings, before]), ROUNDING)


@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_scan(normal, is_delta_rule):
    """Four value heads of 64 read two key heads of 32."""
    rows, (log_decays, biases, skips) = normal(ROWS, 392), normal(3, 4) - 1
    q, k, v, steps, rates = np.split(rows, [64, 128, 384, 388], axis=1)
    q, k = (each.reshape(ROWS, 2, 32).repeat(2, 1) for each in (q, k))
    v, steps = v.reshape(ROWS, 4, 64), np.log1p(np.exp(steps + biases))
    if is_delta_rule:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    state, expected = np.zeros((4, 32, 64)), np.zeros((ROWS, 4, 64))
    for t in range(ROWS):
        state *= np.exp(-np.exp(log_decays) * steps[t])[:, None, None]
        change = v[t] * steps[t, :, None]
        if is_delta_rule:
            change = (v[t] - np.einsum("hk,hkv->hv", k[t], state)) * sigmoid(rates[t, :, None])
        state += k[t, :, :, None] * change[:, None]
        read = np.einsum("hk,hkv->hv", q[t], state)
        expected[t] = read / 4 if is_delta_rule else read + skips[:, None] * v[t]

    def scan(states):
        at = F(rows)
        inputs = at, at + 64, at + 128, at + 384, at + 388 if is_delta_rule else NO_FLOATS
        return ops.Scan(
            *inputs, 392, 2, 2, 32, 64, 0.25, F(log_decays), F(biases), F(skips), states
        )

    run_with_drafts(scan, rows, 4, layout.scan_bytes(32, 64))
    assert_close(v, expected)
