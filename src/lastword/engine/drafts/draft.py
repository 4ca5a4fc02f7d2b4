"""Draft tokens with their chances, and how many of them are worth a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lastword.engine.drafts.step_time import StepTime

MAX_DRAFT = 16
LOWEST_CHANCE = 0.15


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    """For each token, the chance that it and all before it are accepted. So they never rise."""

    @property
    def chance(self) -> float:
        """That of the whole draft."""
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, acceptance: float) -> None:
        self.chances.append(self.chance * acceptance)
        self.tokens.append(token)


class Sizes(NamedTuple):
    counts: list[int]
    """How many tokens of each draft to run."""
    tokens: float
    """How many the step is then expected to yield. A prompt's row counts as one."""
    seconds: float


class Room(NamedTuple):
    """The step that drafts would join."""

    rows: int
    """Those that it runs in any case."""
    spare_rows: int
    time: StepTime

    def size(self, chances: Sequence[Sequence[float]], spent: float = 0.0) -> Sizes:
        """Take the likeliest tokens, for as long as each raises the step's tokens a second.

        So a step that is bound by arithmetic, as under load, gets none. `spent` is the time that
        drafting has taken.
        """
        counts = [0] * len(chances)
        rows, tokens, seconds = self.rows, float(self.rows), spent + self.time.of(self.rows)
        candidates = [(chance, owner) for owner, each in enumerate(chances) for chance in each]
        for chance, owner in sorted(candidates, reverse=True)[: self.spare_rows]:
            longer = spent + self.time.of(rows + 1)
            if (tokens + chance) * seconds < tokens * longer:
                break
            counts[owner] += 1
            rows, tokens, seconds = rows + 1, tokens + chance, longer
        return Sizes(counts, tokens, seconds)
