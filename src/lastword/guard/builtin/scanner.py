"""Runs a set of rules over text that arrives in pieces.

The scanner only judges a candidate that no later text can change, and judges it once. That is why
the detections do not depend on how the text was cut. It rests on three promises from the rules:

1. Every value reaches a trigger, and has at most `longest_word` characters, all of them word
   characters, up to the trigger's end. So text with no trigger is settled up to its last word.
2. From then on, `undecided` matches from the candidate's start to the end of the text, for as long
   as more text could change what `candidate`, `locate` or `cut_short` make of it.
3. A rule reads at most `CONTEXT` characters before a candidate.

For example, "Call 415" has a trigger (a digit), and "415" is undecided, so "Call " is settled.
"Call 415-555-2671 ex" is still undecided, since an extension may follow. After "Call 415-555-2671
except on", the number is judged, with "Call " as its context, and only the word "on" is held.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lastword.core.events import Detection
from lastword.guard.builtin.context import CONTEXT
from lastword.guard.detector import found

Span: TypeAlias = tuple[int, int]

START = "(?<![0-9A-Za-z])"
END = "(?![0-9A-Za-z])"

_LONG_HOLD = 256
"""Held text longer than this is read again only once it has grown by an eighth. A private key
that arrives a token at a time therefore costs time in proportion to its length."""


def whole_match(match: re.Match[str]) -> Span | None:
    return match.span()


@dataclass(frozen=True, kw_only=True)
class Rule:
    label: str
    candidate: re.Pattern[str]
    locate: Callable[[re.Match[str]], Span | None] = whole_match
    """Gives the part of a candidate that is a real value, if any is."""
    undecided: str
    """A pattern for the end of a text, from the start of a candidate that may still change."""
    cut_short: re.Pattern[str] | None = None
    """Its group `value` is most of a value, at the end of a text that a stop or limit ended."""


class RuleSet:
    def __init__(
        self,
        kind: str,
        rules: Sequence[Rule],
        *,
        trigger: str,
        word_characters: str,
        longest_word: int,
        longest_undecided: int | None = None,
    ) -> None:
        self.kind = kind
        self.rules = rules
        self.trigger = re.compile(trigger)
        self.up_to_last_word = re.compile(f"(?s).*[^{word_characters}]")
        self.longest_word = longest_word
        self.undecided = re.compile(f"(?:{'|'.join(rule.undecided for rule in rules)})\\Z")
        self.longest_undecided = longest_undecided


class _Hit(NamedTuple):
    candidate_start: int
    start: int
    end: int
    label: str


class RuleScanner:
    """Of values that nest, such as the digits inside an IBAN, only the outer one is reported."""

    def __init__(self, rules: RuleSet) -> None:
        self.settled = 0
        self._rules = rules
        # The text is the unsettled part and some context. It starts at the offset `_base`.
        self._text = ""
        self._base = 0
        # These pieces follow a long hold, and stay unread until `_wait` more characters come.
        self._unread: list[str] = []
        self._wait = 0
        # A rule looks for its next value after its last one.
        self._resume = [0] * len(rules.rules)
        self._last_reported: Span = (0, 0)

    def push(self, text: str) -> list[Detection]:
        if self._wait:
            self._unread.append(text)
            self._wait = max(self._wait - len(text), 0)
            if self._wait:
                return []
            text = "".join(self._unread)
            self._unread.clear()
        rules = self._rules
        text = self._text = self._text + text
        start = self.settled - self._base

        before_word = rules.up_to_last_word.match(text, start)
        hold = before_word.end() if before_word else start
        if len(text) - hold > rules.longest_word:
            hold = len(text) - rules.longest_word

        detections = []
        if hold > start and rules.trigger.search(text, start):
            hold = min(hold, self._first_undecided(start))
            if hold > start:
                detections = self._report(self._hits(hold, cut=False))
            if len(text) - hold > _LONG_HOLD:
                self._wait = (len(text) - hold) // 8

        self.settled = self._base + hold
        if hold > 2 * CONTEXT:
            self._text = text[hold - CONTEXT :]
            self._base += hold - CONTEXT
        return detections

    def close(self, *, cut: bool) -> list[Detection]:
        self._text += "".join(self._unread)
        self._unread.clear()
        detections = []
        if self._rules.trigger.search(self._text, self.settled - self._base):
            detections = self._report(self._hits(len(self._text), cut=cut))
        self.settled = self._base + len(self._text)
        return detections

    def _first_undecided(self, start: int) -> int:
        if longest := self._rules.longest_undecided:
            start = max(start, len(self._text) - longest)
        undecided = self._rules.undecided.search(self._text, start)
        return undecided.start() if undecided else len(self._text)

    def _hits(self, hold: int, *, cut: bool) -> list[_Hit]:
        """Judges the unsettled candidates that start before `hold`. Offsets are into `_text`."""
        text, base, hits = self._text, self._base, []
        for index, rule in enumerate(self._rules.rules):
            resume = position = max(self._resume[index], self.settled) - base
            while (match := rule.candidate.search(text, position)) and match.start() < hold:
                if span := rule.locate(match):
                    hits.append(_Hit(match.start(), *span, rule.label))
                    resume = position = span[1]
                    self._resume[index] = base + resume
                else:
                    position = match.start() + 1
            if cut and rule.cut_short and (match := rule.cut_short.search(text, resume)):
                hits.append(_Hit(match.start(), *match.span("value"), rule.label))
        return hits

    def _report(self, hits: list[_Hit]) -> list[Detection]:
        # Candidates are judged in the order of their starts however the text is cut, so this
        # order decides which of two values is the outer one.
        hits.sort(key=lambda hit: (hit.candidate_start, -hit.end))
        detections = []
        for hit in hits:
            start, end = self._base + hit.start, self._base + hit.end
            last_start, last_end = self._last_reported
            is_nested = last_start <= start and end <= last_end
            if not is_nested:
                self._last_reported = (start, end)
                value = self._text[hit.start : hit.end]
                detections.append(found(hit.label, self._rules.kind, start, end, value))
        return detections
