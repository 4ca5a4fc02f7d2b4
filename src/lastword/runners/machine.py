"""The cores, memory and devices that this process may use."""

import ctypes
import os
from pathlib import Path

import psutil

from lastword.core.errors import ModelError

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_limits(name: str, root: Path) -> list[list[int]]:
    """The numbers in one control file of this process's cgroup and of those above it."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    paths = [line.removeprefix("0::/") for line in lines if line.startswith("0::/")]
    own = Path(paths[0] if paths else "")
    files = [root / group / name for group in (own, *own.parents)]
    fields = [file.read_text().split() for file in files if file.exists()]
    return [list(map(int, words)) for words in fields if words[0] != "max"]


def cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores, within the affinity mask and the CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = [Path(topology.format(cpu)) for cpu in os.sched_getaffinity(0)]
        # The threads of one core have the same list of siblings.
        count = len({file.read_text() if file.exists() else file for file in files})
    else:
        count = psutil.cpu_count(logical=False) or 1
    quotas = [quota // period for quota, period in _cgroup_limits("cpu.max", cgroup)]
    return max(1, min([count, *quotas]))


def memory(cgroup: Path = _CGROUP) -> int:
    limits = [limit for (limit,) in _cgroup_limits("memory.max", cgroup)]
    return int(min([psutil.virtual_memory().total, *limits]))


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
