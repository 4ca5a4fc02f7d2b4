"""Token healing: continuing a message as if it had never been broken off.

"The capital is " ends with a token for the space alone, which a model has hardly ever seen before a
word: it expects " Paris" as one token. So the last tokens are taken off the prompt, and the model
may only write them again, or write one token that starts with all that is left of them. Tokens
that are written again still count as prompt, and only the new bytes of a longer token are shown.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

import numpy as np

from lastword.core.token_turn import Vocabulary

_MOST_TOKENS = 8


class PrefixIndex:
    """Finds the ordinary tokens that start with some bytes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.pieces = pieces = vocabulary.pieces
        self._reserved = {*vocabulary.special, *vocabulary.markers}
        ordinary = (token for token in range(len(pieces)) if token not in self._reserved)
        self._sorted = np.array(sorted(ordinary, key=pieces.__getitem__), np.int32)

    def extensions(self, start: bytes) -> "np.ndarray[tuple[int], np.dtype[np.int32]]":
        """The tokens that start with these bytes, and are longer."""
        low = bisect_left(self._sorted, start + b"\x00", key=self.pieces.__getitem__)
        high = bisect_left(self._sorted, start + b"\xff" * 4, key=self.pieces.__getitem__)
        return self._sorted[low:high]

    def loose_end(self, prompt: Sequence[int]) -> list[int]:
        """The longest run of last tokens that one longer token could stand for."""
        end: list[int] = []
        text = b""
        for count in range(1, min(_MOST_TOKENS + 1, len(prompt))):
            if prompt[-count] in self._reserved:
                break
            text = self.pieces[prompt[-count]] + text
            if len(self.extensions(text)):
                end = list(prompt[-count:])
        return end


class Healing:
    """One choice's progress through the tokens that were taken off its prompt."""

    def __init__(self, index: PrefixIndex, loose_end: Sequence[int]) -> None:
        self._index = index
        self._left = deque(loose_end)

    @property
    def is_done(self) -> bool:
        return not self._left

    def mask(self) -> bytes:
        allowed = np.zeros(-(-len(self._index.pieces) // 32) * 32, np.bool_)
        allowed[self._index.extensions(self._text())] = True
        allowed[self._left[0]] = True
        return np.packbits(allowed, bitorder="little").tobytes()

    def take(self, token: int) -> int | None:
        """None if the token is the prompt's own. Otherwise, how many of its bytes the prompt holds."""
        if token == self._left[0]:
            self._left.popleft()
            return None
        overlap = len(self._text())
        self._left.clear()
        return overlap

    def _text(self) -> bytes:
        return b"".join(self._index.pieces[token] for token in self._left)
