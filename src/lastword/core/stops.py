"""Stop sequences, cut to the character."""

from collections.abc import Sequence, Set
from functools import lru_cache

from lastword.core.matcher import Matcher

_matcher_for = lru_cache(16)(Matcher)
"""A request can have thousands of choices, all with the same stops."""


class StopGate:
    """Lets text through up to the first stop sequence, however the text is cut into pieces.

    >>> gate = StopGate(["END"])
    >>> gate.push("the E"), gate.push("ND."), gate.matched
    ('the ', '', 'END')
    """

    def __init__(
        self, stops: str | Sequence[str], *, include_stop: bool | Set[str] = False
    ) -> None:
        """`include_stop` keeps the matched stop in the text: whichever it is, or only those given."""
        self.matched: str | None = None
        """The stop that ended the text. Once it is set, nothing more comes through."""
        self._matcher = _matcher_for((stops,) if isinstance(stops, str) else tuple(stops))
        self._include_stop = include_stop
        self._held = ""
        self._floor = 0

    def push(self, text: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. A stop completed while not `armed` is plain text."""
        if not self._held and self.matched is None and not self._matcher.may_start(text):
            return text
        self._held += text
        if not armed:
            self._floor = len(self._held)
        return self._release(final=False)

    def flush(self) -> str:
        """The rest, at the end of the text. A stop that was waiting on a longer rival wins here."""
        return self._release(final=True)

    def _release(self, *, final: bool) -> str:
        held, self._held = self._held, ""
        if self.matched is not None:
            return ""
        at, self.matched = self._matcher.find(held, final=final, floor=self._floor)
        if self.matched is not None:
            kept = self._include_stop
            is_kept = kept if isinstance(kept, bool) else self.matched in kept
            return held[:at] + self.matched if is_kept else held[:at]
        self._held, self._floor = held[at:], max(0, self._floor - at)
        return held[:at]
