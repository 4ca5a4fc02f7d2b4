"""Deciding that a reply is in a loop.

Text is judged in blocks of a fixed size, counted from its start, and a loop is only ever found at a
block's end. So where it is found does not depend on how the text was cut into pieces, and most
pieces cost only an append.
"""

from lastword.core.repetition.cycles import COUNTER, CycleFinder, Run
from lastword.core.repetition.expectations import Expectations
from lastword.core.repetition.settings import Rule, rule_of
from lastword.core.request import Request

_LARGEST_BLOCK = 256
_LONG_LIST = 128
_MOSTLY = 0.75
_SPARE_REPEATS = 2
_SPARE_SHARE = 1.25
"""Models count badly, so a run may pass what was expected by a quarter, and by two more."""


def loop_rule(request: Request) -> Rule | None:
    generation = request.generation
    return None if generation.ignore_eos else rule_of(generation.repetition_detection)


def _patience(run: Run) -> float:
    """How long a run of this kind must be, as a multiple of the rule's length."""
    is_long_numbers = sum(map(str.isdecimal, run.cycle)) > _MOSTLY * len(run.cycle)
    if is_long_numbers:  # Each digit usually takes a whole token.
        return 1 / 3
    items = run.cycle.count(COUNTER) * run.length / len(run.cycle)
    # A model often ends a list by itself at a round number, such as 50 or 100.
    return 2 if 0 < items < _LONG_LIST else 1


class LoopDetector:
    def __init__(self, rule: Rule, expectations: Expectations) -> None:
        self._rule = rule
        self._expectations = expectations
        self._finder = CycleFinder(rule.max_cycle_characters)
        self._block_size = self._room = min(_LARGEST_BLOCK, rule.min_characters // 4)
        self._pieces: list[str] = []
        self._expected = "", 0
        """The last cycle that was looked up in the request, and its expected repeats."""

    @classmethod
    def of(cls, request: Request, choice: int) -> "LoopDetector | None":
        rule = loop_rule(request)
        return cls(rule, Expectations(request, choice)) if rule else None

    def push(self, text: str, armed: bool) -> int | None:
        """How much of this text it takes to show a loop, or None if it shows none.

        After a loop, the rest of the text is not read, and the next push starts afresh. A run goes
        on growing while the detector is not `armed`, but is not reported.
        """
        if len(text) < self._room:
            self._pieces.append(text)
            self._room -= len(text)
            return None
        start = 0
        for end in range(self._room, len(text) + 1, self._block_size):
            run = self._finder.add("".join(self._pieces) + text[start:end])
            self._pieces, self._room, start = [], self._block_size, end
            if run and armed and self._is_loop(run):
                self._finder = CycleFinder(self._rule.max_cycle_characters)
                return end
        return self.push(text[start:], armed)

    def _is_loop(self, run: Run) -> bool:
        rule, cycle = self._rule, run.cycle
        repeats = run.length / len(cycle)
        if repeats < rule.min_repeats or run.length < rule.min_characters * _patience(run):
            return False
        is_only_counting = COUNTER in cycle and not any(map(str.isalpha, cycle))
        if is_only_counting:
            return False
        if not rule.spares_expected:
            return True
        if self._expected[0] != cycle:
            self._expected = cycle, self._expectations.repeats(cycle)
        return repeats >= self._expected[1] * _SPARE_SHARE + _SPARE_REPEATS
