"""Starting the CPU runner."""

from concurrent.futures import ThreadPoolExecutor

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.runners import machine
from lastword.runners.cpu import instructions
from lastword.runners.cpu.architecture import read_architecture
from lastword.runners.cpu.native import Kernels, kernels_for
from lastword.runners.cpu.program import Program
from lastword.runners.cpu.runner import CpuRunner
from lastword.runners.cpu.weights import Weights
from lastword.runners.interface import PreparedRunner
from lastword.settings import EngineSettings


def prepare(checkpoint: Checkpoint, settings: EngineSettings) -> PreparedRunner:
    architecture = read_architecture(checkpoint.config)
    bits = 4 if settings.precision == "int4" else 8

    def start() -> CpuRunner:
        # On a first start, the kernels are compiled while the weights are downloaded and packed.
        isa, program = (
            instructions.choose(settings.instruction_set),
            architecture.program(checkpoint, bits),
        )
        with ThreadPoolExecutor(1) as pool:
            kernels = pool.submit(_kernels_of, program, isa)
            weights = Weights(program, architecture)
        kv_bytes = machine.kv_budget(settings.kv_cache_mib)
        threads = settings.threads or machine.cores()
        runner = CpuRunner(architecture, program, weights, kernels.result(), threads, kv_bytes)
        runner.warm_up(settings.prefix_cache_tokens)
        return runner

    return PreparedRunner(f"cpu/int{bits}", architecture.vocabulary_size, start)


def _kernels_of(program: Program, isa: instructions.InstructionSet) -> Kernels:
    kernels = kernels_for(isa)
    for kind in {type(each.operation) for each in program.operations}:
        kernels.address_of(kind)
    return kernels
