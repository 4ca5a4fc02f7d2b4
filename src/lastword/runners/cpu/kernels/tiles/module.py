"""The functions that kernels call: a tile for each encoding, and facts about the processor."""

from typing import Any

from llvmlite import ir

from lastword.runners.cpu.instructions import Dot, InstructionSet
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I32, I64, Value
from lastword.runners.cpu.kernels.tiles.panel import MatrixPanel, panel_type
from lastword.runners.cpu.kernels.tiles.tile import Arguments, Tile
from lastword.runners.cpu.layout import KEYS, MATRICES, VALUES, Encoding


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
    emit.define(module, "tile_stacked", 0).ret(I64(isa.stacked))
    emit.define(module, "tile_has_subtotals", 0).ret(I64(int(isa.dot is Dot.MULTIPLY_ADD)))

    b = emit.define(module, "spin_hint", 0)
    if isa.machine == "x86_64":
        emit.call(b, "llvm.x86.sse2.pause", emit.VOID)
    elif isa.machine == "aarch64":
        emit.call(b, "llvm.aarch64.hint", emit.VOID, I32(1))
    b.ret(I64(0))
    return module


def define_tile(module: Any, isa: InstructionSet, encoding: Encoding) -> Value:
    """The function `tile_NAME`, which has separate code for each height. More rows are a stack."""
    kind, count = panel_type(encoding), len(Arguments._fields)
    b = emit.define(module, f"tile_{encoding.name}", count + len(kind._fields))
    b.function.attributes.add("noinline")
    arguments, panel = Arguments(*b.function.args[:count]), kind(*b.function.args[count:])
    stack = b.append_basic_block()
    by_height = b.switch(arguments.rows, stack)
    for rows in range(1, isa.rows + 1):
        b.position_at_end(b.append_basic_block())
        by_height.add_case(I64(rows), b.block)
        Tile(b, isa, encoding, rows).write(arguments, panel)
        b.ret(I64(0))
    b.position_at_end(stack)
    if encoding.bits < 8 and isa.stacked > 1:
        Tile(b, isa, encoding, isa.rows, isa.stacked).write(arguments, panel)
    b.ret(I64(0))
    return b.function
