"""The operations that treat every row alike: norms, projections and MLPs."""

from lastword.runners.cpu.kernels.language import floats, task
from lastword.runners.cpu.kernels.norms import inverse_rms
from lastword.runners.cpu.kernels.panels import expand_panel, project_panel
from lastword.runners.cpu.kernels.products import quantize_many
from lastword.runners.cpu.kernels.vectors import fma, load, splat, store, times_sigmoid
from lastword.runners.cpu.layout import GROUP, LANES
from lastword.runners.cpu.operations import (
    AddNormalized,
    Expand,
    Normalize,
    Project,
    Scale,
    SoftCap,
)
from lastword.runners.cpu.pointers import BytePointer


@task
def normalize(op: Normalize, row: int, rows: int, scratch: BytePointer) -> None:
    size, gains = op.norm.size, op.norm.gains
    source, target = op.source + row * size, op.target + row * (size // GROUP)
    if gains:
        factor, normed = inverse_rms(source, op.norm), floats(scratch)
        for i in range(0, size, LANES):
            store(normed, i, load(source, i) * factor * load(gains, i))
        source = normed
    quantize_many(target, 1, source, GROUP, size // GROUP)


@task
def add_normalized(op: AddNormalized, row: int, rows: int, scratch: BytePointer) -> None:
    source, target = op.source + row * op.norm.size, op.target + row * op.norm.size
    factor = inverse_rms(source, op.norm)
    for i in range(0, op.norm.size, LANES):
        before = load(target, i) if op.add else splat(0.0)
        store(target, i, fma(load(source, i) * factor, load(op.norm.gains, i), before))


@task
def scale(op: Scale, row: int, rows: int, scratch: BytePointer) -> None:
    for i in range(row * op.size, (row + 1) * op.size, LANES):
        store(op.target, i, load(op.target, i) * op.factor[0])


@task
def soft_cap(op: SoftCap, row: int, rows: int, scratch: BytePointer) -> None:
    """tanh(x) is 2 * sigmoid(2 * x) - 1."""
    for i in range(row * op.size, (row + 1) * op.size, LANES):
        doubled = load(op.target, i) * (2 / op.cap)
        store(op.target, i, times_sigmoid(splat(2 * op.cap), doubled) - op.cap)


@task
def project(op: Project, index: int, rows: int, scratch: BytePointer) -> None:
    project_panel(op, 0, index, 0, rows)


@task
def expand(op: Expand, index: int, rows: int, scratch: BytePointer) -> None:
    expand_panel(op, 0, index, 0, rows, scratch)
