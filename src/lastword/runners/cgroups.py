"""A container's limits on memory and CPU, under cgroup v1 or v2.

A limit on any group above the process holds for it too, so the least one on the way up counts. A
mount may show only part of a hierarchy, as in a container, so a group's path is taken relative to
the root of the mount. Whatever cannot be read is no limit.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


def memory_limits(proc: Path) -> list[int]:
    """In bytes."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = []
    for folder in _folders(proc, "memory"):
        limits += [limit for name in names for limit in _numbers(folder / name)]
        # Under v1, this also covers groups above those that the mount shows.
        inherited = re.findall(
            r"^hierarchical_memory_limit (\d+)", _text(folder / "memory.stat"), re.M
        )
        limits += map(int, inherited)
    return limits


def cpu_quotas(proc: Path) -> list[float]:
    """In cores."""
    quotas = []
    for folder in _folders(proc, "cpu"):
        v1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or v1:
            case [quota, period]:
                quotas.append(quota / period)
    return quotas


def _folders(proc: Path, controller: str) -> Iterator[Path]:
    """The process's groups, and those above them, in each hierarchy that may have a controller."""
    groups = {}
    for line in _text(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in _text(proc / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            root, mount_point = map(_unescaped, mount.split(" ")[3:5])
            is_shown = groups[kind].is_relative_to(root) and ".." not in groups[kind].parts
            own = groups[kind].relative_to(root) if is_shown else PurePosixPath()
            yield from (Path(mount_point, group) for group in (own, *own.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _numbers(file: Path) -> list[int]:
    """No limit is written as `max` or -1, and is left out."""
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
