import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web

from lastword.server import exchange
from lastword.upstream import attempt
from tests.support import upstreams as up
from tests.support.commands import served
from tests.support.serving import HI, eventually, reasoning_of, serving, user
from tests.support.upstreams import DONE, Scripted, chat_reply, delta, usage

CHAT = "/v1/chat/completions"
IMAGE = "data:image/png;base64,AAAA"


def send(server, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", CHAT, json.dumps(body))
    return connection


def test_the_upstream_gets_its_own_key_and_unknown_fields_but_no_stops(gateway, monkeypatch):
    monkeypatch.setenv("KEY", "theirs")
    server = gateway(chat_reply("a"), api_key_env="KEY", model="inner")
    body = {
        "messages": user([{"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}}]),
        "best_of": 2,
    }
    server.call(CHAT, body | {"stop": "x"}, {"Authorization": "Bearer mine", "x-api-key": "mine"})
    headers, sent = server.upstream.requests[0]
    assert sent == body | {
        "model": "inner",
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert headers["Authorization"] == "Bearer theirs" and "mine" not in str(headers)
    assert (
        server.call(CHAT, {"messages": HI, "n": 500})[0] == 400
        and len(server.upstream.requests) == 1
    )


def test_stops_are_forwarded_only_where_that_is_needed_or_asked_for(gateway):
    server = gateway(chat_reply("a"), forward_stops=True)
    server.choice(stop="x")
    assert server.upstream.body["stop"] == ["x"]
    server = gateway(
        [{"choices": [{"text": "a x b x"}]}, {"choices": [{"text": "", "finish_reason": "stop"}]}]
    )
    assert server.complete("a x", stop="x", echo=True).choices[0].text == "a x b "
    assert "stop" not in server.upstream.body
    server.complete([1, 2], stop="x", echo=True)
    assert server.upstream.body["stop"] == ["x"]


def test_unknown_fields_refusals_and_usage_details_survive(gateway):
    details = {"prompt_tokens_details": {"cached_tokens": 40, "audio_tokens": 3}}
    reply = [
        delta(refusal="No", annotations=[{"index": 0, "n": 1}])
        | {"system_fingerprint": "fp", "service_tier": "standard"},
        delta(finish="stop", choice={"filters": {"safe": True}}),
        usage(prompt=50, **details) | {"timings": {"ms": 1}},
    ]
    server = gateway(reply)
    _, whole = server.call(CHAT, {"messages": HI})
    (choice,) = whole["choices"]
    assert (whole["system_fingerprint"], whole["timings"], choice["filters"]) == (
        "fp",
        {"ms": 1},
        {"safe": True},
    )
    assert (choice["message"]["refusal"], choice["finish_reason"]) == ("No", "content_filter")
    assert choice["message"]["annotations"] and "service_tier" not in whole
    assert whole["usage"]["prompt_tokens_details"] == details["prompt_tokens_details"]
    counts = server.message().usage
    assert (counts.input_tokens, counts.cache_read_input_tokens) == (10, 40)
    assert server.response().output[0].content[0].refusal == "No"


def test_either_name_for_reasoning_is_read_once_and_blocks_open_on_real_data(gateway):
    both = delta(reasoning="2", reasoning_content="2")
    server = gateway([delta("", role="assistant"), delta(reasoning="r"), both, *chat_reply("c")])
    assert reasoning_of(server.choice()) == "r2"
    assert [block.type for block in server.message().content] == ["thinking", "text"]
    added = [
        e["item"]
        for e in server.frames("/v1/responses", {"input": "Hi"})
        if e["type"].endswith("item.added")
    ]
    assert [(item["content"], item.get("summary")) for item in added] == [([], []), ([], None)]


def test_signatures_make_the_round_trip_through_every_protocol(gateway):
    signed = [
        {"type": "thinking", "thinking": "hm", "signature": "sig"},
        {"type": "redacted_thinking", "data": "xyz"},
    ]
    deltas = [
        {"type": "thinking_delta", "thinking": "hm"},
        {"type": "signature_delta", "signature": "sig"},
    ]
    events = [
        *up.block(0, {"type": "thinking"}, *deltas),
        *up.block(1, signed[1]),
        *up.text_block(2, "a"),
    ]
    server = gateway(up.message_reply(*events), protocol="messages")
    expected = [*signed, {"type": "text", "text": "a"}]
    assert [block.to_dict() for block in server.message().content] == expected
    server.choice([*HI, server.choice().message.to_dict(), *HI])
    assert server.upstream.body["messages"][1]["content"] == expected
    server.response([*HI, *server.response().to_dict()["output"], *HI], store=False)
    assert server.upstream.body["messages"][1]["content"] == expected


def test_a_messages_upstreams_own_blocks_and_reasons_reach_a_messages_client(gateway):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    events = up.block(0, search, {"type": "input_json_delta", "partial_json": '{"q": 1}'})
    server = gateway(up.message_reply(*events, reason="pause_turn"), protocol="messages")
    message = server.message(tools=[{"type": "web_search_20250305", "name": "web_search"}])
    assert (message.content[0].input, message.stop_reason) == ({"q": 1}, "pause_turn")
    assert server.choice().finish_reason == "stop"
    server.call("/v1/messages", {"messages": HI, "max_tokens": 1}, {"anthropic-beta": "new"})
    assert server.upstream.requests[-1][0]["anthropic-beta"] == "new"


def test_images_cross_protocols_and_what_cannot_is_refused(gateway):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
    }
    part = {"type": "image_url", "image_url": {"url": IMAGE}}
    server = gateway(chat_reply("a"))
    server.message(user([{"type": "tool_result", "tool_use_id": "t", "content": [image]}]))
    assert server.upstream.body["messages"] == [
        {"role": "tool", "content": "", "tool_call_id": "t"},
        *user([part]),
    ]
    server = gateway(up.message_reply(*up.text_block(0, "a")), protocol="messages")
    server.choice(user([part]), presence_penalty=0)
    assert server.upstream.body["messages"] == user([image])
    for field in ({"n": 2}, {"seed": 0}, {"logprobs": True}, {"logit_bias": {"1": 1}}):
        assert server.call(CHAT, {"messages": HI, **field})[1]["error"]["param"] in field


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "text",
    ['{"error": {"message": "slow down", "code": 429}}', '{"detail": "slow down"}', "slow down"],
)
def test_an_error_keeps_its_status_message_and_retry_after(gateway, stream, text):
    server = gateway(lambda: web.Response(status=429, text=text, headers={"Retry-After": "7"}))
    for path in (CHAT, "/v1/messages"):
        with server.open(path, {"messages": HI, "max_tokens": 1, "stream": stream}) as response:
            error = json.load(response)["error"]
            assert (response.status, response.headers["Retry-After"]) == (429, "7")
            assert (error["message"], error["type"]) == ("slow down", "rate_limit_error")


@pytest.mark.parametrize("ending", [[], [0.05, Scripted.BREAK], [5]])
def test_a_stream_that_closes_breaks_or_stalls_gives_its_text_and_then_an_error(gateway, ending):
    server = gateway([delta("par"), *ending], silence_seconds=0.3)
    _, text, error, done = server.frames(CHAT, {"messages": HI, "stop": "rx"})[-4:]
    assert (text["choices"][0]["delta"], "error" in error, done) == (
        {"content": "r"},
        True,
        "[DONE]",
    )
    assert server.call(CHAT, {"messages": HI})[0] == (504 if ending == [5] else 502)


def test_a_finished_stream_that_never_closes_is_not_waited_for(gateway, monkeypatch):
    monkeypatch.setattr(attempt, "USAGE_WAIT_SECONDS", 0.05)
    ending = gateway([delta("a", finish="stop"), 30]).choice().ending
    assert ending == {"cause": "end_of_turn", "usage_estimated": True}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_closes_the_upstream_request_and_so_does_a_stop(gateway, stream):
    server = gateway([delta("a#"), 30])
    connection = send(server, {"messages": HI, "stream": stream})
    eventually(lambda: server.upstream.open)
    connection.close()
    eventually(lambda: not server.upstream.open, seconds=1)
    assert server.choice(stop="#").message.content == "a"
    eventually(lambda: not server.upstream.open, seconds=1)


def test_each_protocol_is_kept_alive_before_the_first_token(gateway, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.03)
    server = gateway([0.15, *chat_reply("a")])
    assert server.frames("/v1/messages", {"messages": HI, "max_tokens": 9})[0] == {"type": "ping"}
    assert [e["type"] for e in server.frames("/v1/responses", {"input": "Hi"})].count(
        "response.in_progress"
    ) > 2
    assert (
        server.choice().message.content
        == server.message().content[0].text
        == server.response().output_text
    )


def test_a_slow_client_slows_the_upstream(gateway):
    server = gateway([*[delta("x" * 50_000)] * 4000, DONE], repetition_detection=False)
    connection = send(server, {"messages": HI, "stream": True})
    time.sleep(1)
    assert 0 < server.upstream.written < 40 << 20
    connection.close()


def replicas(stack, urls):
    return stack.enter_context(serving(models={"model": {"upstream": urls}}))


@pytest.mark.parametrize(
    "failure", [lambda: web.Response(status=503), [delta("", role="assistant")], None]
)
def test_failover_comes_before_the_first_byte_and_the_failed_replica_rests(
    stack, upstream, failure
):
    bad, good = upstream(failure or []), upstream(chat_reply("ok"))
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    server = replicas(
        stack, [bad.url if failure else f"http://127.0.0.1:{closed.getsockname()[1]}/v1", good.url]
    )
    assert {server.choice(user(str(n))).message.content for n in range(20)} == {"ok"}
    assert len(bad.requests) == bool(failure)


def test_there_is_no_retry_after_text_or_a_refusal_and_the_last_replica_stays(stack, upstream):
    pair = [upstream([delta("par")]), upstream([delta("par")])]
    server = replicas(stack, [each.url for each in pair])
    for reply, status, tries in [
        ([delta("par")], 502, 1),
        (lambda: web.Response(status=400), 400, 1),
        ([], 502, 2),
        (chat_reply("a"), 200, 1),
    ]:
        for each in pair:
            each.reply, each.requests = reply, []
        assert server.call(CHAT, {"messages": HI})[0] == status
        assert sum(len(each.requests) for each in pair) == tries


def test_a_shared_prefix_keeps_to_one_replica_until_that_is_busy(stack, upstream):
    pair = [upstream(chat_reply("a")), upstream(chat_reply("b"))]
    server = replicas(stack, [each.url for each in pair])

    def ask(n):
        messages = [{"role": "system", "content": "Long rules. " * 200}, *user(str(n))]
        return server.call(CHAT, {"messages": messages})[1]["choices"][0]["message"]["content"]

    assert len(set(map(ask, range(10)))) == 1
    for each in pair:
        each.reply.insert(0, 1.5)
    with ThreadPoolExecutor(16) as pool:
        assert 5 <= list(pool.map(ask, range(16))).count("a") <= 11


def test_in_front_of_a_real_server_that_is_killed_in_mid_reply():
    from tests.conftest import SMALL

    with served(SMALL) as engine, served("--upstream", f"{engine.url}/v1") as front:
        assert [model.id for model in front.openai.models.list()] == [SMALL]
        asked = {
            "messages": user("What is the capital of France?"),
            "temperature": 0,
            "stop": "ari",
        }
        assert front.choice(**asked).message == engine.choice(**asked).message
        chunks = front.openai.chat.completions.create(
            model="m", messages=HI, stream=True, extra_body={"ignore_eos": True}
        )
        next(chunks)
        engine.process.kill()
        with pytest.raises(openai.APIError, match="upstream"):
            assert not any(chunk.choices[0].finish_reason for chunk in chunks)
        with open(f"/proc/{front.process.pid}/maps") as maps:  # noqa: PTH123
            assert not any("numpy" in line or "llvmlite" in line for line in maps)


def test_a_stopped_choice_is_not_waited_for(gateway):
    server = gateway([delta("a#"), delta("b", index=1, finish="stop"), *[delta("x"), 1] * 30])
    assert [choice.message.content for choice in server.chat(n=2, stop="#").choices] == ["a", "b"]


def test_history_is_sent_in_a_form_that_chat_servers_accept(gateway):
    server = gateway(chat_reply("a"))
    cut = {
        "role": "assistant",
        "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"q":"a'}}],
    }
    server.choice([*HI, cut, *HI])
    (sent,) = server.upstream.body["messages"][1]["tool_calls"]
    assert json.loads(sent["function"]["arguments"]) == {"unfinished_arguments": '{"q":"a'}
    server.message([*HI, {"role": "system", "content": "late"}], system="first")
    assert [entry["role"] for entry in server.upstream.body["messages"]] == [
        "system",
        "user",
        "user",
    ]


def test_a_citation_stays_with_its_own_block(gateway):
    citation = {
        "type": "web_search_result_location",
        "cited_text": "c",
        "encrypted_index": "e",
        "url": "u",
    }
    deltas = [
        {"type": "citations_delta", "citation": citation},
        {"type": "text_delta", "text": "b"},
    ]
    events = [*up.text_block(0, "a"), *up.block(1, {"type": "text", "text": ""}, *deltas)]
    message = gateway(up.message_reply(*events), protocol="messages").message()
    assert [(block.text, bool(block.citations)) for block in message.content] == [
        ("a", False),
        ("b", True),
    ]
