"""Labelled pieces of a model's raw text, which the splitter gives to the turn."""

from enum import Enum, auto
from typing import NamedTuple


class SpanKind(Enum):
    REASONING = auto()
    ANSWER = auto()
    NAME = auto()
    """A tool's whole name, which announces a call."""
    ARGUMENTS = auto()
    """JSON text, whatever notation the model wrote the arguments in."""


class Span(NamedTuple):
    kind: SpanKind
    text: str
    start: int
    """Where in the model's raw text it came from."""
