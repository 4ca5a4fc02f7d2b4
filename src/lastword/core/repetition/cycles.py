"""The cycle that a growing text ends in, found a block at a time.

The numbers that label a list's items are masked first, so `32. Red` and `33. Red` are one cycle.
Any other number is left as it is. So rows, records and test cases, which differ in their numbers,
are no cycle.

At most one period is followed. While each new block equals the text one period before it, the run
grows. When a block does not, the new period is the distance to that block's last occurrence, if it
has one. A wrong guess fails within one turn of the true cycle, and the true period never fails.
Only one longest cycle of text is kept, so a block takes the same time however long the text is.
"""

import re
from typing import NamedTuple

COUNTER = "\0"
"""Stands for the number of a list's item."""
_LABEL = re.compile(
    r"""
    ( (?:\n|\\n) [ \t#*>-]{0,12} )          # A line's start, also inside a JSON string.
    (?: \d{1,6} (?=[.)][ *])                # 32. or 32)
      | ([A-Z][A-Za-z]{0,15}[ ]?) \d{1,6} (?=[.:][ *])  # Step 32: or Q32.
    )
    """,
    re.VERBOSE,
)
_LONGEST_LABEL = 40


class Run(NamedTuple):
    cycle: str
    length: int
    """Its characters, from the start of the first cycle. This may fall short, but is never over."""


class CycleFinder:
    def __init__(self, longest_cycle: int) -> None:
        self._longest_cycle = longest_cycle
        self._unmasked = ""
        """The start of a line, which may yet become a label."""
        self._window = ""
        self._run: Run | None = None

    def add(self, text: str) -> Run | None:
        """The run that the text now ends in. While a run lasts, its `cycle` stays the same."""
        if not (block := self._masked(text)):
            return self._run
        start = len(self._window)
        window, run = self._window + block, self._run
        self._window = window[-self._longest_cycle :]
        if run and window.startswith(block, start - len(run.cycle)):
            self._run = Run(run.cycle, run.length + len(block))
        elif (earlier := window.rfind(block, 0, -1)) >= 0:
            self._run = Run(window[earlier:start], len(window) - earlier)
        else:
            self._run = None
        return self._run

    def _masked(self, text: str) -> str:
        text = self._unmasked + text
        near_end = max(0, len(text) - _LONGEST_LABEL)
        line_start = max(text.rfind("\n", near_end), text.rfind("\\n", near_end))
        settled = line_start if line_start >= 0 else len(text.removesuffix("\\"))
        self._unmasked = text[settled:]
        return _LABEL.sub(rf"\1\2{COUNTER}", text[:settled])
