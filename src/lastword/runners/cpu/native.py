"""The kernels' machine code: compiled once in another process, cached, and loaded here."""

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from ctypes import c_float, c_int64
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from lastword.checkpoints.derived import derived
from lastword.core.errors import ModelError
from lastword.runners.cpu.instructions import InstructionSet


class Kernels:
    """The entries of `kernels.team` and `kernels.sampling`."""

    def __init__(self, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._linker.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._linker.finalize_object()
        i, f = c_int64, c_float
        # Long calls release the GIL. Short calls keep it, since winning it back can take far longer
        # than they do. A prototype lists the result's type, and then those of the arguments.
        long, short = ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE
        self.lead: Callable[..., int] = self._entry("lead", long(i, i, i, i, i, i))
        self.assist: Callable[..., int] = self._entry("assist", long(i, i, i))
        self.draw: Callable[..., int] = self._entry("draw", short(i, i, i, f, i, f, f, i, i))
        self.rank: Callable[..., float] = self._entry("rank", short(f, i, i, i, i))
        self.restrict: Callable[..., int] = self._entry("restrict", short(i, i, i, ctypes.c_char_p))

    def _entry(self, name: str, prototype: Any) -> Any:
        return prototype(self._linker.get_function_address(f"lastword_{name}"))


@functools.cache
def kernels_for(isa: InstructionSet) -> Kernels:
    here = Path(__file__).parent
    sources = [here / "layout.py", *sorted(here.glob("kernels/*.py"))]
    inputs = (isa, llvm.get_process_triple(), version("numba"), [s.read_bytes() for s in sources])
    path = derived(f"kernels-{isa.name}", inputs, functools.partial(_compile, isa))
    return Kernels(path.read_bytes())


def _compile(isa: InstructionSet, path: Path) -> None:
    # Numba's own optimiser is off because the linked module is optimised once, as a whole.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", "lastword.runners.cpu.kernels.build", isa.name]
    outcome = subprocess.run(command, env=environment, capture_output=True, check=False)
    if outcome.returncode:
        reason = outcome.stderr.decode(errors="replace")[-2000:]
        raise ModelError(f"compiling the {isa.name} kernels failed:\n{reason}")
    path.write_bytes(outcome.stdout)
