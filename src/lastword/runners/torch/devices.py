"""Where a model runs, in what type, and with how much memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lastword.core.errors import ModelError
from lastword.runners import machine


def find(name: str | None) -> torch.device:
    """The named device, or else the best one present."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        present.append("mps")
    present.append("cpu")
    wanted = "cuda:0" if name == "cuda" else name or present[0]
    if wanted not in present:
        raise ModelError(f"torch {torch.__version__} finds {', '.join(present)}, but no {name}")
    return torch.device(wanted)


def has_tensor_cores_for_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and int(torch.cuda.get_device_capability(device)[0]) >= 8


def dtype_for(device: torch.device) -> torch.dtype:
    """It is never float16, in which some models overflow."""
    fast = has_tensor_cores_for_bfloat16(device) or device.type == "mps"
    return torch.bfloat16 if fast else torch.float32


def memory(device: torch.device) -> int:
    if device.type != "cuda":
        return machine.memory()
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0])


def kv_budget(device: torch.device, mib: int | None) -> int:
    """Call this once the weights are in place."""
    if device.type == "cuda" and not mib:
        return memory(device) * 2 // 3
    return machine.kv_budget(mib)


def give_back(device: torch.device) -> None:
    """Torch keeps a device's freed memory for itself, until it is told not to."""
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device).empty_cache()


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Turn off gradients and select the device. Torch keeps both settings for each thread.

    An error in a CUDA kernel spoils every later call, so it is raised as a `ModelError`.
    """
    try:
        with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            yield
    except torch.AcceleratorError as error:
        raise ModelError(f"the device {device} has failed: {error}") from error
