"""The kernels' machine code: compiled once in another process, cached, and loaded here."""

import ctypes
import functools
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from ctypes import c_float, c_int64
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from lastword.checkpoints.derived import derived
from lastword.core.errors import ModelError
from lastword.runners.cpu.instructions import InstructionSet
from lastword.runners.cpu.layout import MATRICES
from lastword.runners.cpu.plan import CORE, LIBRARIES, LIBRARY_OF


class Kernels:
    """The entries of `kernels.team` and `kernels.sampling`, and the kernel of each operation."""

    def __init__(self, isa: InstructionSet) -> None:
        self._isa = isa
        self._loaded: set[str] = set()
        self._lock = threading.Lock()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        _name_system_functions()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._load(CORE)
        i, f = c_int64, c_float
        # Long calls release the GIL. Short calls keep it, since winning it back can take far longer
        # than they do. A prototype lists the result's type, and then those of the arguments.
        long, short = ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE
        self.lead: Callable[..., int] = self._entry("lead", long(i, i, i, i))
        self.assist: Callable[..., int] = self._entry("assist", long(i, i, i))
        self.draw: Callable[..., int] = self._entry("draw", short(i, i, i, f, i, f, f, i, i))
        self.rank: Callable[..., float] = self._entry("rank", short(f, i, i, i, i))
        self.restrict: Callable[..., int] = self._entry("restrict", short(i, i, i, ctypes.c_char_p))

    def address_of(self, operation: type) -> int:
        """That of the function which runs a task. The first call may have to compile it."""
        self._load(LIBRARY_OF.get(operation, CORE))
        address: int = self._linker.get_function_address(f"lastword_{operation.__name__}")
        assert address
        return address

    def function(self, name: str, prototype: Any) -> Any:
        return prototype(self._linker.get_function_address(name))

    def _entry(self, name: str, prototype: Any) -> Any:
        return self.function(f"lastword_{name}", prototype)

    def _load(self, library: str) -> None:
        with self._lock:
            if library not in self._loaded:
                code = object_file(self._isa, library, llvm.get_process_triple()).read_bytes()
                self._linker.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._linker.finalize_object()
                self._loaded.add(library)


def _name_system_functions() -> None:
    """Windows has another name for yielding a core, and wants a large frame to probe the stack."""
    if sys.platform == "win32":
        functions = {
            "sched_yield": ctypes.windll.kernel32.SwitchToThread,
            "__chkstk": ctypes.windll.ntdll["__chkstk"],
        }
        for name, function in functions.items():
            llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


@functools.cache
def kernels_for(isa: InstructionSet) -> Kernels:
    return Kernels(isa)


def object_file(isa: InstructionSet, library: str, triple: str) -> Path:
    """A library's machine code, which may be for another kind of machine than this."""
    here = Path(__file__).parent
    others = {
        m for name, modules in LIBRARIES.items() if name not in (CORE, library) for m in modules
    }
    sources = [here / name for name in ("layout.py", "pointers.py", "operations.py", "plan.py")]
    sources += [path for path in sorted(here.glob("kernels/**/*.py")) if path.stem not in others]
    inputs = (isa, triple, MATRICES, version("numba"), [s.read_bytes() for s in sources])
    build = functools.partial(_compile, [isa.name, library, triple])
    return derived(f"kernels-{isa.name}-{library}", inputs, build)


def _compile(arguments: list[str], path: Path) -> None:
    # Numba's own optimiser is off because the linked module is optimised once, as a whole.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", "lastword.runners.cpu.kernels.build", *arguments]
    outcome = subprocess.run(command, env=environment, capture_output=True, check=False)
    if outcome.returncode:
        reason = outcome.stderr.decode(errors="replace")[-2000:]
        raise ModelError(f"compiling the {arguments[0]} kernels failed:\n{reason}")
    path.write_bytes(outcome.stdout)
