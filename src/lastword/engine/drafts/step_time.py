"""How long a model's step takes for a number of rows, learnt from the steps that it has run.

A step reads all the weights once, and does some arithmetic for each row. The two overlap in part,
and the hypotenuse fits measured steps well: nearly flat while memory sets the pace, and then in
proportion to the rows.

    seconds = hypot(reading the weights, rows * one row's arithmetic)
"""

import math
from collections.abc import Sequence

from lastword.runners.interface import Segment

_WITHOUT_LOGITS = 0.8
"""What a prompt's row costs, beside one that needs logits."""
_FIRST_GUESS = 8
"""Rows whose arithmetic is taken to cost as much as reading the weights, until steps say more."""
_LEARNING_RATE = 0.25
_LARGEST_ERROR = math.log(2)
"""One stalled step can teach only this much."""


class StepTime:
    def __init__(self) -> None:
        self._is_measured = False
        self._row = 1e-6
        self._weights = _FIRST_GUESS * self._row

    def of(self, rows: float) -> float:
        return math.hypot(self._weights, rows * self._row)

    def prompt_rows(self, decoding: int, stretch: float) -> int:
        """How many rows of a prompt make a step of `decoding` rows take `stretch` times as long."""
        arithmetic = math.sqrt((stretch * self.of(decoding)) ** 2 - self._weights**2)
        return int((arithmetic / self._row - decoding) / _WITHOUT_LOGITS)

    def record(self, segments: Sequence[Segment], seconds: float) -> None:
        """Each term takes as much of the error as it had of the estimate."""
        rows = sum(
            each.wanted + _WITHOUT_LOGITS * (len(each.tokens) - each.wanted) for each in segments
        )
        estimate = self.of(rows)
        if not self._is_measured:
            self._is_measured = True
            self._weights *= seconds / estimate
            self._row *= seconds / estimate
            return
        error = max(-_LARGEST_ERROR, min(math.log(seconds / estimate), _LARGEST_ERROR))
        weights_share = (self._weights / estimate) ** 2
        self._weights *= math.exp(_LEARNING_RATE * error * weights_share)
        self._row *= math.exp(_LEARNING_RATE * error * (1 - weights_share))
