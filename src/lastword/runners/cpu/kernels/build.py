"""Compile kernels to an object file: `python -m ...build INSTRUCTION_SET LIBRARY TRIPLE > FILE`."""

import sys
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm

from lastword.runners.cpu.instructions import INSTRUCTION_SETS, InstructionSet
from lastword.runners.cpu.kernels import language, tiles
from lastword.runners.cpu.plan import CORE, LIBRARIES


def optimized(isa: InstructionSet, triple: str, library: str = CORE) -> tuple[Any, Any]:
    """A library as one optimised LLVM module, and the machine that it is for.

    The tiles are in the core, and other libraries call them there.
    """
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = list(isa.features)
    if isa.machine == "x86_64":
        features.append("fast-dpwssd")  # Or LLVM splits that instruction in two.
    machine = llvm.Target.from_triple(triple).create_target_machine(
        features=",".join(f"+{name}" for name in features), opt=3, jit=True
    )

    def parse(source: str) -> Any:
        parsed = llvm.parse_assembly(source)
        parsed.triple, parsed.data_layout = triple, str(machine.target_data)
        return parsed

    module = parse(str(tiles.module_for(isa)) if library == CORE else "")
    for source in LIBRARIES[library]:
        entries = language.ENTRIES[import_module(f"{__package__}.{source}").__name__]
        for name, function in entries.items():
            part = parse(function.inspect_llvm())
            part.get_function(function.native_name).name = f"lastword_{name}"
            module.link_in(part)
    # With only the entries visible, LLVM proves that no kernel raises, and drops Numba's runtime.
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith(("lastword_", "tile_")):
            symbol.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    for _ in range(2):
        passes.getModulePassManager().run(module, passes)
    return module, machine


if __name__ == "__main__":
    chosen = next(row for row in INSTRUCTION_SETS if row.name == sys.argv[1])
    code, target = optimized(chosen, sys.argv[3], sys.argv[2])
    sys.stdout.buffer.write(target.emit_object(code))
