"""The hold-back matcher: where, in text that is still arriving, does one of some strings start?"""

import re
from collections.abc import Sequence


class Matcher:
    """Finds the match that starts first; on a tie, the one listed first.

    It keeps no state. A caller holds the text from the returned position on, and asks again when
    more has come. So each position is ruled out only once.
    """

    def __init__(self, needles: Sequence[str], where: str = "") -> None:
        """`where` is a lookaround that must hold at a match's start."""
        needles = list(filter(None, needles))
        self._width = min([3, *map(len, needles)])
        self._by_head: dict[str, list[str]] = {}
        for needle in needles:  # Also under each shorter head, for the last characters of a text.
            for size in range(1, self._width + 1):
                self._by_head.setdefault(needle[:size], []).append(needle)
        initials = "".join(re.escape(head) for head in self._by_head if len(head) == 1)
        self._starts = re.compile(
            f"(?=[{initials}])(?:{where})" if where else f"[{initials}]" if initials else "(?!)"
        )
        self.may_start = self._starts.search
        """Gives None for a text in which no match can start."""

    def find(
        self, text: str, start: int = 0, *, final: bool = False, floor: int = 0
    ) -> tuple[int, str | None]:
        """The position and needle of a match that nothing to come can beat.

        Failing that, the position from which text must be held, and None. `final` says that no more
        will come. Matches that end at or before `floor` do not count.
        """
        size = len(text)
        while start < size and (initial := self._starts.search(text, start)):
            at = initial.start()
            for needle in self._by_head.get(text[at : at + self._width], ()):
                end = at + len(needle)
                if end <= size:
                    if end > floor and text.startswith(needle, at):
                        return at, needle
                elif not final and needle.startswith(text[at:]):
                    return at, None
            start = at + 1
        return size, None
