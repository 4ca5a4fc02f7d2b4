"""The habits of each kind of server, and what the gateway does about them."""

import base64
import json
import socket
import threading

import pytest
from aiohttp import web

from lastword import LastwordError
from tests.support import upstreams as up
from tests.support.serving import HI, serving, tool, user
from tests.support.upstreams import DONE, call, chat_reply, delta, usage

CHAT = "/v1/chat/completions"
THOUGHT = [*HI, {"role": "assistant", "content": "a", "reasoning_content": "hm"}, *HI]
OFF, BUDGET = {"type": "disabled"}, {"type": "enabled", "budget_tokens": 1024}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def refusal(message, status=400):
    return web.json_response({"error": {"message": message}}, status=status)


def others(body):
    return {
        k: v for k, v in body.items() if k not in ("model", "messages", "stream", "stream_options")
    }


@pytest.mark.parametrize(
    ("owner", "off", "budget"),
    [
        ("llamacpp", NO_THINKING, {"reasoning_budget_tokens": 1024}),
        ("vllm", NO_THINKING, {"thinking_token_budget": 1024}),
        ("library", {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
    ],
)
def test_the_kind_is_found_out_and_gets_its_own_spelling(gateway, owner, off, budget):
    server = gateway(chat_reply("a"))
    behind = server.upstream.pose_as(owner)
    server.choice(max_completion_tokens=5)
    assert others(behind.body) == {"max_tokens": 5}
    server.message(thinking=OFF, max_tokens=9)
    assert others(behind.body) == {"max_tokens": 9, **off}
    server.message(thinking=BUDGET, max_tokens=2000)
    assert budget.items() <= behind.body.items()


def test_an_upstream_is_asked_to_keep_the_special_tokens_that_a_format_reads(gateway):
    text = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>ok"
    server = gateway(chat_reply(*text), server="vllm", format="harmony")
    message = server.choice().message
    assert (message.reasoning_content, message.content) == ("hm", "ok")
    assert server.upstream.body["skip_special_tokens"] is False


def test_a_stated_kind_needs_no_question(gateway, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    server = gateway(chat_reply("a"), server="azure", api_key_env="KEY")
    server.choice(THOUGHT, max_tokens=5)
    headers, body = server.upstream.requests[-1]
    assert others(body) == {"max_completion_tokens": 5} and "hm" not in str(body)
    assert headers["api-key"] == "secret"
    code, body = server.call(CHAT, {"messages": HI, "thinking_token_budget": 8})
    assert (code, body["error"]["param"]) == (400, "thinking_token_budget")


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("stream_options", "Unrecognized request argument supplied: stream_options"),
        ("reasoning_content", "messages.1.assistant.reasoning_content: Extra inputs"),
        ("chat_template_kwargs", "property 'chat_template_kwargs' is unsupported"),
        ("max_tokens", "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
    ],
)
def test_an_addition_that_is_refused_is_left_out_from_then_on(gateway, field, message):
    def reply():
        is_there = f'"{field}"' in json.dumps(server.upstream.body)
        return refusal(message, 422) if is_there else chat_reply("a")

    server = gateway(reply)
    thought = {"type": "thinking", "thinking": "hm", "signature": "unsigned"}
    history = [*HI, {"role": "assistant", "content": [thought]}, *HI]
    for asked in (4, 7):  # Each call here asks three times, in as many ways.
        assert server.message(history, thinking=OFF, max_tokens=7).content[0].text == "a"
        assert len(server.upstream.requests) == asked
    assert 7 in others(server.upstream.body).values()


@pytest.mark.parametrize("message", ["max_tokens is too large", "top_k is unknown"])
def test_a_refusal_of_the_callers_own_field_stands(gateway, message):
    server = gateway(lambda: refusal(message))
    assert server.call(CHAT, {"messages": HI, "max_tokens": 9, "top_k": 1})[0] == 400
    assert len(server.upstream.requests) == 1


@pytest.mark.parametrize(
    "message",
    [
        "However, the model is loaded with context length of only 4096 tokens",
        "The prompt is longer than the maximum model length of 4096.",
        "the input length exceeds the context length",
        "The input token count (9) exceeds the maximum number of tokens allowed (8).",
    ],
)
def test_an_overflow_gets_the_standard_code(gateway, message):
    code, body = gateway(lambda: refusal(message, 500)).call(CHAT, {"messages": HI})
    assert (code, body["error"]["code"]) == (400, "context_length_exceeded")


def test_a_server_that_would_shorten_a_prompt_or_shift_its_context_is_not_let(gateway):
    def trial(body):
        assert body["truncate"] is False
        size = len(body["messages"][0]["content"])
        if size > 1000:
            return web.json_response(
                {"error": "the input length exceeds the context length"}, status=400
            )
        return {"prompt_eval_count": size}

    server = gateway(chat_reply("a", finish="length"))
    behind = server.upstream.pose_as("someone")
    behind.routes["/api/ps"] = {"models": [{"name": "model:latest", "context_length": 1000}]}
    behind.routes["/api/chat"] = trial
    code, body = server.call(CHAT, {"messages": user("x" * 1001)})
    assert (code, body["error"]["code"], behind.requests) == (400, "context_length_exceeded", [])
    assert server.choice(user("x" * 900), max_tokens=500).ending["cause"] == "context_full"
    assert behind.body["max_tokens"] == 100
    assert server.openai.models.list().data[0].max_model_len == 1000


def test_a_suffix_counts_toward_a_prompt_that_would_be_shortened(gateway):
    def trial(body):
        if len(body["prompt"] + body.get("suffix", "")) > 1000:
            return refusal("the input length exceeds the context length", 400)
        return {"prompt_eval_count": 1}

    server = gateway(lambda: refusal("it was sent", 418), server="ollama")
    server.upstream.routes["/api/ps"] = {"models": []}
    server.upstream.routes["/api/generate"] = trial
    code, body = server.call("/v1/completions", {"prompt": "a", "suffix": "x" * 1000})
    assert (code, body["error"]["code"]) == (400, "context_length_exceeded")


def test_a_server_that_may_have_lost_its_slot_is_told_to_unload(gateway):
    server, told = gateway([30], server="ollama", silence_seconds=0.2), []
    server.upstream.routes["/api/generate"] = lambda body: told.append(body) or {}
    assert server.call(CHAT, {"messages": HI})[0] == 504
    assert told == [{"model": "model", "keep_alive": 0}]


def test_tokens_and_the_context_come_from_the_upstream(gateway):
    server = gateway([delta("a#"), 30], detectors={"input": ["pii"]})
    behind = server.upstream.pose_as("llamacpp", meta={"n_ctx": 4096})
    behind.routes["/apply-template"] = lambda body: {
        "prompt": f"<{body['messages'][0]['content']}>"
    }
    behind.routes["/tokenize"] = lambda body: {"tokens": list(body["content"].encode())}
    behind.routes["/detokenize"] = lambda body: {"content": bytes(body["tokens"]).decode()}
    _, body = server.call("/tokenize", {"prompt": "ab"})
    assert body == {"tokens": [97, 98], "count": 2, "max_model_len": 4096}
    assert server.call("/detokenize", {"tokens": [97]})[1] == {"prompt": "a"}
    assert server.chat(user("12345"), stop="#").usage.prompt_tokens == 7


def test_text_to_tokenize_passes_the_input_policy_first(gateway):
    detectors = {"w": {"kind": "words", "words": ["secret"], "action": "block"}}
    server, seen = gateway([], {"detectors": detectors}, detectors={"input": ["w"]}), []
    server.upstream.routes["/tokenize"] = lambda body: seen.append(body) or {"tokens": [1]}
    assert server.call("/tokenize", {"prompt": "a secret"})[0] == 400 and not seen
    assert server.call("/tokenize", {"prompt": "a"})[1]["tokens"] == [1]


def test_a_lost_count_of_chinese_is_estimated_by_its_characters(gateway):
    counts = gateway([delta("a#"), 30]).chat(user("今天天气很好。" * 50), stop="#").usage
    assert 350 <= counts.prompt_tokens <= 450


@pytest.mark.parametrize("cache", [{}, {"cache": {}}])
def test_a_calls_signature_makes_the_round_trip_through_every_protocol(gateway, cache):
    signed = {"extra_content": {"google": {"thought_signature": "sig"}}}
    reply = [call('{"n":1}', "f", index=0, id="c", **signed), delta(finish="stop"), usage(), DONE]
    detectors = {"w": {"kind": "words", "words": ["secret"], "action": "redact"}}
    server = gateway(reply, {"detectors": detectors, **cache}, detectors={"output": ["w"]})

    def sent_back():
        return server.upstream.body["messages"][1]["tool_calls"][0]["extra_content"]

    server.choice([*HI, server.choice().message.to_dict(), *HI])
    assert sent_back() == signed["extra_content"]
    blocks = [block.to_dict() for block in server.message().content]
    server.message([*HI, {"role": "assistant", "content": blocks}, *HI])
    assert sent_back() == signed["extra_content"]
    server.response([*HI, *server.response().to_dict()["output"], *HI], store=False)
    assert sent_back() == signed["extra_content"]


def test_fragments_of_reasoning_details_and_audio_are_merged(gateway):
    def piece(**fields):
        return {"type": "reasoning.text", "index": 0, "format": "f", **fields}

    def audio(data, said):
        return delta(audio={"id": "x", "data": base64.b64encode(data).decode(), "transcript": said})

    sealed = {"type": "reasoning.encrypted", "data": "xyz", "id": "r", "format": "g"}
    reply = [
        *(delta(reasoning=text, reasoning_details=[piece(text=text)]) for text in ("on", "e")),
        delta(reasoning_details=[piece(signature="sig"), sealed]),
        *(audio(b"a", "H"), audio(b"bc", "i"), *chat_reply("a")),
    ]
    server = gateway(reply)
    message = server.call(CHAT, {"messages": HI})[1]["choices"][0]["message"]
    assert message["reasoning_details"] == [piece(text="one", signature="sig"), sealed]
    assert message["audio"] == {"id": "x", "data": "YWJj", "transcript": "Hi"}
    blocks = [block.to_dict() for block in server.message().content]
    assert blocks[0] == {"type": "thinking", "thinking": "one", "signature": "sig"}
    server.message([*HI, {"role": "assistant", "content": blocks}, *HI])
    assert server.upstream.body["messages"][1]["reasoning_details"] == [
        {"type": "reasoning.text", "text": "one", "signature": "sig"},
        sealed,
    ]


@pytest.mark.parametrize(("kind", "field"), [("other", "functions"), ("vllm", "tools")])
def test_the_older_functions_get_a_function_call(gateway, kind, field):
    server = gateway([call('{"n":1}', "f"), delta(finish="tool_calls"), usage(), DONE], server=kind)
    choice = server.choice(functions=[tool("f")["function"]])
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == {"name": "f", "arguments": '{"n":1}'}
    assert field in server.upstream.body


def test_a_messages_upstream_gets_only_schemas_that_it_takes(gateway):
    server = gateway(up.message_reply(*up.text_block(0, '{"a": 1}')), protocol="messages")
    server.choice(response_format={"type": "json_object"})
    assert "output_config" not in server.upstream.body and "JSON" in server.upstream.body["system"]
    schema = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 2}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    assert server.choice(response_format=wanted).ending["violations"][0]["keyword"] == "minimum"
    assert server.upstream.body["output_config"]["format"]["schema"] == {
        "type": "object",
        "properties": {"a": {"type": "integer", "description": '{"minimum":2}'}},
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("reason", "code"), [("server_timeout", 200), ("schema_enforcement_failed", 502)]
)
def test_a_messages_upstreams_newer_fields_stay_where_they_were(gateway, reason, code):
    used = {
        "type": "tool_use",
        "id": "t",
        "name": "f",
        "input": {"n": 1},
        "caller": {"type": "direct"},
    }
    reply = up.message_reply(*up.block(0, used), reason=reason)
    reply[-2]["context_management"] = edits = {"applied_edits": []}
    server = gateway(reply, protocol="messages")
    _, whole = server.call("/v1/messages", {"messages": HI, "max_tokens": 9})
    assert (whole["content"], whole["stop_reason"]) == ([used], reason)
    last = server.frames("/v1/messages", {"messages": HI, "max_tokens": 9})[-2]
    assert last["context_management"] == edits and "context_management" not in last["delta"]
    status, body = server.call(CHAT, {"messages": HI})
    assert status == code and "tool_calls'}" not in str(body)
    assert code != 200 or body["choices"][0]["finish_reason"] == "length"


def test_a_query_a_password_and_extra_headers_are_sent(stack, upstream, monkeypatch):
    monkeypatch.setenv("TENANT", "t")
    behind = upstream(chat_reply("a"))
    url = behind.url.replace("//", "//us:p%40ss@") + "/?api-version=1"
    table = {"upstream": url, "headers": {"X-Title": "x"}, "headers_env": {"X-Tenant": "TENANT"}}
    assert stack.enter_context(serving(models={"model": table})).choice().message.content == "a"
    headers, _ = behind.requests[-1]
    assert (behind.query, headers["x-title"], headers["x-tenant"]) == ("api-version=1", "x", "t")
    assert headers["authorization"] == f"Basic {base64.b64encode(b'us:p@ss').decode()}"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"upstream": "http://127.0.0.1:1/v1,http://127.0.0.1:2/v1"}, "several URLs"),
        ({"upstream": "http://u:p@127.0.0.1:1/v1", "api_key_env": "PATH"}, "both a key"),
        ({"upstream": "http://127.0.0.1:x/v1"}, "not valid"),
        ({"upstream": "http://127.0.0.1:1/v1", "server": "vlm"}, "one of: azure"),
        ({"upstream": "http://127.0.0.1:1/v1", "headers": {"a": "b\n"}}, "one line"),
        ({"upstream": "http://127.0.0.1:1/v1", "fallback": ["model"]}, "no other model"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_the_start(table, message):
    with pytest.raises(LastwordError, match=message), serving(models={"model": table}):
        pass


def test_the_proxy_variables_apply_but_never_to_loopback(stack, upstream, gateway, monkeypatch):
    proxy = upstream(chat_reply("proxied"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with monkeypatch.context() as patch:
        patch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        far = stack.enter_context(serving(models={"model": {"upstream": "http://far.invalid/v1"}}))
        near = gateway(chat_reply("direct"))
    for server, text in ((far, "proxied"), (near, "direct")):
        assert server.call(CHAT, {"messages": HI})[1]["choices"][0]["message"]["content"] == text


def test_a_request_that_was_read_is_not_sent_again(stack):
    listener, posts = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []

    def read_and_hang_up():
        with listener.accept()[0] as connection:
            posts.append(connection.recv(65536)[:4])

    for _ in range(2):
        threading.Thread(target=read_and_hang_up, daemon=True).start()
    table = {"upstream": f"http://127.0.0.1:{listener.getsockname()[1]}/v1", "server": "other"}
    server = stack.enter_context(serving(models={"model": table}))
    assert server.call(CHAT, {"messages": HI})[0] == 502 and posts == [b"POST"]
    socket.create_connection(listener.getsockname()).close()
