"""An LLM server and library whose replies end exactly right."""

from lastword.core.errors import LastwordError, ModelError, RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Detection,
    Detections,
    End,
    Ending,
    Event,
    Logprobs,
    Notice,
    Reasoning,
    Text,
    Token,
    Usage,
    Violation,
)
from lastword.core.fold import Choice, Result
from lastword.core.request import ToolCall
from lastword.core.retrieval import Ranked
from lastword.core.stops import StopGate
from lastword.library.generator import Generator
from lastword.library.retrieval import Embeddings, Reranked
from lastword.server.limits import Limits

__all__ = [
    "CallArguments",
    "CallStart",
    "Cause",
    "Choice",
    "Detection",
    "Detections",
    "Embeddings",
    "End",
    "Ending",
    "Event",
    "Generator",
    "LastwordError",
    "Limits",
    "Logprobs",
    "ModelError",
    "Notice",
    "Ranked",
    "Reasoning",
    "RequestError",
    "Reranked",
    "Result",
    "StopGate",
    "Text",
    "Token",
    "ToolCall",
    "Usage",
    "Violation",
]
