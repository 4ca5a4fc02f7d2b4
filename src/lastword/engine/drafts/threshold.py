"""How likely a draft token must be to be worth its row, going by how long steps take."""

_UNMEASURED = 0.4
_LOWEST = 0.15
_COMPUTE_BOUND_ROWS = 24
"""With this many rows, arithmetic and not memory sets the pace of a step."""
_LOGITS_FACTOR = 1.5
"""A drafted row also needs logits, which a prompt's rows do not."""


class DraftThreshold:
    """A draft pays if its chance of saving a step is above its row's share of a step's time."""

    def __init__(self) -> None:
        self._seconds_per_row = 0.0
        self._seconds_per_decode = 0.0

    def record(self, seconds: float, rows: int, sequences: int, *, has_prefill: bool) -> None:
        if rows >= _COMPUTE_BOUND_ROWS:
            self._seconds_per_row = _moving_average(self._seconds_per_row, seconds / rows)
        if not has_prefill:
            self._seconds_per_decode = _moving_average(
                self._seconds_per_decode, seconds / sequences
            )

    @property
    def value(self) -> float:
        if not (self._seconds_per_row and self._seconds_per_decode):
            return _UNMEASURED
        return max(_LOWEST, _LOGITS_FACTOR * self._seconds_per_row / self._seconds_per_decode)


def _moving_average(average: float, sample: float) -> float:
    return average + 0.2 * (sample - average) if average else sample
