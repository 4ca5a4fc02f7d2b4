"""The orchestrator's streams count offsets from each frame's own text, not from the whole."""

from collections import deque

from lastword.core.errors import RequestError
from lastword.core.events import Detection
from lastword.guard.checked_text import CheckedText, Flag
from lastword.guard.checks import Checks
from lastword.guard.chunkers import Chunk, Sentences
from lastword.guard.detector import moved

_LONGEST_SENTENCE = 1000

Frame = tuple[int, int, list[Detection]]
"""Where its text starts and ends, and what was found in it."""


def within_frame(detection: Detection, frame_start: int) -> Detection:
    return moved(detection, -frame_start)


class SentenceFrames:
    """A frame for each sentence of a growing text, or each run of sentences that a detection joins."""

    def __init__(self, checks: Checks) -> None:
        if not checks.all:
            raise RequestError("the first line needs detectors", "detectors")
        for check in checks.all:
            if not check.holds:
                raise RequestError(f"{check.detector.id} needs the whole text, so it cannot stream")
        self.checks = checks
        self._text = CheckedText(checks.all)
        self._sentences = Sentences(_LONGEST_SENTENCE)
        self._sentence_ends = deque[int]()
        self._last_end = 0
        self._frame_start = 0
        self._flags: list[Flag] = []

    async def push(self, text: str) -> list[Frame]:
        self._text.push(text)
        return await self._finished(self._sentences.push(text))

    async def close(self) -> list[Frame]:
        self._text.close(cut=False)
        return await self._finished(self._sentences.close())

    async def _finished(self, sentences: list[Chunk]) -> list[Frame]:
        for sentence in sentences:
            self._last_end += len(sentence.text)
            self._sentence_ends.append(self._last_end)
        await self.checks.settle()
        settled, frames = self._text.settle(), []
        while self._sentence_ends and self._sentence_ends[0] <= settled:
            start, end = self._frame_start, self._sentence_ends.popleft()
            self._flags += self._text.take(end)
            if all(flag.end <= end for flag in self._flags):
                frames.append((start, end, [within_frame(f.detection, start) for f in self._flags]))
                self._frame_start, self._flags = end, []
        return frames
