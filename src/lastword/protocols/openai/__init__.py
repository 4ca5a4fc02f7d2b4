"""What OpenAI's Chat and Completions protocols share."""

from lastword.protocols.openai.reading import NamedSchema, Options, schema_constraint
from lastword.protocols.openai.writing import (
    FAMILY,
    ChunkWriter,
    envelope,
    error_body,
    extras,
    whole_reply,
)

__all__ = [
    "FAMILY",
    "ChunkWriter",
    "NamedSchema",
    "Options",
    "envelope",
    "error_body",
    "extras",
    "schema_constraint",
    "whole_reply",
]
