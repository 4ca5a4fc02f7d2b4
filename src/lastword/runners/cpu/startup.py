"""Starting the CPU runner."""

from concurrent.futures import ThreadPoolExecutor

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.runners import machine
from lastword.runners.cpu import instructions
from lastword.runners.cpu.architecture import read_architecture
from lastword.runners.cpu.executable import Executable
from lastword.runners.cpu.layers.prediction import FIRST_TENSOR
from lastword.runners.cpu.native import Kernels, kernels_for
from lastword.runners.cpu.program import Program
from lastword.runners.cpu.runner import CpuRunner
from lastword.runners.cpu.weights import Weights, check_room
from lastword.runners.interface import PreparedRunner
from lastword.settings import EngineSettings


def prepare(checkpoint: Checkpoint, settings: EngineSettings) -> PreparedRunner:
    architecture = read_architecture(checkpoint.config)
    predicts = settings.speculation and not settings.draft
    predicting = read_architecture(checkpoint.config, predicts=predicts)
    bits = bits_of(settings)

    def start() -> CpuRunner:
        model, program = architecture, architecture.program(checkpoint, bits)
        if predicting.prediction_head:
            # Fine-tuning drops the head and leaves it in the config. Asking downloads the weights.
            check_room(program)
            if checkpoint.has(FIRST_TENSOR):
                model, program = predicting, predicting.program(checkpoint, bits)
        weights, kernels, threads = _parts(program, model, settings)
        kv_bytes = machine.kv_budget(settings.kv_cache_mib)
        runner = CpuRunner(model, program, weights, kernels, threads, kv_bytes)
        runner.warm_up(settings.prefix_cache_tokens)
        return runner

    return PreparedRunner(f"cpu/int{bits}", architecture.vocabulary_size, start)


def bits_of(settings: EngineSettings) -> int:
    return 4 if settings.precision == "int4" else 8


def executable_of(program: Program, model: object, settings: EngineSettings) -> Executable:
    """`model` is all that the program follows from."""
    return Executable(program, *_parts(program, model, settings))


def _parts(
    program: Program, model: object, settings: EngineSettings
) -> tuple[Weights, Kernels, int]:
    """On a first start, the kernels are compiled while the weights are downloaded and packed."""
    isa = instructions.choose(settings.instruction_set)
    with ThreadPoolExecutor(1) as pool:
        kernels = pool.submit(_kernels_of, program, isa)
        weights = Weights(program, model)
    return weights, kernels.result(), settings.threads or machine.cores()


def _kernels_of(program: Program, isa: instructions.InstructionSet) -> Kernels:
    kernels = kernels_for(isa)
    for kind in {type(each.operation) for each in program.operations}:
        kernels.address_of(kind)
    return kernels
