"""The functions that kernels call: a tile for each encoding, and facts about the processor."""

from typing import Any

from llvmlite import ir

from lastword.runners.cpu.instructions import Dot, InstructionSet
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I32, I64, Value
from lastword.runners.cpu.kernels.tiles.panel import MatrixPanel, panel_type
from lastword.runners.cpu.kernels.tiles.tile import Arguments, Tile
from lastword.runners.cpu.layout import (
    KEYS,
    MATRICES,
    SHORT_STACK,
    TALL_STACK,
    VALUES,
    Encoding,
    Stack,
)


def module_for(isa: InstructionSet) -> Any:
    """An LLVM module that defines the tiles, `spin_hint` and the facts below.

    `tile_matrix` takes an index into `MATRICES`, and then the arguments of that encoding's tile.
    """
    module = ir.Module("tiles")
    for encoding in (KEYS, VALUES):
        define_tile(module, isa, encoding)

    b = emit.define(module, "tile_matrix", 1 + len(Arguments._fields + MatrixPanel._fields))
    which, *arguments = b.function.args
    unknown = b.append_basic_block()
    by_encoding = b.switch(which, unknown)
    for index, encoding in enumerate(MATRICES):
        b.position_at_end(b.append_basic_block())
        by_encoding.add_case(I64(index), b.block)
        b.ret(b.call(define_tile(module, isa, encoding), arguments))
    b.position_at_end(unknown)
    b.unreachable()

    emit.define(module, "tile_rows", 0).ret(I64(isa.rows))
    emit.define(module, "tile_has_stacks", 0).ret(I64(int(isa.has_stacks)))
    emit.define(module, "tile_has_subtotals", 0).ret(I64(int(isa.dot is Dot.MULTIPLY_ADD)))

    b = emit.define(module, "spin_hint", 0)
    if isa.machine == "x86_64":
        emit.call(b, "llvm.x86.sse2.pause", emit.VOID)
    elif isa.machine == "aarch64":
        emit.call(b, "llvm.aarch64.hint", emit.VOID, I32(1))
    b.ret(I64(0))
    return module


def shapes_for(isa: InstructionSet, encoding: Encoding) -> list[Stack]:
    shapes = [Stack(1, height) for height in range(1, isa.rows + 1)]
    if isa.has_stacks and encoding.coding:
        shapes += [SHORT_STACK, TALL_STACK] if encoding.bits < 8 else [SHORT_STACK]
    return shapes


def define_tile(module: Any, isa: InstructionSet, encoding: Encoding) -> Value:
    """The function `tile_NAME`, which has separate code for each number of rows that it takes."""
    kind, count = panel_type(encoding), len(Arguments._fields)
    b = emit.define(module, f"tile_{encoding.name}", count + len(kind._fields))
    b.function.attributes.add("noinline")
    arguments, panel = Arguments(*b.function.args[:count]), kind(*b.function.args[count:])
    done = b.append_basic_block()
    by_rows = b.switch(arguments.rows, done)
    for tiles, height in shapes_for(isa, encoding):
        b.position_at_end(b.append_basic_block())
        by_rows.add_case(I64(tiles * height), b.block)
        Tile(b, isa, encoding, height, tiles).write(arguments, panel)
        b.branch(done)
    b.position_at_end(done)
    b.ret(I64(0))
    return b.function
