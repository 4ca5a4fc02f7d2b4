"""Reading the events of a Messages upstream."""

from dataclasses import dataclass, field

from msgspec import Struct

from lastword.core.events import Ending, Extra, Json, Reasoning, ReasoningSignature, Usage
from lastword.core.request import whole_object
from lastword.protocols.codec import encode
from lastword.protocols.messages.request import NAME
from lastword.upstream import errors
from lastword.upstream.fields import count_of, text_of, unknown, without
from lastword.upstream.relay import Relay
from lastword.upstream.sse import CharacterJoiner

_KNOWN = (
    "id",
    "type",
    "role",
    "model",
    "content",
    "stop_reason",
    "stop_sequence",
    "usage",
    "ending",
)


class _Start(Struct):
    type: str
    citations: list[Json] | None = None


class _Message(Struct):
    usage: Json | None = None
    ending: Ending | None = None


class StreamEvent(_Message):
    index: int | None = None
    delta: _Message | None = None
    message: _Message | None = None
    content_block: _Start | None = None
    content: list[_Start] | None = None


@dataclass
class _Block:
    start: Json
    call: int | None = None
    pieces: list[str] = field(default_factory=list)
    """A signature, or the input of a block that is passed on whole."""
    grew: bool = False


class Reader:
    def __init__(self, relay: Relay, joiner: CharacterJoiner) -> None:
        self._relay = relay
        self._joiner = joiner
        self._choice = relay.choice(0)
        self._usage: Json = {}
        self._last: _Block | None = None
        self._blocks: dict[int, _Block] = {}

    def read(self, event: Json) -> None:
        index = event.get("index") or 0
        match event.get("type"):
            case "content_block_delta":
                self._delta(
                    self._blocks.setdefault(index, _Block({"type": "text"})), _part(event, "delta")
                )
            case "content_block_start":
                self._stop(index)
                self._start(index, _part(event, "content_block"))
            case "content_block_stop":
                self._stop(index)
            case "message_start":
                self._message(_part(event, "message") | {"stop_reason": None})
            case "message_delta":
                self._message(without(event, "delta") | (event.get("delta") or {}))
            case "message_stop":
                raise errors.no_finish()  # It is no failure if there has been a finish.
            case "message":  # The upstream ignored `stream`.
                for block in event.get("content") or ():
                    self._start(0, block)
                    self._stop(0)
                self._message(event)
            case kind if kind == "error" or event.get("error"):
                raise errors.from_value(event)
        self._relay.settle(self._choice)

    def read_done(self) -> None:
        pass

    def _message(self, message: Json) -> None:
        if counts := message.get("usage"):
            self._usage |= {key: value for key, value in counts.items() if value is not None}
            self._relay.count(_usage(self._usage))
        if extra := {key: value for key, value in without(message, *_KNOWN).items() if value}:
            self._relay.note(NAME, extra)
        if reason := message.get("stop_reason"):
            for index in list(self._blocks):
                self._stop(index)
            if self._joiner.unfinished_text(0):
                self._choice.text("\ufffd")
            matched, own = message.get("stop_sequence"), message.get("ending")
            self._relay.finish(self._choice, str(reason), matched, own)

    def _start(self, index: int, start: Json) -> None:
        last, self._last = self._last, _Block(start)
        self._blocks[index] = block = self._last
        if last and last.call is not None and not (last.grew or last.start.get("input")):
            self._choice.arguments(last.call, "{}")  # It was not cut, since another block follows.
        if last and last.start["type"] == start["type"] == "text":  # Citations belong to one block.
            self._choice.event(Extra(0, NAME, "block", {"type": "text", "text": ""}))
        match start["type"]:
            case "text":
                for citation in start.get("citations") or ():
                    self._delta(block, {"type": "citations_delta", "citation": citation})
                self._choice.text(text_of(start.get("text")))
            case "thinking":
                self._delta(block, {"type": "thinking_delta", "thinking": start.get("thinking")})
                block.pieces.append(text_of(start.get("signature")))
            case "tool_use":
                if extra := unknown(start, {"type", "id", "name", "input"}):
                    is_opaque = extra.keys() <= {"caller", "toolset_name"}
                    self._choice.event(Extra(0, NAME, "call", extra, is_opaque=is_opaque))
                block.call = self._choice.start_call(
                    text_of(start.get("id")), text_of(start.get("name"))
                )

    def _delta(self, block: _Block, delta: Json) -> None:
        choice = self._choice
        match delta.get("type"):
            case "text_delta":
                choice.text(text_of(delta.get("text")))
            case "thinking_delta":
                if text := text_of(delta.get("thinking")):
                    choice.event(Reasoning(0, text))
            case "signature_delta":
                block.pieces = [text_of(delta.get("signature"))]
            case "input_json_delta" if block.call is not None:
                block.grew |= bool(text := text_of(delta.get("partial_json")))
                choice.arguments(block.call, text)
            case "input_json_delta":
                block.pieces.append(text_of(delta.get("partial_json")))
            case "citations_delta":
                choice.event(Extra(0, NAME, "message", delta))
            case _:
                block.start |= without(delta, "type")

    def _stop(self, index: int) -> None:
        if not (block := self._blocks.pop(index, None)):
            return
        choice, start, collected = self._choice, block.start, "".join(block.pieces)
        if block.call is not None:
            if not block.grew and start.get("input"):
                choice.arguments(block.call, encode(start["input"]).decode())
        elif start["type"] == "redacted_thinking":
            choice.event(ReasoningSignature(0, text_of(start.get("data")), redacted=True))
        elif start["type"] == "thinking":
            if collected:
                choice.event(ReasoningSignature(0, collected))
        elif start["type"] != "text":
            if collected:
                if (given := whole_object(collected)) is None:
                    raise errors.wrong_shape()
                start = start | {"input": given}
            choice.event(Extra(0, NAME, "block", start))


def _part(event: Json, name: str) -> Json:
    if not isinstance(part := event.get(name), dict):
        raise errors.wrong_shape()
    return part


def _usage(usage: Json) -> Usage:
    read, written = (count_of(usage, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
    return Usage(
        count_of(usage, "input_tokens") + read + written,
        count_of(usage, "output_tokens"),
        count_of(usage.get("output_tokens_details"), "thinking_tokens"),
        read,
        written,
        {NAME: dict(usage)},
    )
