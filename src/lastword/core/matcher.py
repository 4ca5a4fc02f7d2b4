"""The hold-back matcher: where, in text that is still arriving, does one of some strings start?"""

import re
from collections.abc import Sequence


class Matcher:
    """Finds the match that starts first; on a tie, the one listed first.

    It keeps no state. A caller holds the text from the returned position on, and asks again when
    more has come. So each position is ruled out only once.
    """

    def __init__(self, needles: Sequence[str]) -> None:
        self._by_initial: dict[str, list[str]] = {}
        for needle in filter(None, needles):
            self._by_initial.setdefault(needle[0], []).append(needle)
        initials = "".join(map(re.escape, self._by_initial))
        self._initials = re.compile(f"[{initials}]" if initials else r"(?!)")

    def find(
        self, text: str, start: int = 0, *, final: bool = False, floor: int = 0
    ) -> tuple[int, str | None]:
        """The position and needle of a match that nothing to come can beat.

        Failing that, the position from which text must be held, and None. `final` says that no more
        will come. Matches that end at or before `floor` do not count.
        """
        size = len(text)
        while initial := self._initials.search(text, start):
            at = initial.start()
            for needle in self._by_initial[text[at]]:
                end = at + len(needle)
                if end <= size:
                    if end > floor and text.startswith(needle, at):
                        return at, needle
                elif not final and needle.startswith(text[at:]):
                    return at, None
            start = at + 1
        return size, None
