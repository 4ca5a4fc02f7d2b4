"""How kernels are declared: Python annotations give Numba its signatures.

Kernels hold no arrays and allocate nothing, so the machine code needs neither Python nor Numba to
run. An `int` is an int64, and a `float` is a float32. Pointers are those of `pointers.py`, and one
of the wrong type is a compile error. A record is a named tuple, passed by value.
"""

import ctypes
import functools
import inspect
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar, cast, get_args

import llvmlite.binding as llvm
import numba
from numba.core.imputils import lower_builtin, lower_getattr
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_model, type_callable

from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I64, Builder, Value
from lastword.runners.cpu.pointers import (
    WORD,
    ByteGroups,
    BytePointer,
    FloatPointer,
    Int32Pointer,
    Int64Pointer,
    Pointer,
    ShortGroups,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record")
AnyPointer = TypeVar("AnyPointer", bound=Pointer)


class VectorType(numba.types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Floats")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, emit.vector(emit.F32))


register_model(VectorType)(_VectorModel)

if TYPE_CHECKING:
    Floats: TypeAlias = Any
else:
    Floats = Annotated[Any, VectorType()]


class PointerType(numba.types.Type):  # type: ignore[misc]
    """In machine code it is an int64."""

    def __init__(self, kind: type[Pointer]) -> None:
        self.stride = kind.stride
        self.item = kind.item and getattr(numba, kind.item)
        super().__init__(kind.__name__)


class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, I64)


class _PointerAttributes(AttributeTemplate):  # type: ignore[misc]
    key = PointerType

    def resolve_address(self, _: PointerType) -> Any:
        return numba.int64


def _moved(context: Any, b: Builder, signature: Any, arguments: Any) -> Value:
    items = context.cast(b, arguments[1], signature.args[1], numba.int64)
    return b.add(arguments[0], b.mul(items, I64(signature.args[0].stride)))


def _get_item(context: Any, b: Builder, signature: Any, arguments: Any) -> Value:
    item = context.get_value_type(signature.return_type)
    return emit.read(b, item, _moved(context, b, signature, arguments))


def _set_item(context: Any, b: Builder, signature: Any, arguments: Any) -> Value:
    value = context.cast(b, arguments[2], signature.args[2], signature.args[0].item)
    emit.write(b, value, _moved(context, b, signature, arguments))
    return context.get_dummy_value()


def _define_pointers() -> None:
    def define(function: Any, typer: Any, lower: Any, *others: Any) -> None:
        type_callable(function)(lambda _: typer)
        lower_builtin(function, PointerType, *others)(lower)

    def if_pointer(kind: Any, result: Callable[[], Any]) -> Any:
        return result() if isinstance(kind, PointerType) else None

    register_model(PointerType)(_PointerModel)
    infer_getattr(_PointerAttributes)
    lower_getattr(PointerType, "address")(lambda context, b, kind, value: value)
    index, number = numba.types.Integer, numba.types.Number
    for add in (operator.add, operator.iadd):
        define(add, lambda p, n: if_pointer(p, lambda: p), _moved, index)
    define(operator.getitem, lambda p, n: if_pointer(p, lambda: p.item), _get_item, index)
    define(
        operator.setitem,
        lambda p, n, x: if_pointer(p, lambda: numba.void),
        _set_item,
        index,
        number,
    )
    define(
        bool,
        lambda p: if_pointer(p, lambda: numba.boolean),
        lambda context, b, signature, arguments: b.icmp_signed("!=", arguments[0], I64(0)),
    )


_define_pointers()

_OPTIONS = {"error_model": "numpy", "_nrt": False}

ENTRIES: defaultdict[str, dict[str, Any]] = defaultdict(dict)
"""The functions that are called from outside their library, by module and name."""


def _numba_type(annotation: Any) -> Any:
    if annotation is None:
        return numba.void
    if get_args(annotation):
        return get_args(annotation)[1]
    if issubclass(annotation, Pointer):
        return PointerType(annotation)
    if issubclass(annotation, tuple):
        fields = [_numba_type(field) for field in annotation.__annotations__.values()]
        return numba.types.BaseTuple.from_types(fields, annotation)
    return {float: numba.float32, bool: numba.boolean}.get(annotation, numba.int64)


def _signature(function: Callable[..., Any], skip: int = 0) -> Any:
    *parameters, result = list(inspect.get_annotations(function).values())[skip:]
    return _numba_type(result)(*map(_numba_type, parameters))


def kernel(function: Function) -> Function:
    """Compile a function that other kernels call."""
    compiler = numba.njit(
        _signature(function), no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
    )
    return cast(Function, compiler(function))


def entry(function: Function) -> Function:
    """Compile a function that Python calls."""
    compiled = numba.cfunc(_signature(function), **_OPTIONS)(function)
    ENTRIES[function.__module__][function.__name__] = compiled
    return function


def task(function: Function) -> Function:
    """Compile `function(operation, task, rows, scratch)` as the kernel of that type of operation."""
    operation = next(iter(inspect.get_annotations(function).values()))
    operation_at, run = reader(operation), kernel(function)

    def call(address: BytePointer, task: int, rows: int, scratch: BytePointer) -> int:
        run(operation_at(address), task, rows, scratch)
        return 0

    call.__module__, call.__name__ = function.__module__, operation.__name__
    call.__qualname__ = operation.__name__
    entry(call)
    return run


def primitive(write: Callable[..., Any]) -> Callable[..., Any]:
    """Define an operation by the LLVM code that `write(builder, *arguments)` emits."""
    signature = _signature(write, skip=1)

    def lower(context: Any, builder: emit.Builder, _: Any, arguments: Any) -> emit.Value:
        result = write(builder, *arguments)
        return context.get_dummy_value() if result is None else result

    return cast(Any, intrinsic(functools.wraps(write)(lambda *_: (signature, lower))))


def reader(record: type[Record]) -> Callable[[Pointer], Record]:
    """A function that loads a record which `pointers.stored` wrote."""
    result = _numba_type(record)

    def lower(context: Any, b: Builder, _: Any, arguments: Any) -> Value:
        offsets = itertools.count(0, WORD)

        def load(kind: Any) -> Value:
            if isinstance(kind, numba.types.BaseTuple):
                return context.make_tuple(b, kind, [load(field) for field in kind])
            if kind == numba.boolean:
                return b.icmp_signed("!=", load(numba.int64), I64(0))
            return emit.read(b, context.get_value_type(kind), arguments[0], next(offsets))

        return load(result)

    return cast(Any, intrinsic(lambda _, address: (result(address), lower)))


def _cast_to(kind: type[AnyPointer]) -> Callable[[Pointer | int], AnyPointer]:
    def lower(context: Any, b: Builder, _: Any, arguments: Any) -> Value:
        return arguments[0]

    return cast(Any, intrinsic(lambda _, address: (PointerType(kind)(address), lower)))


def external(name: str, arity: int) -> Callable[..., int]:
    """A function on integers that is linked in later, from the tiles or the system."""
    # Numba insists on loading what it compiles. Its copy never runs, so any address will do.
    llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi.Py_FatalError, ctypes.c_void_p).value)
    return cast(Any, numba.types.ExternalFunction(name, numba.int64(*[numba.int64] * arity)))


floats = _cast_to(FloatPointer)
int8s = _cast_to(BytePointer)
int32s = _cast_to(Int32Pointer)
int64s = _cast_to(Int64Pointer)
byte_groups = _cast_to(ByteGroups)
short_groups = _cast_to(ShortGroups)
