"""What upstreams get wrong in framing, indexes and encodings. Bytes are cut at every offset."""

import json
import re

import pytest

from lastword import RequestError
from lastword.core.fold import Fold
from lastword.protocols import chat
from lastword.server.limits import Limits
from lastword.settings import UpstreamSettings
from lastword.upstream.client import Upstream
from lastword.upstream.servers import SERVERS
from tests.support import upstreams as up
from tests.support.serving import HI, tool
from tests.support.upstreams import DONE, call, delta, sse, usage

END = sse(delta(finish="stop"), usage(), DONE)
CALLED = sse(delta(finish="tool_calls"), usage(), DONE)
AB = sse(delta("a"), delta("é🌵")).replace(b"\\u00e9", "é".encode()) + END


def read(data, settings=None, limits=None, **fields):
    """The result, or the error's message: the same wherever the bytes are cut."""
    request = chat.read({"messages": HI, **fields})
    backend = Upstream(
        UpstreamSettings(upstream="http://127.0.0.1:9/v1", **settings or {}),
        None,
        (limits or Limits()).upstream_event_bytes,
    )

    server = SERVERS[backend.setup.settings.server or "other"]

    def result(pieces):
        reading, fold = backend.setup.reader(request, server), Fold(request.choices)
        for piece in (*filter(None, pieces), b""):
            if not reading.done:
                fold.add(reading.feed(piece))
        fold.add(reading.give_up())
        try:
            return fold.result()
        except RequestError as error:
            return error.message

    def gist(outcome):
        if isinstance(outcome, str):
            return outcome
        choices = [(c.text, c.reasoning, calls(c), c.ending, c.logprobs) for c in outcome.choices]
        return choices, outcome.usage

    whole = result([data])
    for pieces in (
        re.split(rb"(?<=\n\n)", data),
        *([data[:at], data[at:]] for at in range(len(data))),
        [bytes([b]) for b in data],
    ):
        assert gist(result(pieces)) == gist(whole), pieces
    return whole


def calls(result):
    return [(each.name, each.arguments) for each in result.tool_calls]


WHOLE = {
    "choices": [{"message": {"content": "aé🌵"}, "finish_reason": "stop"}],
    "usage": usage()["usage"],
}
FRAMINGS = {
    "plain": AB,
    "CRLF": AB.replace(b"\n", b"\r\n"),
    "CR": AB.replace(b"\n", b"\r"),
    "a byte order mark": b"\xef\xbb\xbf" + AB,
    "no space": AB.replace(b"data: ", b"data:"),
    "no blank lines": AB.replace(b"\n\n", b"\n"),
    "comments, ids and empty data": AB.replace(
        b"\n\n", b"\n\n: ping\n\nid: 1\nretry: 5\ndata:\n\nevent: message\n"
    ),
    "pings": AB.replace(b"\n\n", b"\n\nevent: ping\ndata: ping\n\nevent: status\ndata: ok\n\n"),
    "a finish on each piece of reasoning": sse(*[delta(reasoning="r", finish="stop")] * 2) + AB,
    "data over several lines": AB.replace(b'"choices": ', b'\ndata: "choices":\ndata: '),
    "no DONE and no last newline": AB.removesuffix(b"\n\n" + DONE),
    "junk after DONE": AB + b"data: junk\n\n",
    "one JSON body": json.dumps(WHOLE, indent=1).replace(",\n", ",\n\n").encode(),
    "a split surrogate pair": sse(delta("aé\ud83c"), delta("\udf35")) + END,
    "split UTF-8 bytes": sse(delta("a@1"), delta("@2🌵"))
    .replace(b"@1", b"\xc3")
    .replace(b"@2", b"\xa9")
    + END,
    "content as parts": sse(delta([{"type": "text", "text": "aé🌵"}])) + END,
    "nulls and no index": sse(
        {"choices": None},
        {"choices": [{"delta": {"content": "aé🌵", "tool_calls": None}}], "usage": None},
    )
    + END,
    "text in the finish, and two finishes": sse(
        delta("aé🌵", finish="eos_token"), delta(finish="stop"), usage()
    ),
}


@pytest.mark.parametrize("name", FRAMINGS)
def test_any_framing_reads_the_same(name):
    result = read(FRAMINGS[name])
    assert (result.text, result.ending.cause, result.usage.completion_tokens) == (
        "aé🌵",
        "end_of_turn",
        2,
    )


def test_half_a_character_that_is_never_completed_is_replaced():
    assert (
        read(sse(delta("a\ud83c"), delta("b\udf35c\ud83c")) + END).text == "a\ufffdb\ufffdc\ufffd"
    )


F, G = ("f", '{"n":1}'), ("g", '{"n":2}')
CALLINGS = {
    "plain": [
        call("", "f", index=0, id="a"),
        call('{"n":', index=0),
        call("1}", index=0),
        call(G[1], "g", index=1, id="b"),
    ],
    "indexes from 1": [call(F[1], "f", index=1, id="a"), call(G[1], "g", index=5, id="b")],
    "one index for all": [
        call(F[1], "f", index=0, id="a"),
        call("", "g", index=0, id="b"),
        call(G[1], index=0),
    ],
    "no indexes or ids": [call('{"n":', "f"), call("1}"), call(G[1], "g")],
    "one id for all": [call(F[1], "f", index=0, id="a"), call(G[1], "g", index=1, id="a")],
    "names and fresh ids repeated": [
        call('{"n":', "f", index=0, id="a"),
        call("1}", "f", index=0, id="b"),
        call(G[1], "g", index=1),
    ],
    "interleaved": [
        call('{"n":', "f", index=0),
        call('{"n":', "g", index=1),
        call("1}", index=0),
        call("2}", index=1),
    ],
    "a call repeated at another index": [
        call(F[1], "f", index=0, id="a"),
        call('{"n": ', "f", index=1, id="a"),
        call("1}", index=1),
        call(G[1], "g", index=2, id="b"),
    ],
    "a call repeated at its own index": [
        *[call(F[1], "f", index=0, id="a")] * 2,
        *[call(G[1], "g", index=1, id="b")] * 2,
    ],
    "a finish after each call": [
        call(F[1], "f", index=0, id="a"),
        delta(finish="tool_calls"),
        call(G[1], "g", index=1, id="b"),
    ],
    "empty arguments before and after the real ones": [
        call("{}", "f", index=0, id="a"),
        call(F[1], index=0),
        call("{}" + G[1], "g", index=1, id="b"),
        call("{}", index=1),
    ],
    "names first": [
        call("", "f", index=0),
        call("", "g", index=1),
        call(G[1], index=1),
        call(F[1], index=0),
    ],
    "arguments before the name": [
        call(F[1], index=0),
        call(None, "f", index=0),
        call({"n": 2}, "g", index=1),
    ],
}


@pytest.mark.parametrize("name", CALLINGS)
def test_calls_come_out_dense_whole_and_one_at_a_time(name):
    result = read(sse(*CALLINGS[name]) + CALLED)
    assert calls(result) == [F, G] and len({each.id for each in result.tool_calls}) == 2
    assert [event.index for event in result.events] == [0, 0, 1, 1]


def test_odd_calls():
    assert calls(read(sse(call("", "get_", index=0), call("{}", "time", index=0)) + CALLED)) == [
        ("get_time", "{}")
    ]
    assert calls(read(sse(call("", "f", index=0), call(None, "g", index=1)) + CALLED)) == [
        ("f", "{}"),
        ("g", "{}"),
    ]
    assert calls(read(sse(call(F[1], "f"), call(F[1], "f")) + CALLED)) == [F, F]
    assert calls(
        read(
            sse(
                delta(function_call={"name": "f", "arguments": F[1]}), delta(finish="function_call")
            )
        )
    ) == [F]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "without a finish reason"),
        (sse(delta("par")), "without a finish reason"),
        (sse(delta("par"), DONE), "without a finish reason"),
        (sse(delta("par")) + b'data: {"choi', "not JSON"),
        (b"<html>Welcome</html>", "without a finish reason"),
        (sse(delta("par", finish="abort")), "'abort'"),
        (sse(delta("par", finish="tired")), "'tired'"),
        (sse(delta("par"), {"error": {"message": "oom", "code": 500}}) + END, "oom"),
        (sse(delta("par"), {"error": "oom"}), "oom"),
        (sse({"object": "error", "message": "oom"}), "oom"),
        (b'event: error\ndata: {"message": "oom"}\n\n', "oom"),
        (b"event: error\ndata: oom\n\n", "oom"),
        (b'error: {"message": "oom"}\n\n', "oom"),
        (sse(delta(7)) + END, "wrong shape"),
        (sse({"choices": [3]}), "wrong shape"),
        (sse(delta("a", index=1)) + END, "not asked for"),
        (sse(call('{"n":', "f")) + CALLED, "malformed tool call"),
        (sse(delta(reasoning="r", finish="stop")), "without a finish reason"),
        (sse(delta("a", finish="stop"), delta("b")), "without a finish reason"),
        (sse(call(F[1], "f")), "without a finish reason"),
        (sse(call('{"n":', "f"), DONE), "without a finish reason"),
        (sse(call(F[1], "f"), delta(finish="stop"), call("", "g")), "without a finish reason"),
        (sse(delta("a", finish="stop", choice={"ending": {"cause": "error"}})), "with an error"),
        (sse(call("{}")) + CALLED, "malformed tool call"),
    ],
)
def test_a_failure_is_never_a_success(data, message):
    assert message in read(data)


def test_an_oversized_event_is_refused():
    limits = Limits(upstream_event_bytes=150)
    assert "limit of 150 bytes" in read(sse(delta("x" * 200)) + END, limits=limits)
    assert read(sse(*[delta("x" * 50)] * 4) + END, limits=limits).text == "x" * 200


@pytest.mark.parametrize(
    ("finish", "count", "settings", "cause"),
    [
        (delta(finish="stop"), 512, {}, "max_tokens"),
        (delta(finish="tool_calls"), 512, {}, "max_tokens"),
        (delta(finish="stop"), 511, {}, "end_of_turn"),
        (delta(finish="stop"), 600, {}, "end_of_turn"),
        (delta(finish="stop"), 512, {"server": "llama-server"}, "end_of_turn"),
        (delta(finish="stop"), 512, {"server": "ollama"}, "end_of_turn"),
        (
            delta(finish="tool_calls", tool_calls=[{"function": {"name": "f"}}]),
            512,
            {"server": "ollama"},
            "max_tokens",
        ),
        (delta(finish="stop"), 512, {"trust_finish_reason": True}, "end_of_turn"),
        (delta(finish="stop", choice={"stop_reason": None}), 512, {}, "end_of_turn"),
        (delta(finish="stop", choice={"matched_stop": 2}), 512, {}, "end_of_turn"),
    ],
)
def test_a_reply_that_used_its_limit_is_cut_unless_the_server_tracks_causes(
    finish, count, settings, cause
):
    ending = read(sse(delta("a"), finish, usage(count)), settings, max_tokens=512).ending
    assert (ending.cause, ending.inferred) == (cause, cause == "max_tokens")


def test_a_stop_that_the_upstream_ignores_is_enforced_and_the_count_is_marked():
    result = read(sse(delta("go E"), delta("N"), delta("D now"), delta("more")) + END, stop="ND")
    assert (result.text, result.ending.matched, result.ending.usage_estimated) == (
        "go E",
        "ND",
        True,
    )
    assert result.usage.completion_tokens == 3
    running = read(sse(delta("a") | usage(1) | delta("a"), usage(2) | delta("#b")) + END, stop="#")
    assert (running.usage.total_tokens, running.ending.usage_estimated) == (7, False)
    last = read(sse(delta("a#b", finish="length"), usage(9)), stop="#")
    assert (last.ending.cause, last.usage.completion_tokens) == ("stop_sequence", 9)


def test_choices_end_on_their_own():
    data = sse(
        delta("a#"), delta("b", index=1), delta("x"), delta(index=1, finish="length"), usage()
    )
    result = read(data, n=2, stop="#")
    assert [(c.text, c.ending.cause) for c in result.choices] == [
        ("a", "stop_sequence"),
        ("b", "max_tokens"),
    ]


def test_logprobs_end_with_the_text():
    entries = [{"token": token, "logprob": float("-inf")} for token in ("a", "b!", "c")]
    result = read(
        sse(delta("ab!c", choice={"logprobs": {"content": entries}})) + END, stop="!", logprobs=True
    )
    assert [(e.token, e.logprob) for e in result.logprobs] == [(b"a", -9999), (b"b!", -9999)]


def test_a_format_splits_markers_left_in_the_text():
    text = 'the Q: x</think>\n\nok\n<tool_call>\n{"name": "f", "arguments": {"n":1}}\n</tool_call>'
    data = sse(*(delta(text[i : i + 7]) for i in range(0, len(text), 7))) + END
    settings = {"format": "hermes", "reasoning_starts_open": True}
    result = read(data, settings, tools=[tool("f")], stop="Q:")
    assert (result.reasoning, result.text, calls(result)) == ("the Q: x", "ok", [F])
    assert read(data, settings, reasoning_effort="none").text == text


def test_a_messages_stream():
    events = up.message_reply(
        *up.block(0, {"type": "thinking"}, {"type": "thinking_delta", "thinking": "hm"}),
        *up.text_block(3, "a\ud83c", "\udf35"),
        *up.block(
            4,
            {"type": "tool_use", "id": "t", "name": "f", "input": {}},
            {"type": "input_json_delta", "partial_json": F[1]},
        ),
        *up.block(5, {"type": "tool_use", "id": "u", "name": "g", "input": {}}),
        reason="tool_use",
        cache_read_input_tokens=40,
    )
    result = read(sse(*events), {"protocol": "messages"})
    assert (result.reasoning, result.text, calls(result)) == ("hm", "a🌵", [F, ("g", "{}")])
    assert (result.usage.prompt_tokens, result.usage.cached_tokens) == (45, 40)
    assert "without a finish reason" in read(
        sse(*events[:-2], events[-1]), {"protocol": "messages"}
    )


@pytest.mark.parametrize(("include", "text"), [(False, "a"), (True, "a##")])
def test_a_stop_that_a_messages_upstream_names_can_be_included(include, text):
    events = up.message_reply(*up.text_block(0, "a"), reason="stop_sequence", sequence="##")
    result = read(
        sse(*events), {"protocol": "messages"}, stop="##", include_stop_str_in_output=include
    )
    assert (result.text, result.ending.matched, result.ending.usage_estimated) == (
        text,
        "##",
        False,
    )


def test_calls_without_arguments_are_told_apart_by_their_ids():
    for arguments in ("", "{}"):
        data = sse(*(call(arguments, "f", index=0, id=each) for each in "ab")) + CALLED
        assert [(c.id, c.arguments) for c in read(data).tool_calls] == [("a", "{}"), ("b", "{}")]


def test_a_whole_call_needs_no_finish_if_the_stream_is_closed_in_good_order():
    result = read(sse(call(F[1], "f"), DONE))
    assert (calls(result), result.ending.cause) == ([F], "end_of_turn")


def test_a_limit_that_is_overrun_is_enforced_but_single_letters_are_not_taken_for_tokens():
    words = [f" w{n}" for n in range(9)]
    result = read(sse(*map(delta, words)) + END, max_tokens=5)
    assert (result.text, result.ending.cause) == ("".join(words[:5]), "max_tokens")
    assert result.usage.completion_tokens == 5
    assert read(sse(*map(delta, words[:5])) + END, max_tokens=5).ending.cause == "end_of_turn"
    assert read(sse(*map(delta, "Hello there")) + END, max_tokens=3).text == "Hello there"
    assert read(sse(delta("ab")) + END, {"server": "ollama"}, max_tokens=0).text == ""


@pytest.mark.parametrize(
    ("text", "answer"), [("abcdeXfg", "abcdeXfg"), ("abcdefghiXj", "abcdefghi")]
)
def test_min_tokens_does_not_depend_on_the_deltas(text, answer):
    for pieces in ([text], [text[:4], text[4:]], text):
        assert read(sse(*map(delta, pieces)) + END, stop="X", min_tokens=2).text == answer


def test_reasoning_that_is_counted_apart_is_added():
    details = {"completion_tokens_details": {"reasoning_tokens": 100}}
    counts = read(sse(delta("a", finish="stop"), usage(12, 20, total_tokens=132, **details))).usage
    assert (counts.total_tokens, counts.completion_tokens, counts.reasoning_tokens) == (
        132,
        112,
        100,
    )


def test_a_fault_of_our_own_is_not_blamed_on_the_upstream(monkeypatch, caplog):
    monkeypatch.setattr("lastword.core.turn.Turn.write", lambda *_: len(0))
    assert read(sse(delta("a"))) == "internal error"
    assert "error=TypeError at=" in caplog.text
