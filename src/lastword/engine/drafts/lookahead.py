"""Drawing from a draft model's logits as a sequence would draw from its own."""

from llguidance import LLMatcher

from lastword.engine.sampling import Chooser
from lastword.runners.interface import Logits


class Lookahead:
    """Each position has the key that the real draw will have, so like logits give like tokens.

    Nothing here changes the sequence: the matcher is a copy, and the chooser is only read.
    """

    def __init__(self, chooser: Chooser, banned: set[int], matcher: LLMatcher | None) -> None:
        self._chooser = chooser
        self._banned = banned
        self._matcher = matcher

    def choose(self, logits: Logits, row: int, ahead: int) -> int | None:
        """The token that comes `ahead` positions after the sequence's next one."""
        token = logits.draw(self._chooser.draw(row, self._banned, ahead=ahead))
        if token is None or not self._matcher or self._matcher.validate_tokens([token]):
            return token
        mask = self._matcher.compute_bitmask()
        return logits.draw(self._chooser.draw(row, self._banned, 1, mask, ahead=ahead))

    def forced_after(self, token: int) -> list[int]:
        """Take a chosen token, and then those that the grammar leaves no choice about."""
        if not self._matcher:
            return []
        self._matcher.consume_token(token)
        forced = self._matcher.compute_ff_tokens()
        self._matcher.consume_tokens(forced)
        if self._matcher.is_stopped():
            self._matcher = None
        return forced
