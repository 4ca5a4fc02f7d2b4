"""One growing text under some checks: what they have flagged, and how far they have all got.

Checks read the text's decoded view, and some its literal view too. Every position that comes out of
here counts in the text as it was written.
"""

import asyncio
import heapq
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from lastword.core.events import Detection
from lastword.guard.checks import Check
from lastword.guard.decoding import Decoder, View
from lastword.guard.readers import Finding, Reader, reader_for
from lastword.guard.settings import Action

SLICE = 1 << 14
"""Characters that are scanned before the event loop gets a turn."""


class Flag(NamedTuple):
    """A detection, and the stretch on which it acts. Flags sort the same whichever came first."""

    start: int
    end: int
    detector: str
    serial: int
    action: Action
    detection: Detection


class _Reading(NamedTuple):
    check: Check
    view: View
    reader: Reader


class CheckedText:
    def __init__(self, checks: Sequence[Check], *, is_json: bool = False) -> None:
        self.length = 0
        self.closed = False
        self.is_chunked = any(check.detector.judge for check in checks)
        self.edges: list[int] = []
        """A heap of the ends of chunks that have been judged."""
        composes = any(not check.detector.folds_accents for check in checks)
        self._decoder = Decoder(is_json=is_json, composes=composes)
        self._decoded = [_Reading(each, self._decoder.decoded, reader_for(each)) for each in checks]
        self._literal: list[_Reading] = []
        self._awaiting_literal = [each for each in checks if each.detector.reads_literally]
        self._literal_so_far: list[str] = []
        self._pieces: list[str] = []
        self._piece_ends: list[int] = []
        self._flags: list[Flag] = []
        """A heap."""
        self._seen: set[tuple[object, ...]] = set()
        self._serials = count()

    @property
    def has_flags(self) -> bool:
        return bool(self._flags)

    def push(self, text: str) -> None:
        self.length += len(text)
        self._pieces.append(text)
        self._piece_ends.append(self.length)
        self._feed(*self._decoder.push(text))

    def close(self, *, cut: bool) -> None:
        """`cut` says that a stop or the limit ended the text."""
        if not self.closed:
            self.closed = True
            self._feed(*self._decoder.push("", final=True))
            for reading in (*self._decoded, *self._literal):
                reading.reader.close(cut=cut)

    async def read(self, text: str) -> None:
        """Take a whole text, and leave the event loop time for others."""
        if len(text) > SLICE:  # Catching up later would have to be done all at once.
            self._start_literal_readers()
        for start in range(0, len(text), SLICE):
            if start:
                await asyncio.sleep(0)
            self.push(text[start : start + SLICE])
        self.close(cut=False)

    def settle(self) -> int:
        """Take in the answers that have come. Every flag before the returned position is known."""
        settled = self.length
        for check, view, reader in (*self._decoded, *self._literal):
            for finding in reader.collect():
                self._flag(check, view, finding)
            if self.is_chunked:
                for edge in reader.take_edges():
                    heapq.heappush(self.edges, view.start(edge))
            settled = min(settled, view.start(reader.settled))
        return settled

    def take(self, before: int) -> list[Flag]:
        """The flags that start before a position, in order."""
        taken = []
        while self._flags and self._flags[0].start < before:
            taken.append(heapq.heappop(self._flags))
        return taken

    def take_all(self) -> list[Flag]:
        self.settle()
        return self.take(self.length + 1)

    def put_back(self, flags: Sequence[Flag]) -> None:
        for flag in flags:
            heapq.heappush(self._flags, flag)

    def _feed(self, literal: str, decoded: str) -> None:
        if decoded:
            for reading in self._decoded:
                reading.reader.push(decoded)
        if self._awaiting_literal:
            # While the two views are the same, one reader serves for both.
            self._literal_so_far.append(literal)
            if self._decoder.views_differ:
                self._start_literal_readers()
        elif literal:
            for reading in self._literal:
                reading.reader.push(literal)

    def _start_literal_readers(self) -> None:
        for check in self._awaiting_literal:
            self._literal.append(_Reading(check, self._decoder.literal, reader_for(check)))
            self._literal[-1].reader.push("".join(self._literal_so_far))
        self._awaiting_literal, self._literal_so_far = [], []

    def _flag(self, check: Check, view: View, finding: Finding) -> None:
        detection, detector = finding.detection, check.detector
        if detection.start is not None and detection.end is not None:
            start = view.start(detection.start)
            end = max(start, view.end(detection.end))
            detection = replace(detection, start=start, end=end, text=self._written(start, end))
        if detector.reads_literally:
            identity = detector.id, detection.start, detection.end
            if identity in self._seen:  # The other view has found it.
                return
            self._seen.add(identity)
        stretch = view.start(finding.start), view.end(finding.end)
        flag = Flag(*stretch, detector.id, next(self._serials), detector.action, detection)
        heapq.heappush(self._flags, flag)

    def _written(self, start: int, end: int) -> str:
        first = bisect_right(self._piece_ends, start)
        last = bisect_right(self._piece_ends, end - 1)
        base = self._piece_ends[first - 1] if first else 0
        return "".join(self._pieces[first : last + 1])[start - base : end - base]
