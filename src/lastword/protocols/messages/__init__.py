"""Anthropic's Messages, as a server speaks it."""

from lastword.protocols.codec import Codec
from lastword.protocols.messages.reply import Writer, error_body, whole_reply
from lastword.protocols.messages.request import read

CODEC = Codec(read, Writer, whole_reply, error_body)
