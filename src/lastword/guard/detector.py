"""The two ways to look at text: scan it as it arrives, or judge it a chunk at a time."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from lastword.backends.model import Health
from lastword.core.errors import RequestError
from lastword.core.events import Detection, Json
from lastword.guard.settings import Action, ChunkerName, DetectorType


class DetectorError(RequestError):
    """A remote detector's error. What it `said` may quote the text, so it is kept apart."""

    def __init__(self, message: str, said: str, *, status: int) -> None:
        super().__init__(message, status=status)
        self.said = said


class Scanner(Protocol):
    """Offsets count from the start of all that it has been given."""

    @property
    def settled(self) -> int:
        """Everything that starts before this has been reported."""

    def push(self, text: str) -> list[Detection]: ...

    def close(self, *, cut: bool) -> list[Detection]:
        """`cut` says that a stop or the limit ended the text."""


class RemoteService(Protocol):
    async def health(self) -> Health: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Context:
    """What a detector may need besides the text."""

    params: Json = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    fields: Callable[[str, str], Json] | None = None
    """For a detector type and a text, the body that such a detector is sent."""


Judge = Callable[[Sequence[str], Context], Awaitable[list[list[Detection]]]]
"""A list for each text, with offsets within it. A verdict on a whole text has none."""


@dataclass(frozen=True, kw_only=True)
class Detector:
    """Has a `scanner`, or else a `judge`."""

    id: str
    action: Action
    threshold: float
    type: DetectorType = "text_contents"
    scanner: Callable[[], Scanner] | None = None
    judge: Judge | None = None
    chunker: ChunkerName | None = None
    """`whole` also marks a scanner that can say nothing before the end."""
    max_chunk: int = 1000
    concurrency: int = 4
    timeout_seconds: float = 30
    fail_open: bool = False
    service: RemoteService | None = None
    reads_literally: bool = False
    """It looks for an operator's own strings, so it also reads the text as it was written."""
    folds_accents: bool = False
    """It makes no difference to it whether accents are composed."""
    finds_spans: bool = True
    """False if it is known to give only verdicts on whole chunks."""

    @property
    def reads_text(self) -> bool:
        """If not, it judges the conversation as a whole."""
        return self.type == "text_contents"

    async def health(self) -> Health:
        return await self.service.health() if self.service else Health(200)


def found(label: str, kind: str, start: int, end: int, text: str, score: float = 1.0) -> Detection:
    return Detection(label, kind, score, start, end, text)


def moved(detection: Detection, by: int) -> Detection:
    if detection.start is None or detection.end is None or not by:
        return detection
    return replace(detection, start=detection.start + by, end=detection.end + by)
