"""OpenAI's Responses, as a server speaks it."""

from lastword.protocols.codec import Codec
from lastword.protocols.openai import error_body
from lastword.protocols.responses.passages import passages
from lastword.protocols.responses.reply import Writer, whole_reply
from lastword.protocols.responses.request import read

CODEC = Codec(
    read,
    passages,
    Writer,
    whole_reply,
    error_body,
    lambda error: error.code == "context_length_exceeded",
)
