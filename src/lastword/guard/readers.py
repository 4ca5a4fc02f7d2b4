"""One check reading one view of a growing text. Positions here count within that view.

A chunk detector never sees two chunks together, so a value that lies across their edge would be
missed. So the text around an edge, its *seam*, is judged too, and counts for what crosses the edge:

    ...mail ada@exam|ple.org today...       The chunks hold nothing, but the seam holds an address.

A seam can reach back into the chunk before it, so that chunk is not settled until the seam is.
"""

import asyncio
from collections import deque
from typing import NamedTuple, Protocol, TypeAlias

from lastword.core.events import Detection
from lastword.guard.checks import Check
from lastword.guard.chunkers import Chunk, Sentences, Whole
from lastword.guard.detector import Scanner, moved

_SENTENCE_SEAM = 80
"""Characters on each side of an edge between sentences."""

_Answer: TypeAlias = "asyncio.Future[list[Detection]]"


class Finding(NamedTuple):
    start: int
    """Where it takes effect. A chunk detector's block or verdict takes its whole chunk."""
    end: int
    detection: Detection


class Reader(Protocol):
    @property
    def settled(self) -> int:
        """After `collect`: every finding that starts before this has been returned."""

    def push(self, text: str) -> None: ...

    def close(self, *, cut: bool) -> None: ...

    def collect(self) -> list[Finding]: ...

    def take_edges(self) -> list[int]:
        """The ends of the chunks that have been settled since the last call."""


def reader_for(check: Check) -> Reader:
    scanner = check.detector.scanner
    return _ScannerReader(check, scanner()) if scanner else _ChunkReader(check)


class _ScannerReader:
    def __init__(self, check: Check, scanner: Scanner) -> None:
        self._check = check
        self._scanner = scanner
        self._found: list[Detection] = []

    @property
    def settled(self) -> int:
        return self._scanner.settled

    def push(self, text: str) -> None:
        self._found += self._scanner.push(text)

    def close(self, *, cut: bool) -> None:
        self._found += self._scanner.close(cut=cut)

    def collect(self) -> list[Finding]:
        if not self._found:
            return []
        found, self._found = self._check.kept(self._found), []
        return [Finding(each.start or 0, each.end or 0, each) for each in found]

    def take_edges(self) -> list[int]:
        return []


class _Seam(NamedTuple):
    start: int
    end: int
    is_forced: bool
    answer: _Answer


class _Submitted(NamedTuple):
    start: int
    end: int
    answer: "_Answer | None"
    """None for a blank chunk."""
    seam: _Seam | None
    """That at its start."""
    next_reach: int
    """How far back from its end the next seam will start."""

    @property
    def is_answered(self) -> bool:
        return (not self.answer or self.answer.done()) and (
            not self.seam or self.seam.answer.done()
        )


class _ChunkReader:
    def __init__(self, check: Check) -> None:
        detector = check.detector
        self.settled = 0
        self._check = check
        self._chunker = Sentences(detector.max_chunk) if detector.chunker == "sentence" else Whole()
        self._forced_reach = detector.max_chunk // 2
        # A seam between sentences delays each of them, which only a detector that hides is worth.
        has_sentence_seams = check.hides and detector.finds_spans
        self._sentence_reach = min(_SENTENCE_SEAM, self._forced_reach) if has_sentence_seams else 0
        self._length = 0
        self._before = ""
        """The end of the text that has been submitted, as far as the next seam reaches."""
        self._last_was_forced = False
        self._is_closed = False
        self._submitted: deque[_Submitted] = deque()
        self._unsettled_edges: deque[int] = deque()
        self._settled_edges: list[int] = []
        self._unsettled: list[Finding] = []
        self._has_blocked = False

    def push(self, text: str) -> None:
        for chunk in self._chunker.push(text):
            self._submit(chunk)

    def close(self, *, cut: bool) -> None:
        for chunk in self._chunker.close():
            self._submit(chunk)
        self._is_closed = True

    def collect(self) -> list[Finding]:
        while self._submitted and self._submitted[0].is_answered:
            chunk = self._submitted.popleft()
            self._take_answers(chunk)
            self._unsettled_edges.append(chunk.end)
            # Nothing after a block is shown, so no later seam is waited for.
            self._settle(chunk.end if self._has_blocked else chunk.end - chunk.next_reach)
        if self._is_closed and not self._submitted:
            self._settle(self._length)
        settled = [each for each in self._unsettled if each.start < self.settled]
        if settled:
            self._unsettled = [each for each in self._unsettled if each.start >= self.settled]
        return settled

    def take_edges(self) -> list[int]:
        edges, self._settled_edges = self._settled_edges, []
        return edges

    def _submit(self, chunk: Chunk) -> None:
        check, start = self._check, self._length
        answer = check.submit(chunk.text) if chunk.text.strip() else None
        seam = None
        if reach := self._reach(is_forced=self._last_was_forced):
            before, after = self._before[-reach:], chunk.text[:reach]
            if before.strip() and after.strip():
                judged = check.submit(before + after)
                seam = _Seam(start - len(before), start + len(after), self._last_was_forced, judged)
        self._length += len(chunk.text)
        self._before = (self._before + chunk.text[-self._forced_reach :])[-self._forced_reach :]
        self._last_was_forced = chunk.is_forced
        next_reach = self._reach(is_forced=chunk.is_forced)
        self._submitted.append(_Submitted(start, self._length, answer, seam, next_reach))

    def _reach(self, *, is_forced: bool) -> int:
        return self._forced_reach if is_forced else self._sentence_reach

    def _settle(self, position: int) -> None:
        """Only whole chunks settle, since a block takes all of the chunk in which it starts."""
        while self._unsettled_edges and self._unsettled_edges[0] <= position:
            self.settled = self._unsettled_edges.popleft()
            self._settled_edges.append(self.settled)

    def _take_answers(self, chunk: _Submitted) -> None:
        own = self._check.kept(chunk.answer.result()) if chunk.answer else []
        self._unsettled += (self._finding(moved(each, chunk.start), chunk) for each in own)
        if chunk.seam and not self._has_blocked:
            for detection in self._check.kept(chunk.seam.answer.result()):
                self._take_from_seam(moved(detection, chunk.seam.start), chunk.seam, chunk)
        if self._unsettled and self._check.detector.action == "block":
            self._has_blocked = True

    def _take_from_seam(self, detection: Detection, seam: _Seam, chunk: _Submitted) -> None:
        start, end = detection.start, detection.end
        if start is None or end is None or not start < chunk.start < end:
            return
        # A span over all of a seam is a classifier's verdict. Between sentences, each has its own.
        if (start, end) == (seam.start, seam.end) and not seam.is_forced:
            return
        others = [each.detection for each in self._unsettled]
        if not any(_contains(other, detection) for other in others):
            kept = (each for each in self._unsettled if not _contains(detection, each.detection))
            self._unsettled = [*kept, self._finding(detection, chunk)]

    def _finding(self, detection: Detection, chunk: _Submitted) -> Finding:
        start, end = detection.start, detection.end
        if start is None or end is None or start == end:  # It points at nothing in particular.
            return Finding(chunk.start, chunk.end, detection)
        if self._check.detector.action != "block":
            return Finding(start, end, detection)
        chunk_starts = (self.settled, *self._unsettled_edges)
        return Finding(
            max((e for e in chunk_starts if e <= start), default=start), chunk.end, detection
        )


def _contains(outer: Detection, inner: Detection) -> bool:
    """Whether one is the whole of a value of which the other is a part."""
    if outer.start is None or outer.end is None or inner.start is None or inner.end is None:
        return False
    is_alike = outer.detection_type == inner.detection_type
    return is_alike and outer.start <= inner.start and inner.end <= outer.end
