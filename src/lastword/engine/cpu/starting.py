"""Starting the CPU runner."""

from concurrent.futures import ThreadPoolExecutor

from lastword.engine import machine
from lastword.engine.cpu import instructions
from lastword.engine.cpu.architecture import read_architecture
from lastword.engine.cpu.native import kernels_for
from lastword.engine.cpu.running import CpuRunner
from lastword.engine.cpu.weights import Weights
from lastword.engine.files.checkpoint import Checkpoint
from lastword.engine.runner import Plan
from lastword.settings import EngineSettings


def plan(checkpoint: Checkpoint, settings: EngineSettings) -> Plan:
    architecture = read_architecture(checkpoint.config)
    bits = 4 if settings.precision == "int4" else 8

    def start() -> CpuRunner:
        with ThreadPoolExecutor(1) as pool:  # A first start compiles while it downloads and packs.
            kernels = pool.submit(kernels_for, instructions.choose(settings.instruction_set))
            weights = Weights(architecture, checkpoint, bits)
        kv_bytes = machine.kv_budget(settings.kv_cache_mib)
        threads = settings.threads or machine.cores()
        runner = CpuRunner(architecture, weights, kernels.result(), threads, kv_bytes)
        runner.warm_up(settings.prefix_cache_tokens)
        return runner

    return Plan(f"cpu/int{bits}", architecture.vocabulary_size, start)
