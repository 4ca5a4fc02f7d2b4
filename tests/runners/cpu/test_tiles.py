"""Each tile beside NumPy. It needs no torch and no fixtures, so that it can run under an emulator."""

import ctypes
import functools

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from lastword.checkpoints.codings import CODINGS, Groups
from lastword.runners.cpu import instructions, quantization
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.tiles.module import define_tile
from lastword.runners.cpu.layout import KEYS, MATRICES, VALUES
from lastword.runners.cpu.native import kernels_for
from tests.support.blocks import values_of

GROUPS = 3
TILE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 11)
EACH_ENCODING = pytest.mark.parametrize("encoding", [*MATRICES, KEYS, VALUES], ids=lambda e: e.name)
VNNI = [isa for isa in instructions.INSTRUCTION_SETS if isa.dot is instructions.Dot.VNNI]


def random_groups(coding, rng, rows=32):
    """Each of the first columns has one code throughout, so the largest sums are among them."""
    codes = rng.integers(0, len(coding.levels), (rows, GROUPS, 32), np.uint8)
    codes[0], codes[1] = np.argmax(coding.levels), np.argmin(coding.levels)
    scales, minimums = (
        rng.uniform(-1, 1, (rows, GROUPS, count)).astype(np.float16).astype(np.float32)
        for count in (coding.scales, 1)
    )
    return Groups(codes, scales, minimums * coding.has_minimums)


def random_panel(encoding, rng):
    """Its bytes, and the values of its columns."""
    if coding := encoding.coding:
        groups = random_groups(coding, rng)
        return quantization.panels(groups, coding)[0], values_of(groups, coding)
    limit, kind = (8191, np.int16) if encoding is KEYS else (127, np.int8)
    items = rng.integers(-limit, limit + 1, (32, GROUPS, 32), kind)
    items[0] = limit
    scales = rng.uniform(0, 1, (32, GROUPS, 1)).astype(np.float32) if encoding is KEYS else None
    words = [items.view(np.uint32)] + ([] if scales is None else [scales.view(np.uint32)])
    panel = np.concatenate(words, -1).transpose(1, 2, 0).reshape(GROUPS, -1).copy()
    return panel, (items * (1.0 if scales is None else scales)).reshape(32, -1)


def random_rows(encoding, isa, rng):
    """Their bytes, and their values. The first two have the largest sums that are allowed."""
    limit, kind = (8191, np.int16) if encoding is KEYS else (127, np.int8)
    least = 0 if encoding is VALUES else -limit
    items = rng.integers(least, limit + 1, (isa.rows + 1, GROUPS, 32))
    items[0], items[1] = limit, least
    if encoding.coding and isa.dot is instructions.Dot.MULTIPLY_ADD:
        items[..., 1::2] = (items[..., ::2] + items[..., 1::2]).clip(-128, 128) - items[..., ::2]
    scales = rng.uniform(0, 1, (*items.shape[:2], 1)).astype(np.float32)
    sums, halves = (each.sum(-1, np.int32, keepdims=True) for each in (items, items[..., :16]))
    parts = [items.astype(kind), scales, -128 * sums, (-sums * scales).astype("f4"), -128 * halves]
    rows = np.concatenate([part.view(np.uint8) for part in parts], -1)
    return rows, (items * scales).reshape(len(items), -1)


def check(tile, isa, encoding):
    rng = np.random.default_rng(0)
    (panel, columns), (rows, values) = random_panel(encoding, rng), random_rows(encoding, isa, rng)
    addresses = panel.ctypes.data + panel.strides[0] * np.arange(GROUPS)
    start = (addresses if encoding is VALUES else panel).ctypes.data

    def product(height, before=None):
        target = np.full((height + 1, 32), np.nan if before is None else before, np.float32)
        source, add = (rows.ctypes.data, rows.strides[0]), before is not None
        tile(height, *source, start, GROUPS, target.ctypes.data, 128, add, start, 1)
        assert add or np.isnan(target[height]).all()
        return target[:height]

    tallest = product(isa.rows)
    expected = values[: isa.rows] @ columns.T
    tolerance = 1e-6 * np.abs(values[: isa.rows]) @ np.abs(columns).T + 1e-3
    assert (np.abs(tallest - expected) <= tolerance).all()
    assert (np.abs(product(isa.rows, before=5) - 5 - expected) <= tolerance).all()
    for height in range(1, isa.rows):
        assert np.array_equal(product(height), tallest[:height])


@EACH_ENCODING
@pytest.mark.parametrize("isa", instructions.available(), ids=lambda isa: isa.name)
def test_a_tile_is_exact_at_the_extremes_and_the_same_at_every_height(isa, encoding):
    check(kernels_for(isa).function(f"tile_{encoding.name}", TILE), isa, encoding)


def by_definition(b, name, result, *arguments):
    """Intel's definitions of the instructions that the VNNI tiles name, in portable code."""
    if "pshuf" in name:
        table, codes = arguments
        for lane in range(result.count):
            index = b.add(b.extract_element(codes, emit.I32(lane)), emit.I8(lane // 16 * 16))
            codes = b.insert_element(codes, b.extract_element(table, index), emit.I32(lane))
        return codes
    item, extend_first = (emit.I8, b.zext) if "vpdpbusd" in name else (emit.I16, b.sext)
    count = 32 // item.width
    items, wide = (emit.vector(kind, result.count * count) for kind in (item, emit.I32))
    sums, first, second = arguments
    products = b.mul(
        extend_first(b.bitcast(first, items), wide), b.sext(b.bitcast(second, items), wide)
    )
    for place in range(count):
        sums = b.add(sums, emit.pick(b, products, range(place, wide.count, count)))
    return sums


@EACH_ENCODING
@pytest.mark.parametrize("isa", VNNI, ids=lambda isa: isa.name)
def test_a_vnni_tile_is_exact_on_a_processor_that_lacks_it(isa, encoding, monkeypatch):
    monkeypatch.setattr(emit, "call", functools.partial(outlined, emit.call))
    monkeypatch.setattr(emit, "pinned", lambda b, value, register: value)
    isa, module = isa._replace(rows=2, registers=3 * 32 // isa.lanes - 1), ir.Module()
    define_tile(module, isa, encoding)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine("", features, opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    check(TILE(engine.get_function_address(f"tile_{encoding.name}")), isa, encoding)


def outlined(call, b, name, result, *arguments):
    """Each definition is a function, which is far quicker to compile than a copy at each use."""
    if not name.startswith("llvm.x86"):
        return call(b, name, result, *arguments)
    name = name.removeprefix("llvm.")
    if name not in b.module.globals:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(b.module, kind, name)
        inner = ir.IRBuilder(function.append_basic_block())
        inner.ret(by_definition(inner, name, result, *function.args))
    return call(b, name, result, *arguments)


@pytest.mark.parametrize("coding", CODINGS, ids=lambda coding: coding.name)
def test_a_table_gives_back_the_rows_that_were_packed(coding):
    groups, rows = random_groups(coding, np.random.default_rng(0), 96), np.array([95, 0, 33, 33, 2])
    table = quantization.Table(quantization.panels(groups, coding).reshape(-1), coding, GROUPS)
    assert np.array_equal(table.rows(rows), values_of(groups, coding)[rows])
