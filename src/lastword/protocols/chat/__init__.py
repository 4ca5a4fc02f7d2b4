"""OpenAI's Chat Completions, as a server speaks it."""

from lastword.protocols.chat.passages import passages
from lastword.protocols.chat.reply import Writer, whole_reply
from lastword.protocols.chat.request import read
from lastword.protocols.codec import Codec
from lastword.protocols.openai import error_body

CODEC = Codec(read, passages, Writer, whole_reply, error_body)

__all__ = ["CODEC", "Writer", "read"]
