"""How the team of threads finds a program's operations, and the kernel of each."""

from typing import NamedTuple

from lastword.runners.cpu import operations as ops
from lastword.runners.cpu.pointers import BytePointer, Int64Pointer


class Stage(NamedTuple):
    """An operation, as the team sees it. It has `min(units[0] * tasks_per_unit, task_limit)` tasks.

    So every task count is known when a step starts, even those that depend on routing.
    """

    kernel: int
    operation: BytePointer
    rows: Int64Pointer
    units: Int64Pointer
    tasks_per_unit: int
    task_limit: int
    weights: BytePointer
    """If it is known, the matrix that the tasks read in turn."""
    plane_bytes: int
    """The size of each of its planes of codes."""


class Plan(NamedTuple):
    """What stays the same from step to step."""

    stages: Int64Pointer
    stage_count: int
    threads: int
    cursors: Int64Pointer
    unfinished: Int64Pointer
    epoch: Int64Pointer
    scratch: BytePointer
    scratch_bytes: int


CORE = "core"
LIBRARIES = {
    CORE: ("sampling", "team", "dense", "rotation", "attention"),
    "encoding": ("encoding",),
    "experts": ("experts",),
    "recurrence": ("recurrence",),
}
"""The modules of `kernels` in each object file. A library is compiled when a model first needs it."""
LIBRARY_OF: dict[type, str] = {
    **dict.fromkeys((ops.LayerNormalize, ops.ProjectSlices, ops.ExpandSlices), "encoding"),
    **dict.fromkeys(
        (
            ops.Score,
            ops.Choose,
            ops.Sort,
            ops.Scatter,
            ops.ExpandExperts,
            ops.ProjectExperts,
            ops.Combine,
        ),
        "experts",
    ),
    **dict.fromkeys((ops.Convolve, ops.Scan, ops.GatedNormalize, ops.Recall), "recurrence"),
}
"""Other operations are in the core."""
