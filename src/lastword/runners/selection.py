"""Which runner serves a model, and why."""

from importlib.util import find_spec

from lastword import logs
from lastword.checkpoints.checkpoint import Checkpoint
from lastword.core.errors import ModelError
from lastword.runners import machine
from lastword.runners.cpu import startup as cpu
from lastword.runners.cpu.encoder import startup as cpu_encoder
from lastword.runners.encoding import Output, PreparedEncoder
from lastword.runners.interface import PreparedRunner
from lastword.settings import EngineSettings


def choose_runner(checkpoint: Checkpoint, settings: EngineSettings) -> PreparedRunner:
    prepared, why = _choose(checkpoint, settings)
    logs.info("runner chosen", model=checkpoint.source, runner=prepared.name, why=why)
    return prepared


def choose_encoder(
    checkpoint: Checkpoint, settings: EngineSettings, output: Output
) -> PreparedEncoder:
    """The CPU runner if it can run the model, even beside a GPU, unless a setting asks for torch."""
    for_cpu, why = _settings_for_each(settings)
    prepared = None
    if not why:
        try:
            prepared = cpu_encoder.prepare(checkpoint, settings, output)
        except ModelError as error:
            if for_cpu:
                raise
            why = f"on the CPU runner, {error}"
    if not prepared:
        try:
            _check_for_torch()
            from lastword.runners.torch import encoder

            prepared = encoder.prepare(checkpoint, settings, output)
        except ModelError as error:
            raise ModelError(f"{error} ({why})") from error
    logs.info("runner chosen", model=checkpoint.source, runner=prepared.name, why=why)
    return prepared


def _choose(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[PreparedRunner, str]:
    """The runner, and the reason for it.

    A setting that only one runner can honour asks for that runner. Without one, the order is torch
    on CUDA, then the CPU runner, then torch on whatever device it finds.
    """
    for_cpu, for_torch = _settings_for_each(settings)
    if for_cpu:
        return cpu.prepare(checkpoint, settings), for_cpu
    if for_torch:
        return _torch(checkpoint, settings), for_torch

    why = "there is no CUDA device"
    if machine.has_cuda_driver():
        try:
            return _torch(checkpoint, settings, "cuda"), "there is a CUDA device"
        except ModelError as error:
            why = f"CUDA cannot be used: {error}"
    try:
        return cpu.prepare(checkpoint, settings), why
    except ModelError as error:
        why = f"on the CPU runner, {error}"
    try:
        return _torch(checkpoint, settings), why
    except ModelError as error:
        raise ModelError(f"{error} ({why})") from error


def _settings_for_each(settings: EngineSettings) -> tuple[str | None, str | None]:
    for_cpu = _setting_that_needs(settings, "cpu", "precision", "instruction_set")
    for_torch = _setting_that_needs(settings, "torch", "device", "trust_remote_code")
    if for_cpu and for_torch:
        raise ModelError(f"{for_cpu} is for the CPU runner, but {for_torch} is for torch")
    return for_cpu, for_torch


def _setting_that_needs(settings: EngineSettings, runner: str, *names: str) -> str | None:
    """The first setting that asks for this runner, as `name = value`, or None."""
    if settings.runner == runner:
        return f"runner = {runner}"
    for name in names:
        if value := getattr(settings, name):
            return f"{name} = {value}"
    return None


def _torch(
    checkpoint: Checkpoint, settings: EngineSettings, device: str | None = None
) -> PreparedRunner:
    _check_for_torch()
    from lastword.runners.torch import startup

    return startup.prepare(checkpoint, settings, device or settings.device)


def _check_for_torch() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ModelError("the torch runner needs the extra: pip install '.[torch]'")
