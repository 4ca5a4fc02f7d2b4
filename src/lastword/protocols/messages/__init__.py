"""Anthropic's Messages, as a server speaks it."""

from dataclasses import replace
from functools import partial

from lastword.protocols.codec import Codec
from lastword.protocols.messages.passages import passages
from lastword.protocols.messages.reply import Writer, error_body, whole_reply
from lastword.protocols.messages.request import read

CODEC = Codec(read, passages, Writer, whole_reply, error_body)
COUNTING_CODEC = replace(CODEC, read=partial(read, counting=True))
