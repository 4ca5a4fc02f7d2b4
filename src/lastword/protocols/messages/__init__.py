"""Anthropic's Messages, as a server speaks it."""

from lastword.protocols.codec import Codec
from lastword.protocols.messages.reading import read
from lastword.protocols.messages.writing import Writer, error_body, reply

CODEC = Codec(read, Writer, reply, error_body)
