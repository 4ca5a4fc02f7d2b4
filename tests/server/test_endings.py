"""How replies end. `Server.chat` checks that streamed and whole replies agree, in every test."""

import json
import logging
import socket
import urllib.parse

import openai
import pytest

from lastword.server import exchange
from tests.support.scripted import CONTROL, EOS, START
from tests.support.serving import HI, eventually, reasoning_of, tool, user

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("script", "options", "content", "reason", "matched", "tokens"),
    [
        (["go E", "N", "D now"], {"stop": ["ND"]}, "go E", "stop", "ND", 3),
        (["x1", "y3"], {"stop": ["3", "1"]}, "x", "stop", "1", 1),
        (["x1", "y3"], {"stop": ["1", "3"]}, "x", "stop", "1", 1),
        (["a", ";", *"bcdefghi"], {"stop": ";"}, "a", "stop", ";", 2),
        (["a", ".", "b", "c", "."], {"stop": ".", "min_tokens": 3}, "a.bc", "stop", ".", 5),
        (["a", "E", "ND"], {"stop": "END", "min_tokens": 2}, "a", "stop", "END", 3),
        (["ok", "@@"], {"stop": ["@@"]}, "ok", "stop", "@@", 2),
        (
            ["ok", "@@!"],
            {"stop": "@@", "include_stop_str_in_output": True},
            "ok@@",
            "stop",
            "@@",
            2,
        ),
        (["hi", EOS, "junk"], {"stop": ["zzz", ""]}, "hi", "stop", None, 2),
        (["hi", CONTROL, "junk"], {"stop": [CONTROL]}, "hi", "stop", CONTROL, 2),
        (["a\n", CONTROL, "u", "v"], {"stop": f"\n{CONTROL}u"}, "a", "stop", f"\n{CONTROL}u", 3),
        (["hi", CONTROL, "!"], {}, "hi!", "stop", None, 4),
        (["yes", "!\n"], {"stop": ["\n"]}, "yes!", "stop", "\n", 2),
        (["a ", "<"], {"max_tokens": 2, "tools": [tool("f")]}, "a <", "length", None, 2),
        (["a", "EN", "D"], {"max_tokens": 2, "stop": "END"}, "aEN", "length", None, 2),
        (["a", "bc", "x"], {"max_tokens": 2, "stop": ["bc", "abcd"]}, "a", "stop", "bc", 2),
        (["a", "#", "b", "c"], {"max_tokens": 3, "stop": "#"}, "a", "stop", "#", 2),
        (["a", "#"], {"max_tokens": 2, "stop": "#"}, "a", "stop", "#", 2),
        (["hi", EOS], {"max_tokens": 2}, "hi", "stop", None, 2),
        (["a", "b"], {"max_tokens": 1}, "a", "length", None, 1),
        (["a", "b"], {"max_tokens": 5, "max_completion_tokens": 1}, "a", "length", None, 1),
        (["a"], {"max_tokens": 0}, "", "length", None, 0),
        (["a", EOS, "b"], {"max_tokens": 3, "ignore_eos": True}, "ab", "length", None, 3),
        (["a", "b", "c"], {"stop_token_ids": [ord("b")]}, "ab", "stop", ord("b"), 2),
        ([b"\xf0\x9f", b"\x8c\xb5"], {}, "🌵", "stop", None, 3),
        (["a", b"\xf0\x9f", b"\x8c\xb5"], {"max_tokens": 2}, "a\ufffd", "length", None, 2),
    ],
)
def test_a_reply_ends_where_and_as_it_should(
    saying, script, options, content, reason, matched, tokens
):
    # With the script in the prompt, speculation makes one step yield several of its tokens.
    text = "".join(piece for piece in script if isinstance(piece, str))
    reply = saying(*script).chat(user(text), **options)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (content, reason)
    assert (choice.stop_reason, reply.usage.completion_tokens) == (matched, tokens)


def test_tokens_past_the_end_of_a_step_appear_nowhere(saying):
    server = saying(*"pqrstuvwa!bcdefgh")
    reply = server.chat(user("pqrstuvwa!bcdefgh"), stop="!", logprobs=True)
    assert server.backend.engine.runner.steps[-1][0] > 2
    assert [entry.token for entry in reply.choices[0].logprobs.content] == list("pqrstuvwa")
    assert reply.usage.completion_tokens == 10


def test_an_unmatched_stop_changes_no_logprob(saying):
    server = saying("a", "n", "e", EOS)
    plain = server.choice(logprobs=True, top_logprobs=2).logprobs
    assert server.choice(logprobs=True, top_logprobs=2, stop=["never"]).logprobs == plain
    assert [(e.token, len(e.top_logprobs)) for e in plain.content] == [("a", 2), ("n", 2), ("e", 2)]


def test_a_trimmed_token_is_shown_whole_in_logprobs(saying):
    choice = saying("hello", " you").choice(stop="lo", logprobs=True)
    assert (choice.message.content, [e.token for e in choice.logprobs.content]) == (
        "hel",
        ["hello"],
    )


def test_min_tokens_masks_the_end_token(saying):
    assert (
        saying("a", EOS, favourites={"z": 5}).choice(min_tokens=2).message.content.startswith("az")
    )


def test_a_split_character_leaves_in_one_delta(saying):
    frames = saying(b"\xf0\x9f", b"\x8c\xb5").frames(CHAT, {"messages": HI})
    assert [f["choices"][0]["delta"].get("content") for f in frames[:-1]] == ["", "🌵", None]


def test_a_completion_keeps_its_leading_space_and_its_markers(saying):
    choice = saying(" two", "<think>", "x").complete(f"one{START}", stop="x").choices[0]
    assert choice.text == " two<think>"


def test_held_text_goes_through_every_later_stage(saying):
    choice = saying("hm", "</th", "ink>", opening="<think>", markers=()).choice(stop="ZZZZZ")
    assert (reasoning_of(choice), choice.message.content) == ("hm", "")


def test_each_choice_finishes_once_and_then_come_usage_and_done(saying):
    server = saying(*"abcdef", favourites={EOS: 29})
    body = {"messages": HI, "n": 8, "max_tokens": 3, "temperature": 1, "seed": 1}
    *chunks, usage, done = server.frames(CHAT, body | {"stream_options": {"include_usage": True}})
    ends = [
        (c["index"], c["finish_reason"]) for f in chunks for c in f["choices"] if c["finish_reason"]
    ]
    assert sorted(index for index, _ in ends) == list(range(8))
    assert {reason for _, reason in ends} == {"stop", "length"}
    assert (usage["choices"], done) == ([], "[DONE]")
    whole = server.call(CHAT, body)[1]["usage"]
    assert usage["usage"]["total_tokens"] == whole["total_tokens"]
    assert whole["prompt_tokens"] == server.call("/tokenize", {"messages": HI})[1]["count"]
    assert all("usage" not in chunk for chunk in chunks)


def test_continuous_usage_is_on_every_chunk(saying):
    options = {"include_usage": True, "continuous_usage_stats": True}
    frames = saying("a", "b").frames(CHAT, {"messages": HI, "stream_options": options})
    counts = [frame["usage"]["completion_tokens"] for frame in frames[:-1]]
    assert counts == sorted(counts) and counts[-4:] == [1, 2, 3, 3]


def test_the_context_ends_a_reply_but_never_shortens_a_prompt(saying):
    server = saying(*"abcdefghijklmnop", context=16)
    for limit in ({}, {"max_tokens": 500}):
        reply = server.chat(**limit)
        assert reply.choices[0].ending == {"cause": "context_full"}
        assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 16)
    with pytest.raises(
        openai.BadRequestError, match="prompt is too long: 28 tokens > 16"
    ) as caught:
        server.chat(user("x" * 20))
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("waiting", [False, True])
def test_hanging_up_cancels_the_work(saying, caplog, stream, waiting):
    caplog.set_level(logging.INFO, "lastword")
    server = saying(*"x" * 1500, delay=0.01, max_batch=1, speculation=False)
    body = json.dumps({"messages": HI, "stream": stream}).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    engine, address = server.backend.engine, urllib.parse.urlsplit(server.url)
    clients = [
        socket.create_connection((address.hostname, address.port)) for _ in range(1 + waiting)
    ]
    for count, client in enumerate(clients, 1):
        client.sendall(head.encode() + body)
        eventually(lambda count=count: len(engine._open) == count and engine.runner.steps)
    for count, client in enumerate(reversed(clients), 1):
        client.close()
        eventually(lambda count=count: caplog.text.count("cause=cancelled") == count)
    eventually(lambda: engine.scheduler.idle and not engine.scheduler.pool.in_use)
    assert len(engine.runner.steps) < 500


def test_a_failed_step_is_an_error_and_harms_no_later_request(saying):
    server = saying("a", "b")
    server.backend.engine.runner.failure = MemoryError()
    with pytest.raises(openai.InternalServerError):
        server.chat()
    server.backend.engine.runner.failure = MemoryError()
    *_, error, done = frames = server.frames(CHAT, {"messages": HI})
    assert (error["error"]["type"], done) == ("server_error", "[DONE]")
    assert not any(c["finish_reason"] for frame in frames[:-2] for c in frame["choices"])
    assert server.choice().message.content == "ab"


def test_silence_is_filled_with_comments(saying, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.04)
    with saying("a", delay=0.15).open(CHAT, {"messages": HI, "stream": True}) as response:
        assert b"\n\n: keep-alive\n\n" in response.read()


def test_a_request_logs_one_line_and_no_text(saying, caplog):
    caplog.set_level(logging.INFO, "lastword")
    saying("secret é").call(CHAT, {"messages": user("private")})
    (line,) = [record.getMessage() for record in caplog.records]
    assert line.startswith("request complete") and "secret" not in line and "private" not in line
    assert {"cause=end_of_turn", "completion_tokens=2", "content_bytes=9"} < set(line.split())
