"""What every kind of normalisation needs."""

import math

from lastword.runners.cpu.kernels.language import kernel
from lastword.runners.cpu.kernels.vectors import fma, load, splat, total
from lastword.runners.cpu.layout import GROUP, LANES
from lastword.runners.cpu.operations import Norm
from lastword.runners.cpu.pointers import FloatPointer


@kernel
def dot(x: FloatPointer, y: FloatPointer, size: int) -> float:
    low = high = splat(0.0)
    for i in range(0, size, GROUP):
        low = fma(load(x, i), load(y, i), low)
        high = fma(load(x, i + LANES), load(y, i + LANES), high)
    return total(low + high)


@kernel
def inverse_rms(source: FloatPointer, norm: Norm) -> float:
    return 1.0 / math.sqrt(dot(source, source, norm.size) / norm.unpadded_size + norm.epsilon)
