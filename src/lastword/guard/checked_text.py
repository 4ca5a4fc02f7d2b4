"""One growing text under some checks: what they have flagged, and how far they have all got."""

import asyncio
import heapq
from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from lastword.core.events import Detection
from lastword.guard.checks import Check
from lastword.guard.chunkers import Sentences, Whole
from lastword.guard.settings import Action

PLACEHOLDER = "[REDACTED]"
SLICE = 1 << 14


class Flag(NamedTuple):
    """Flags sort the same whichever detector answered first."""

    start: int
    """Where it takes effect. A chunk detector's block takes its whole chunk."""
    end: int
    detector: str
    serial: int
    action: Action
    detection: Detection


class _Chunks:
    def __init__(self, check: Check) -> None:
        detector = check.detector
        self.check = check
        self.chunker = Sentences(detector.max_chunk) if detector.chunker == "sentence" else Whole()
        self.submitted = self.settled = 0
        self.pending: deque[tuple[int, asyncio.Future[list[Detection]] | None]] = deque()

    def submit(self, chunks: list[str]) -> None:
        for chunk in chunks:
            self.submitted += len(chunk)
            self.pending.append(
                (self.submitted, self.check.submit(chunk) if chunk.strip() else None)
            )


class CheckedText:
    def __init__(self, checks: Sequence[Check]) -> None:
        self.length = 0
        self.closed = False
        self.flags: list[Flag] = []
        """A heap."""
        self.edges: list[int] = []
        """A heap of the ends of chunks that have been judged."""
        self._scanners = [(c, c.detector.scanner()) for c in checks if c.detector.scanner]
        self.chunked = [_Chunks(check) for check in checks if check.detector.judge]
        self._serials = count()

    def push(self, text: str) -> None:
        self.length += len(text)
        for check, scanner in self._scanners:
            if detections := scanner.push(text):
                self._flag(check, detections)
        for chunks in self.chunked:
            chunks.submit(chunks.chunker.push(text))

    async def read(self, text: str) -> None:
        """Take a whole text, and leave the event loop time for others."""
        for start in range(0, len(text), SLICE):
            if start:
                await asyncio.sleep(0)
            self.push(text[start : start + SLICE])
        self.close(cut=False)

    def close(self, *, cut: bool) -> None:
        if not self.closed:
            self.closed = True
            for check, scanner in self._scanners:
                self._flag(check, scanner.close(cut=cut))
            for chunks in self.chunked:
                chunks.submit(chunks.chunker.close())

    def settle(self) -> int:
        """Take in the answers that have come. Every flag before the returned position is known."""
        settled = self.length
        for _, scanner in self._scanners:
            settled = min(settled, scanner.settled)
        for chunks in self.chunked:
            while chunks.pending and (not chunks.pending[0][1] or chunks.pending[0][1].done()):
                end, answer = chunks.pending.popleft()
                self._flag(chunks.check, answer.result() if answer else [], (chunks.settled, end))
                chunks.settled = end
                heapq.heappush(self.edges, end)
            settled = min(settled, chunks.settled)
        return settled

    def take(self, before: int) -> list[Flag]:
        """The flags that start before a position, in order."""
        taken = []
        while self.flags and self.flags[0].start < before:
            taken.append(heapq.heappop(self.flags))
        return taken

    def take_all(self) -> list[Flag]:
        self.settle()
        return self.take(self.length + 1)

    def _flag(
        self, check: Check, detections: list[Detection], chunk: tuple[int, int] | None = None
    ) -> None:
        action, base = check.detector.action, chunk[0] if chunk else 0
        for detection in check.kept(detections):
            if detection.start is None or detection.end is None:
                start, end = chunk or (0, self.length)
            else:
                start, end = base + detection.start, base + detection.end
                detection = replace(detection, start=start, end=end)
                if chunk and (
                    action == "block" or start == end
                ):  # An empty span points at nothing.
                    start, end = chunk
            flag = Flag(start, end, check.detector.id, next(self._serials), action, detection)
            heapq.heappush(self.flags, flag)


class Redactor:
    """Replaces flagged stretches. It is given flags, and pieces of text, each in order."""

    def __init__(self) -> None:
        self.used = False
        self._spans: deque[list[int]] = deque()
        self._marked = False

    def add(self, flags: Sequence[Flag]) -> None:
        for flag in flags:
            if flag.action == "report":
                continue
            self.used = True
            if self._spans and flag.start < self._spans[-1][1]:
                self._spans[-1][1] = max(self._spans[-1][1], flag.end)
            else:
                self._spans.append([flag.start, flag.end])

    def apply(self, start: int, text: str) -> str:
        spans, end, at, shown = self._spans, start + len(text), start, []
        while spans and spans[0][0] < end:
            first, last = spans[0]
            if last > at:
                shown += [
                    text[at - start : max(first, at) - start],
                    "" if self._marked else PLACEHOLDER,
                ]
                at, self._marked = min(last, end), True
            if last > end:
                break
            spans.popleft()
            self._marked = False
        return "".join(shown) + text[at - start :] if shown else text
