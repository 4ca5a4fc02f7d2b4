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
from lastword.runners.cpu.kernels.tiles.module import define_tile, shapes_for
from lastword.runners.cpu.layout import KEYS, MATRICES, VALUES
from lastword.runners.cpu.native import kernels_for
from tests.support.blocks import values_of

GROUPS = 16
EACH_ENCODING = pytest.mark.parametrize("encoding", [*MATRICES, KEYS, VALUES], ids=lambda e: e.name)
VNNI = [isa for isa in instructions.INSTRUCTION_SETS if isa.dot is instructions.Dot.VNNI]


def random_groups(coding, rng, rows):
    """A panel's first two columns each have one code throughout, so the largest sums are among them."""
    codes = rng.integers(0, len(coding.levels), (rows, GROUPS, 32), np.uint8)
    codes[0::32], codes[1::32] = np.argmax(coding.levels), np.argmin(coding.levels)
    numbers = rng.uniform(-1, 1, (rows, GROUPS, 3)).astype(np.float16).astype(np.float32)
    factors = np.ones((1, 1, 2), np.float32)
    if coding.has_superblocks:
        numbers = np.rint(numbers * 127)
        factors = rng.uniform(-0.01, 0.01, (rows, GROUPS // 8, 2)).astype(np.float32).repeat(8, 1)
    minimums = numbers[..., 2:] * coding.has_minimums
    return Groups(codes, numbers[..., : coding.scales], minimums, factors)


def packed(groups, coding):
    return np.concatenate([plane.reshape(-1) for plane in quantization.planes(groups, coding)])


def random_panel(encoding, rng):
    """Its bytes, and the values of its columns. A matrix has another panel before it."""
    if coding := encoding.coding:
        groups = random_groups(coding, rng, 64)
        return packed(groups, coding), values_of(groups, coding)[32:]
    limit, kind = (8191, np.int16) if encoding is KEYS else (127, np.int8)
    items = rng.integers(-limit, limit + 1, (32, GROUPS, 32), kind)
    items[0] = limit
    scales = rng.uniform(0, 1, (32, GROUPS, 1)).astype(np.float32) if encoding is KEYS else None
    words = [items.view(np.uint32)] + ([] if scales is None else [scales.view(np.uint32)])
    panel = np.concatenate(words, -1).transpose(1, 2, 0).reshape(GROUPS, -1).copy()
    return panel, (items * (1.0 if scales is None else scales)).reshape(32, -1)


def random_rows(encoding, count, rng):
    """Their bytes, and their values. The first two have the largest sums that are allowed."""
    limit, kind = (8191, np.int16) if encoding is KEYS else (127, np.int8)
    least = 0 if encoding is VALUES else -limit
    items = rng.integers(least, limit + 1, (count, GROUPS, 32))
    items[0], items[1] = limit, least
    scales = rng.uniform(0, 1, (*items.shape[:2], 1)).astype(np.float32)
    sums, halves = (each.sum(-1, np.int32, keepdims=True) for each in (items, items[..., :16]))
    words = [scales, -128 * sums, (-sums * scales).astype("f4"), -128 * halves, 0 * sums, 0 * sums]
    rows = np.concatenate([part.view(np.uint8) for part in (items.astype(kind), *words)], -1)
    return rows, (items * scales).reshape(count, -1)


def random_rows_in_subtotals(count, rng):
    """The same for AVX2's matrices. The axes of a group are its half, quad, subtotal and item."""
    items = rng.integers(-31, 32, (count, GROUPS, 2, 4, 2, 2))
    steps = rng.integers(1, 2**14, (count, GROUPS, 2), np.int16)
    items[0] = np.array([[[127, 1]], [[0, 0]], [[63, 64]], [[0, 0]]])
    items[1], steps[:2] = -items[0], 2**14
    scales = rng.uniform(0, 2**-14, (count, GROUPS, 1)).astype(np.float32)
    values = (items * steps[:, :, None, None, :, None]).reshape(count, GROUPS, 32) * scales
    first, second = np.moveaxis(items.sum((3, 5), np.int16), 2, 0)
    summed = -values.sum(-1, keepdims=True).astype(np.float32)
    words = [scales, -128 * second, summed, -128 * first, -8 * (first + second), steps]
    parts = [items.astype(np.int8).reshape(count, GROUPS, 32), *words]
    return np.concatenate([part.view(np.uint8) for part in parts], -1), values.reshape(count, -1)


def check(address, isa, encoding):
    rng = np.random.default_rng(0)
    *heights, most = (tiles * height for tiles, height in shapes_for(isa, encoding))
    panel, columns = random_panel(encoding, rng)
    rows, values = random_rows(encoding, most, rng)
    if encoding.coding and isa.dot is instructions.Dot.MULTIPLY_ADD:
        rows, values = random_rows_in_subtotals(most, rng)
    addresses = panel.ctypes.data + panel.strides[0] * np.arange(GROUPS)
    start = (addresses if encoding is VALUES else panel).ctypes.data
    place = (start, 2 * GROUPS, GROUPS, 0, 1) if encoding.coding else (start, start, 1)
    tile = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (8 + len(place)))(address)

    def product(height, before=None):
        target = np.full((height + 1, 32), np.nan if before is None else before, np.float32)
        source, add = (rows.ctypes.data, rows.strides[0]), before is not None
        tile(height, *source, GROUPS, target.ctypes.data, 128, add, *place)
        assert add or np.isnan(target[height]).all()
        return target[:height]

    tallest, expected = product(most), values @ columns.T
    tolerance = 1e-6 * np.abs(values) @ np.abs(columns).T + 1e-3
    assert (np.abs(tallest - expected) <= tolerance).all()
    assert (np.abs(product(most, before=5) - 5 - expected) <= tolerance).all()
    for height in heights:
        assert np.array_equal(product(height), tallest[:height])


@EACH_ENCODING
@pytest.mark.parametrize("isa", instructions.available(), ids=lambda isa: isa.name)
def test_a_tile_is_exact_at_the_extremes_and_the_same_at_every_height(isa, encoding):
    check(kernels_for(isa).function(f"tile_{encoding.name}", int), isa, encoding)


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
    check(engine.get_function_address(f"tile_{encoding.name}"), isa, encoding)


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
    table = quantization.Table(packed(groups, coding), coding, GROUPS)
    assert np.array_equal(table.rows(rows), values_of(groups, coding)[rows])
