"""A detector at work for one request."""

import asyncio
import re
from collections.abc import Iterable

from msgspec.structs import replace

from lastword import logs
from lastword.core.errors import RequestError
from lastword.core.events import Detection
from lastword.guard.detector import Context, Detector, DetectorError
from lastword.http_client import Closed

_BATCH = 64
_WORD = re.compile(r"[^\W_]+")
Batch = list[tuple[str, asyncio.Future[list[Detection]]]]


class Check:
    """Chunks that are submitted together go to the detector together."""

    def __init__(self, detector: Detector, context: Context, checks: "Checks") -> None:
        self.detector = detector
        self.hides = detector.action != "report"
        self.holds = self.hides or detector.chunker != "whole"
        """Whether text waits for it. A report on the whole text can come after the text."""
        self._context = context
        self._checks = checks
        self._open: Batch = []
        self._slots = asyncio.Semaphore(detector.concurrency)

    def submit(self, chunk: str) -> "asyncio.Future[list[Detection]]":
        future: asyncio.Future[list[Detection]] = asyncio.get_running_loop().create_future()
        if not self._open or len(self._open) == _BATCH:
            self._open = []
            task = asyncio.ensure_future(self._judge(self._open))
            self._checks.tasks.add(task)
            task.add_done_callback(self._checks.finished)
        self._open.append((chunk, future))
        return future

    def kept(self, detections: Iterable[Detection]) -> list[Detection]:
        """Those that reach the threshold, with the detector's name and action."""
        detector = self.detector
        action = detector.action if self.hides else None
        return [
            replace(each, detector_id=detector.id, action=action)
            for each in detections
            if each.score >= detector.threshold
        ]

    async def _judge(self, batch: Batch) -> None:
        detector = self.detector
        assert detector.judge
        async with self._slots:
            if batch is self._open:
                self._open = []
            try:
                async with asyncio.timeout(detector.timeout_seconds):
                    results = await detector.judge([chunk for chunk, _ in batch], self._context)
            except Exception as failure:
                error = self._explain(failure)
                logs.warning("a detector failed", detector=detector.id, status=error.status)
                if not detector.fail_open or isinstance(failure, Closed):
                    self._checks.error = self._checks.error or error
                    return
                self._checks.skipped.add(detector.id)
                results = [[] for _ in batch]
        labels_may_leak = self._checks.hides and detector.service
        for (chunk, future), result in zip(batch, results, strict=True):
            future.set_result(
                [_with_safe_labels(each, chunk) for each in result] if labels_may_leak else result
            )

    def _explain(self, failure: Exception) -> RequestError:
        status, problem = 502, "failed"
        if isinstance(failure, TimeoutError):
            status, problem = 504, "timed out"
        elif isinstance(failure, Closed):
            status, problem = 503, "was cut off, since the server is stopping"
        elif isinstance(failure, RequestError):
            status, problem = failure.status, failure.message
            if isinstance(failure, DetectorError) and failure.said and not self._checks.hides:
                problem += f": {failure.said}"
        return RequestError(
            f"the detector {self.detector.id} {problem}", status=status, downstream=True
        )


class Checks:
    """The checks on one side of a request. They run at once, and one failure fails them all."""

    def __init__(self, chosen: Iterable[tuple[Detector, Context]]) -> None:
        self.all = [Check(detector, context, self) for detector, context in chosen]
        self.hides = any(check.hides for check in self.all)
        self.redacts = any(check.detector.action == "redact" for check in self.all)
        self.holding = [check for check in self.all if check.holds]
        self.trailing = [check for check in self.all if not check.holds]
        self.tasks: set[asyncio.Task[None]] = set()
        self.changed = asyncio.Event()
        self.error: RequestError | None = None
        self.skipped: set[str] = set()
        """Detectors that failed open."""

    def finished(self, task: "asyncio.Task[None]") -> None:
        self.tasks.discard(task)
        self.changed.set()

    async def settle(self) -> None:
        while self.tasks and not self.error:
            self.changed.clear()
            await self.changed.wait()
        if self.error:
            raise self.error

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()

    def published(self, detection: Detection) -> Detection:
        """Where anything is hidden, no detection quotes the text: a report may overlap a redaction."""
        if not self.hides:
            return detection
        quoted = None if detection.start is None else ""
        return replace(detection, text=quoted, details=None)


def _with_safe_labels(detection: Detection, chunk: str) -> Detection:
    """A remote detector's labels are whatever it likes, and some are the flagged words."""
    flagged = (detection.text or chunk).casefold()
    words = set(_WORD.findall(flagged))

    def label(name: str) -> str:
        folded = name.casefold()
        return (
            "flagged" if flagged in folded or not words.isdisjoint(_WORD.findall(folded)) else name
        )

    return replace(
        detection,
        detection=label(detection.detection),
        detection_type=label(detection.detection_type),
    )
