"""Index maps and sources that several kinds of layer need. `packing` explains both."""

from collections.abc import Sequence

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.runners.cpu.packing import Source, padded_range, shifted


def repeated(part: Array, count: int, stride: int) -> Array:
    """The map of `count` parts that start `stride` apart in the checkpoint, given that of one."""
    return np.concatenate([shifted(part, index * stride) for index in range(count)])


def padded_parts(count: int, size: int) -> Array:
    """The map of `count` heads or other parts, each padded by itself."""
    return repeated(padded_range(size), count, size)


def projections(
    module: str, names: Sequence[str], heights: Sequence[int], maps: Sequence[Array]
) -> list[Source]:
    """A source for each projection, whether the checkpoint has a tensor for each or one for all."""
    if len(names) == 1:
        return [
            Source(f"{module}.{names[0]}.weight", sum(heights), shifted(rows, sum(heights[:index])))
            for index, rows in enumerate(maps)
        ]
    return [
        Source(f"{module}.{name}.weight", height, rows)
        for name, height, rows in zip(names, heights, maps, strict=True)
    ]
