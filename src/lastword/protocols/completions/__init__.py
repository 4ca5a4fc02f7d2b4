"""OpenAI's Completions, as a server speaks it."""

from lastword.protocols.codec import Codec
from lastword.protocols.completions.passages import passages
from lastword.protocols.completions.reply import Writer, whole_reply
from lastword.protocols.completions.request import read
from lastword.protocols.openai import error_body

CODEC = Codec(read, passages, Writer, whole_reply, error_body)

__all__ = ["CODEC", "Writer", "read"]
