"""What OpenAI's Chat and Completions protocols share."""

from lastword.protocols.openai.reply import (
    FAMILY,
    ChunkWriter,
    envelope,
    error_body,
    extras,
    whole_reply,
)
from lastword.protocols.openai.request import NamedSchema, Options, schema_constraint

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
