"""How kernels are declared: Python annotations give Numba its signatures.

Kernels hold no arrays and allocate nothing. An `int` is an int64 or a byte address, and a `float`
is a float32, so the machine code needs neither Python nor Numba to run.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar, cast, get_args

import llvmlite.binding as llvm
import numba
from numba.extending import intrinsic, models, register_model

from lastword.runners.cpu import layout
from lastword.runners.cpu.kernels import emit

Function = TypeVar("Function", bound=Callable[..., Any])


class VectorType(numba.types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Floats")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, emit.vector(emit.F32))


register_model(VectorType)(_VectorModel)

if TYPE_CHECKING:
    Floats: TypeAlias = Any
    Plan: TypeAlias = Any
    Operation: TypeAlias = Any
    FloatArray: TypeAlias = Any
    Int8Array: TypeAlias = Any
    Int32Array: TypeAlias = Any
    Int64Array: TypeAlias = Any
else:
    Floats = Annotated[Any, VectorType()]
    Plan = Annotated[Any, numba.from_dtype(layout.PLAN)]
    Operation = Annotated[Any, numba.from_dtype(layout.OPERATION)]
    FloatArray = Annotated[Any, numba.types.CPointer(numba.float32)]
    Int8Array = Annotated[Any, numba.types.CPointer(numba.int8)]
    Int32Array = Annotated[Any, numba.types.CPointer(numba.int32)]
    Int64Array = Annotated[Any, numba.types.CPointer(numba.int64)]

_SCALARS = {int: numba.int64, float: numba.float32, bool: numba.boolean, None: numba.void}
_OPTIONS = {"error_model": "numpy", "_nrt": False}

ENTRIES: dict[str, Any] = {}
"""The functions that Python calls, by name."""


def _numba_type(annotation: Any) -> Any:
    return _SCALARS.get(annotation) or get_args(annotation)[1]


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
    ENTRIES[function.__name__] = numba.cfunc(_signature(function), **_OPTIONS)(function)
    return function


def primitive(write: Callable[..., Any]) -> Callable[..., Any]:
    """Define an operation by the LLVM code that `write(builder, *arguments)` emits."""
    signature = _signature(write, skip=1)

    def lower(context: Any, builder: emit.Builder, _: Any, arguments: Any) -> emit.Value:
        result = write(builder, *arguments)
        return context.get_dummy_value() if result is None else result

    return cast(Any, intrinsic(functools.wraps(write)(lambda *_: (signature, lower))))


def view(annotation: Any) -> Callable[[int], Any]:
    """A cast from an address to an array or a record."""
    kind = _numba_type(annotation)

    def lower(context: Any, builder: emit.Builder, _: Any, arguments: Any) -> emit.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return cast(Any, intrinsic(lambda _, address: (kind(numba.int64), lower)))


def external(name: str, arity: int) -> Callable[..., int]:
    """A function on integers that is linked in later, from the tiles."""
    # Numba insists on loading what it compiles. Its copy never runs, so any address will do.
    llvm.add_symbol(name, ctypes.cast(ctypes.CDLL(None).abort, ctypes.c_void_p).value)
    return cast(Any, numba.types.ExternalFunction(name, numba.int64(*[numba.int64] * arity)))


floats = view(FloatArray)
int8s = view(Int8Array)
int32s = view(Int32Array)
int64s = view(Int64Array)
plan_at = view(Plan)
operation_at = view(Operation)
