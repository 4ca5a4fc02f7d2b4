"""A bounded, coverage-guided run on our own parsers: `make fuzz`. Flags go to libFuzzer.

`stream` reads an upstream's events, and `markers` a model's reasoning and call markup. Besides not
raising, each must give the same result however its input is cut.
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["lastword"]):
    from lastword.core.events import Cause, End
    from lastword.core.fold import Fold
    from lastword.core.request import Tool, ToolCall
    from lastword.protocols import chat, messages, responses
    from lastword.settings import UpstreamSettings
    from lastword.upstream.client import Upstream
    from lastword.upstream.servers import OTHER

from tests.support import turns
from tests.support import upstreams as up
from tests.support.serving import HI, tool

UPSTREAMS = [
    Upstream(UpstreamSettings(upstream="http://127.0.0.1:9/v1", **settings), None, 1 << 24)
    for settings in ({}, {"protocol": "messages"}, {"format": "hermes"})
]
REQUEST = chat.read(
    {"messages": HI, "stop": "xx", "max_tokens": 9, "tools": [tool("f")], "logprobs": True}
)
TOOLS = [Tool("f", parameters={"properties": {"s": {"type": "string"}}}), Tool("fix", strict=True)]
RECORDS = list(turns.RECORDS.values())
ARGUMENTS = '{"s": "a\\"\\u00e9\\ud83e\\udd9c", "n": [1.5, {"b": null}]}'


def in_pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def stream(choice, size, data):
    def read(pieces):
        reading, events = UPSTREAMS[choice % len(UPSTREAMS)].setup.reader(REQUEST, OTHER), []
        for piece in (*pieces, b""):
            events += [] if reading.done else reading.feed(piece)
        events += reading.give_up()
        (end,) = (event for event in events if isinstance(event, End))
        assert not end.error or end.error.message != "internal error"
        (fold := Fold(1)).add(events)
        fold.error = None
        result = fold.result()
        for codec in (chat.CODEC, messages.CODEC, responses.CODEC):
            writer = codec.writer(REQUEST)
            assert writer.write(events) + writer.close()
            assert end.error or codec.reply(REQUEST, result)
        return (
            result.text,
            result.reasoning,
            [c.arguments for c in result.tool_calls],
            turns.comparable(end.ending),
        )

    assert read(in_pieces(data, size)) == read(in_pieces(data, 1 << 20))


def markers(choice, size, data):
    record, text = RECORDS[choice // 4 % len(RECORDS)], data.decode(errors="replace")
    layout = turns.markup_of(record, TOOLS, starts_open=bool(choice & 1))
    cause = Cause.MAX_TOKENS if choice & 2 else Cause.END_OF_TURN
    whole = turns.read([text], layout, cause, stop=("xx",))
    assert turns.read(in_pieces(text, size), layout, cause, stop=("xx",)) == whole
    if whole[-1].cause.finished:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


def stream_seeds():
    scores = {"logprobs": {"content": [{"token": "a", "logprob": -1, "bytes": [97]}]}}
    calls = up.call('{"a"', "f", index=0, id="c"), up.call(": 1}", index=0)
    yield (
        0,
        up.sse(
            up.delta(reasoning="r"), up.delta("a", choice=scores), *calls, *up.chat_reply("x🦜")
        ),
    )
    yield (
        0,
        b'\xef\xbb\xbf: hi\r\nevent: error\r\ndata: {"error": {"message": "m", "code": 429}}\r\n\r\n',
    )
    yield 0, json.dumps(up.delta("a", finish="stop") | {"usage": {"completion_tokens": 9}}).encode()
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    thought = (
        {"type": "thinking_delta", "thinking": "r"},
        {"type": "signature_delta", "signature": "s"},
    )
    blocks = *up.block(0, {"type": "thinking"}, *thought), *up.text_block(1, "a", "x")
    blocks += (*up.block(2, use, {"type": "input_json_delta", "partial_json": "{}"}),)
    yield 1, up.sse(*up.message_reply(*blocks, reason="tool_use"))
    yield 2, up.sse(*up.chat_reply("<think>a</think>", '<tool_call>{"name": "f", "arguments": {}}'))


def markers_seeds():
    for index, record in enumerate(RECORDS):
        for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
            written = record.write_calls([ToolCall("", "f", arguments), ToolCall("", "fix", "{}")])
            thought = record.reasoning and f"{record.reasoning.opening}a{record.reasoning.closing}"
            lead = record.channels.start if record.channels else "x\n"
            yield 4 * index, f"{thought or ''}{lead}{written}".encode()


if __name__ == "__main__":
    target, seeds = {"stream": (stream, stream_seeds), "markers": (markers, markers_seeds)}[
        sys.argv[1]
    ]
    corpus = Path(tempfile.mkdtemp(prefix="lastword-fuzz-"))
    for number, (first, seed) in enumerate(seeds()):
        (corpus / str(number)).write_bytes(bytes([first, number]) + seed)
    flags = ["-seed=1", "-max_total_time=60", "-timeout=5", f"-artifact_prefix={corpus}/"]
    atheris.Setup(
        [sys.argv[0], str(corpus), *flags, *sys.argv[2:]],
        lambda data: len(data) > 1 and target(data[0], data[1] % 16 + 1, data[2:]),
    )
    atheris.Fuzz()
