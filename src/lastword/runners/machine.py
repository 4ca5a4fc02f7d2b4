"""The cores, memory and devices that this process may use."""

import ctypes
import os
from pathlib import Path

import psutil

from lastword.core.errors import ModelError
from lastword.runners import cgroups


def cores(proc: Path = cgroups.PROC) -> int:
    """Physical cores, within the affinity mask and the CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = [Path(topology.format(cpu)) for cpu in os.sched_getaffinity(0)]
        # The threads of one core have the same list of siblings.
        count = len({file.read_text() if file.exists() else file for file in files})
    else:
        count = psutil.cpu_count(logical=False) or 1
    return max(1, int(min([count, *cgroups.cpu_quotas(proc)])))


def memory(proc: Path = cgroups.PROC) -> int:
    return int(min([psutil.virtual_memory().total, *cgroups.memory_limits(proc)]))


def kv_budget(mib: int | None) -> int:
    return mib << 20 if mib else memory() // 4


def check_room(source: str, size: int, room: int, advice: str) -> None:
    if size > 0.9 * room:
        sizes = f"its weights need {size / 1e9:.3g} GB, and there are {room / 1e9:.3g} GB of memory"
        raise ModelError(f"{source} does not fit: {sizes}. Try {advice}")


def has_cuda_driver() -> bool:
    """Far quicker than importing torch to ask."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
