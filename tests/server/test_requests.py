import json
import threading

import pytest

from tests.support.scripted import scripted
from tests.support.serving import HI, eventually, serving, tool

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server():
    with serving(scripted("ok"), limits={"body_bytes": 4 << 20}) as server:
        yield server


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


DEEP_GRAMMAR = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}?\n' for n in range(9999)) + 'r9999: "b"'


def schema(value, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value, **more}}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "wizard"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"stop": [str(i) for i in range(65)]}, "stop"),
        ({"stop": "x" * 1025}, "stop"),
        ({"stop": [3]}, "stop"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"stop_token_ids": [99999]}, "stop_token_ids"),
        ({"best_of": 3}, "best_of"),
        ({"guided_json": {"type": "object"}}, "guided_json"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool("f")], "tool_choice": tool("g")}, "tool_choice"),
        ({"tools": [tool("f"), tool("f")]}, "tools"),
        ({"tools": [tool('f"}')]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tools": [tool("f", {"a": {"type": "thing"}}, strict=True)]}, "tools"),
        (schema({"type": "thing"}, strict=True), "response_format"),
        (schema({"$ref": "#/missing"}, strict=True), "response_format"),
        (schema({"type": "integer", "minimum": 3, "maximum": 2}, strict=True), "response_format"),
        (schema({"type": "array", "uniqueItems": True}, strict=True), "response_format"),
        (
            schema({"properties": dict.fromkeys(map(str, range(30_000)), True)}, strict=True),
            "response_format",
        ),
        (schema(nested(64)), "response_format"),
        (schema({"description": "x" * 2**20}), "response_format"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "what"}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": DEEP_GRAMMAR}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_refused_by_name(server, fields, param, stream):
    status, body = server.call(CHAT, {"messages": HI, "stream": stream, **fields})
    assert (status, body["error"]["param"]) == (400, param), body
    assert body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"a": "\xff"}', b'{"a": "\\ud80"}', b'{"a":' + b"[" * 100_000],
    ids=range(6),
)
def test_a_body_that_is_not_a_json_object_is_refused(server, body):
    assert server.call(CHAT, body)[0] == 400


@pytest.mark.parametrize("prompt", ["", [], [[]], [-1], [99999], [1, "a"], ["a"] * 257, None])
def test_a_bad_prompt_is_refused(server, prompt):
    status, body = server.call("/v1/completions", {"prompt": prompt})
    assert (status, body["error"]["param"]) == (400, "prompt")


def test_nulls_extras_and_a_byte_order_mark_change_nothing(server):
    from lastword.protocols.chat.request import ChatRequest

    body = dict.fromkeys(ChatRequest.__struct_fields__) | {"best_of": 1, "user": "u", "new": {}}
    body["messages"] = [{"role": "user", "content": "Hi", "tool_calls": None, "name": None}]
    _, reply = server.call(CHAT, b"\xef\xbb\xbf" + json.dumps(body, indent=1).encode())
    assert reply["choices"][0]["message"]["content"] == "ok"


def test_an_oversized_body_and_an_unknown_route_get_the_envelope(server):
    status, body = server.call(CHAT, b" " * (5 << 20))
    assert status == 413 and "4194304" in body["error"]["message"]
    assert server.call("/v1/nothing")[1]["error"]["message"] == "Not Found"


def test_a_huge_prompt_is_refused_without_tokenizing_it_all(server):
    _, body = server.call("/v1/completions", {"prompt": "x" * (3 << 20)})
    assert body["error"]["code"] == "context_length_exceeded"


def test_too_many_waiting_requests_get_429(saying):
    server = saying("a", delay=0.3, capacity=1)
    first = threading.Thread(target=server.call, args=(CHAT, {"messages": HI}))
    first.start()
    eventually(lambda: server.backend.engine._open)
    with server.open(CHAT, {"messages": HI}) as response:
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
    first.join()


def test_with_several_models_an_unknown_name_lists_them():
    with serving({"a": scripted("A"), "b": scripted("B")}) as server:
        assert [model.id for model in server.openai.models.list()] == ["a", "b"]
        assert server.choice(model="b").message.content == "B"
        status, body = server.call(CHAT, {"model": "c", "messages": HI})
        assert status == 404 and "a, b" in body["error"]["message"]


def test_ready_follows_the_engine(saying):
    server = saying("a")
    assert (server.call("/health")[0], server.call("/ready")[0]) == (200, 200)
    server.backend.engine.close()
    assert (server.call("/health")[0], server.call("/ready")[0]) == (200, 503)
    assert server.call(CHAT, {"messages": HI})[0] == 503
