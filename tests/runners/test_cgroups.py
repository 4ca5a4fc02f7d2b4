import os

import psutil
import pytest

from lastword.runners import cgroups, machine

GIB = 1 << 30
V2 = "30 1 0:26 {root} {top}/unified rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 1 0:27 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 1 0:28 {root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 1 0:29 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
)
V1_GROUPS = "5:cpuset:/\n4:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n0::/\n"


def v1_files(folder, memory, quota):
    return {
        f"memory/{folder}/memory.limit_in_bytes": memory,
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
    }


def v2_files(folder, memory, quota):
    return {f"unified/{folder}/memory.max": memory, f"unified/{folder}/cpu.max": f"{quota} 100000"}


@pytest.fixture
def proc(tmp_path):
    def write(groups, mounts, root, files):
        top = tmp_path / "with space"
        (tmp_path / "cgroup").write_text(groups)
        (tmp_path / "mountinfo").write_text(
            mounts.format(root=root, top=str(top).replace(" ", r"\040"))
        )
        for name, value in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{value}\n")
        return tmp_path

    return write


LIMITED = {
    "v2": ("0::/pod/app\n", V2, "/", v2_files("pod/app", GIB, 150000)),
    "v2 in a namespace": ("0::/\n", V2, "/", v2_files(".", GIB, 150000)),
    "v2 outside its namespace": ("0::/../other\n", V2, "/", v2_files(".", GIB, 150000)),
    "v2 nested": (
        "0::/pod/app\n",
        V2,
        "/",
        v2_files("pod", GIB, 150000) | v2_files("pod/app", "max", 800000),
    ),
    "v1": (V1_GROUPS, V1 + V2, "/", v1_files("pod/app", GIB, 150000)),
    "v1 in a container": (V1_GROUPS, V1, "/pod/app", v1_files(".", GIB, 150000)),
    "v1 below a container's root": (V1_GROUPS, V1, "/pod", v1_files("app", GIB, 150000)),
    "v1 nested": (
        V1_GROUPS,
        V1,
        "/",
        v1_files("pod", GIB, 150000) | v1_files("pod/app", 2 * GIB, -1),
    ),
    "v1 limited above the mount": (
        V1_GROUPS,
        V1,
        "/pod/app",
        v1_files(".", 1 << 62, 150000)
        | {"memory/memory.stat": f"rss 1\nhierarchical_memory_limit {GIB}"},
    ),
}


@pytest.mark.parametrize("layout", LIMITED)
def test_the_least_limit_on_the_way_up_counts(proc, layout):
    folder = proc(*LIMITED[layout])
    assert (min(cgroups.cpu_quotas(folder)), machine.cores(folder)) == (1.5, 1)
    assert machine.memory(folder) == GIB


def test_without_limits_the_hosts_memory_and_cores_are_used(proc, tmp_path):
    files = v1_files("pod/app", 9223372036854771712, -1) | v2_files(".", "max", "max")
    for folder in (proc(V1_GROUPS, V1 + V2, "/", files), tmp_path / "absent"):
        assert (cgroups.cpu_quotas(folder), machine.memory(folder)) == (
            [],
            psutil.virtual_memory().total,
        )
        assert 1 <= machine.cores(folder) <= os.cpu_count()
