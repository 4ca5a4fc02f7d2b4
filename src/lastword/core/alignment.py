"""Which tokens gave visible text, and so have a logprob entry."""

from collections import deque

from lastword.core.events import TokenLogprob


class Alignment:
    """Positions count characters of the model's raw text."""

    def __init__(self) -> None:
        self._entries: deque[tuple[int, int, TokenLogprob]] = deque()
        self._gated: deque[tuple[int, int]] = deque()

    def note(self, entry: TokenLogprob, start: int, end: int) -> None:
        self._entries.append((start, end, entry))

    def shown(self, start: int, end: int) -> list[TokenLogprob]:
        """The entries that are due now that this text is out. Earlier ones never will be."""
        due = []
        while self._entries and self._entries[0][0] < end:
            _, entry_end, entry = self._entries.popleft()
            if entry_end > start:
                due.append(entry)
        return due

    def gated(self, start: int, length: int) -> None:
        """Text has gone into the stop gate."""
        self._gated.append((start, length))

    def released(self, count: int) -> list[TokenLogprob]:
        """The gate has let its oldest `count` characters out."""
        due = []
        while count:
            start, length = self._gated.popleft()
            taken = min(count, length)
            if taken < length:
                self._gated.appendleft((start + taken, length - taken))
            due += self.shown(start, start + taken)
            count -= taken
        return due
