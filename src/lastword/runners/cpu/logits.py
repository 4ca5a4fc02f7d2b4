"""Logits in host memory, sampled by the kernels."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lastword.runners.cpu.layout import GROUP
from lastword.runners.cpu.native import Kernels
from lastword.runners.interface import LOWEST_LOGPROB, Adjustment, Draw, Scores


class HostLogits:
    """Implements `Logits` over `rows`, whose width is a multiple of `GROUP` and padded with -inf."""

    def __init__(self, kernels: Kernels, rows: NDArray[np.float32]) -> None:
        self.rows = rows
        self._kernels = kernels
        self._size = rows.shape[1]
        # The first row takes a copy of the logits to adjust. The kernels use the other two.
        self._work = np.empty((3, self._size), np.float32)
        self._rows_address = rows.ctypes.data
        self._copy_address = self._work[0].ctypes.data
        self._scratch_address = self._work[1].ctypes.data

    def prefetch_draws(self, draws: Iterable[Draw]) -> None:
        """The step has already finished, and on the host draws are no cheaper together."""

    def draw(self, draw: Draw) -> int | None:
        row, sampler, key, adjustment, mask = draw
        address = self._rows_address + row * self._size * 4
        if adjustment or mask:
            self._work[0] = self.rows[row]
            address = self._copy_address
        if adjustment:
            _adjust(self._work[0], adjustment)
        if mask:
            self._kernels.restrict(address, self._size, mask.ljust(self._size // GROUP * 4, b"\0"))
        temperature, top_k = sampler.temperature, min(sampler.top_k, self._size)
        token = self._kernels.draw(
            address,
            self._size,
            temperature,
            top_k,
            sampler.top_p,
            sampler.min_p,
            key,
            self._scratch_address,
        )
        return None if token < 0 else token

    def scores(self, row: int, token: int, top: int) -> Scores:
        top = min(top, self._size)
        address = self._rows_address + row * self._size * 4
        log_sum_exp = self._kernels.rank(address, self._size, top, self._scratch_address)
        best = self._work[1, :top].view(np.int32).tolist()
        logprobs = self.rows[row, [token, *best]] - log_sum_exp
        logprob, *top_logprobs = np.clip(logprobs, LOWEST_LOGPROB, 0).tolist()
        ranked = sorted(zip(best, top_logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
        return Scores(logprob, ranked)


def _adjust(logits: NDArray[np.float32], adjustment: Adjustment) -> None:
    if len(adjustment.repeated):
        tokens = np.asarray(adjustment.repeated)
        seen = logits[tokens]
        logits[tokens] = np.where(seen > 0, seen / adjustment.penalty, seen * adjustment.penalty)
    if added := adjustment.added:
        logits[np.fromiter(added, np.int64)] += np.fromiter(added.values(), np.float32)
