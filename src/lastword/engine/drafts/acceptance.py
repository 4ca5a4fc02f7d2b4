"""How often a draft model's tokens are accepted, learnt as it runs."""

_LEVELS = 8
_FIRST_MEAN = 0.65
_LEARNING_RATE = 0.03
_FORGETTING_RATE = 0.002


class Acceptance:
    """A token's *confidence* is the probability that the draft model gave it."""

    def __init__(self) -> None:
        self.mean = _FIRST_MEAN
        self._by_level = [0.3 + 0.65 * level / (_LEVELS - 1) for level in range(_LEVELS)]

    def at(self, confidence: float) -> float:
        return self._by_level[_level(confidence)]

    def record(self, confidence: float, *, accepted: bool) -> None:
        self._by_level[_level(confidence)] += _LEARNING_RATE * (accepted - self.at(confidence))
        self.mean += _LEARNING_RATE * (accepted - self.mean)

    def forget_a_little(self) -> None:
        """Nothing is learnt while nothing is drafted, so a bad spell must wear off by itself."""
        self.mean += _FORGETTING_RATE * max(0.0, _FIRST_MEAN - self.mean)


def _level(confidence: float) -> int:
    """The lowest is also that of NaN."""
    return min(int(confidence * _LEVELS), _LEVELS - 1) if confidence > 0 else 0
