"""Short names for the LLVM types and idioms that tiles and vectors are built from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from lastword.runners.cpu.layout import LANES

Builder: TypeAlias = Any
Value: TypeAlias = Any
Type: TypeAlias = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
VOID = ir.VoidType()


def vector(item: Type, lanes: int = LANES) -> Type:
    return ir.VectorType(item, lanes)


def constant(kind: Type, value: float) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def call(b: Builder, name: str, result: Type, *arguments: Value) -> Value:
    function = b.module.globals.get(name) or ir.Function(
        b.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return b.call(function, arguments)


def pointer(b: Builder, kind: Type, address: Value, offset: int = 0) -> Value:
    start = b.gep(b.inttoptr(address, I8.as_pointer()), [I64(offset)])
    return b.bitcast(start, kind.as_pointer())


def read(b: Builder, kind: Type, address: Value, offset: int = 0) -> Value:
    return b.load(pointer(b, kind, address, offset), align=1)


def write(b: Builder, value: Value, address: Value, offset: int = 0) -> None:
    b.store(value, pointer(b, value.type, address, offset), align=1)


def pick(b: Builder, value: Value, lanes: Sequence[int], other: Value = None) -> Value:
    order = ir.Constant(vector(I32, len(lanes)), list(lanes))
    return b.shuffle_vector(value, value if other is None else other, order)


def broadcast(b: Builder, scalar: Value, lanes: int = LANES) -> Value:
    empty = ir.Constant(vector(scalar.type, lanes), ir.Undefined)
    return pick(b, b.insert_element(empty, scalar, I32(0)), [0] * lanes)


def multiply_add(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, z)


def prefetch(b: Builder, address: Value) -> None:
    call(b, "llvm.prefetch.p0", VOID, pointer(b, I8, address), I32(0), I32(3), I32(1))


def define(module: Any, name: str, arity: int) -> Builder:
    """Begin a function from int64s to an int64."""
    function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
    return ir.IRBuilder(function.append_basic_block())


def stack(b: Builder, kind: Type, count: int) -> Value:
    """A pointer to the first of `count` items in the function's frame."""
    with b.goto_entry_block():
        return b.gep(b.alloca(ir.ArrayType(kind, count)), [I64(0), I64(0)])


def pinned(b: Builder, value: Value, register: str) -> Value:
    """The same value, by way of an empty instruction that LLVM can neither see through nor move."""
    same = ir.FunctionType(value.type, [value.type])
    return b.asm(same, "", f"={register},0", [value], True)


@contextmanager
def repeat(b: Builder, count: Value) -> Iterator[Value]:
    """A loop that runs at least once, and yields its index."""
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    index = b.phi(I64)
    index.add_incoming(I64(0), before)
    yield index
    following = b.add(index, I64(1))
    index.add_incoming(following, b.block)
    branch = b.cbranch(b.icmp_signed("<", following, count), body, after)
    rolled = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
    loop = b.module.add_metadata([ir.MetaDataString(b.module, body.name + b.function.name)])
    loop.operands = (loop, rolled)
    branch.set_metadata("llvm.loop", loop)
    b.position_at_end(after)
