"""Guessing the next tokens from where the last few appeared before.

A guess only adds a row to a step. The token at each position is still drawn from that position's
own logits with its own key, so guessing cannot change a reply.
"""

from collections.abc import Sequence
from itertools import count, pairwise

_LONGEST = 8
"""Matches of this length or more are judged alike."""
_PRIOR = (0.0, 0.0, 0.25, 0.4, 0.55, 0.65, 0.7, 0.75, 0.85)
"""The chance that a match of each length goes on, before a sequence has shown its own habits."""
_LEARNING = 0.12
MAX_DRAFT = 16

Index = dict[tuple[int, ...], int]


def index_of(tokens: Sequence[int]) -> Index:
    """For each pair and triple of tokens, the position after its latest appearance."""
    head = tokens[:-1]
    index: Index = dict(zip(pairwise(head), count(2)))
    index.update(zip(zip(head, head[1:], head[2:], strict=False), count(3)))
    return index


class Drafter:
    def __init__(self, tokens: list[int], prompt_index: Index) -> None:
        """`tokens` is the sequence's own list, which starts as the prompt and grows."""
        self._tokens = tokens
        self._prompt_index = prompt_index
        self._index: Index = {}
        self._odds = list(_PRIOR)
        self._source = self._length = 0

    def note(self) -> None:
        """Learn from the token just added, whether or not it was drafted."""
        tokens = self._tokens
        triple, pair = tuple(tokens[-3:]), tuple(tokens[-2:])
        if self._length:
            hit = tokens[self._source] == tokens[-1]
            self._odds[self._length] += _LEARNING * (hit - self._odds[self._length])
            self._source += 1
            self._length = min(self._length + 1, _LONGEST) if hit else 0
        if not self._length:
            for gram in (triple, pair):
                if source := self._index.get(gram) or self._prompt_index.get(gram):
                    self._source, self._length = source, len(gram)
                    break
        self._index[triple] = self._index[pair] = len(tokens)

    def draft(self, least_chance: float, room: int) -> list[int]:
        """The guesses that each have at least this chance of being used."""
        chance, size = 1.0, 0
        while self._length and size < min(room, MAX_DRAFT):
            chance *= self._odds[min(self._length + size, _LONGEST)]
            if chance < least_chance:
                break
            size += 1
        return self._tokens[self._source : self._source + size]


class Price:
    """What one more row costs, as a share of the time that a step spends on each sequence."""

    def __init__(self) -> None:
        self._row_seconds = self._step_seconds = 0.0

    def record(self, seconds: float, rows: int, sequences: int, *, reading: bool) -> None:
        if rows >= 24:  # Enough that arithmetic, not memory, sets the pace.
            self._row_seconds = _blend(self._row_seconds, seconds / rows)
        if not reading:
            self._step_seconds = _blend(self._step_seconds, seconds / sequences)

    @property
    def of_a_row(self) -> float:
        if not (self._row_seconds and self._step_seconds):
            return 0.4
        # A drafted row also needs logits, which a prompt's rows do not.
        return max(0.15, 1.5 * self._row_seconds / self._step_seconds)


def _blend(average: float, sample: float) -> float:
    return average + 0.2 * (sample - average) if average else sample
