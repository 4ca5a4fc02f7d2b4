"""Every route, given valid bodies with parts replaced, moved or removed: no 500, and no hang."""

import copy
import json
import logging
import os
import random
import re
from collections import Counter
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from aiohttp import web

from tests.support.detectors import DetectorServer
from tests.support.scripted import scripted
from tests.support.serving import in_thread, serving, tool

ROUNDS = int(os.environ.get("ROUNDS", 120))
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"$ref": "#/$defs/b"}, "maxItems": 2}},
    "$defs": {"b": {"anyOf": [{"enum": [1, "x"]}, {"type": "string", "pattern": "^a$"}]}},
    "required": ["a"],
}
DETECTORS = {"pii": {"action": "redact", "threshold": 0.5}}
COMMON = {"model": "m", "stream": False, "temperature": 0, "top_p": 1, "top_k": 3}
GUARDED = COMMON | {"detectors": {"input": DETECTORS, "output": {"secrets": {}}}}
OPENAI = GUARDED | {"max_tokens": 9, "min_tokens": 1, "n": 2, "stop": ["b"], "seed": 1}
OPENAI |= {"logit_bias": {"5": 1}, "stop_token_ids": [7], "repetition_penalty": 1.1}
OPENAI |= {"stream_options": {"include_usage": True}, "frequency_penalty": 0.1, "min_p": 0}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Mail a@b.org"}], "name": "n"},
    {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
]
CHAT = OPENAI | {
    "messages": TURNS,
    "tools": [tool("f", {"a": {"type": "integer"}}, strict=True, description="d")],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
    "chat_template_kwargs": {"enable_thinking": True, "documents": [{"text": "t"}]},
    "thinking_token_budget": 2,
    "logprobs": True,
    "top_logprobs": 1,
}
COMPLETION = OPENAI | {"prompt": ["a", "b"], "echo": True, "logprobs": 1}
COMPLETION |= {"structured_outputs": {"regex": "a+", "choice": None, "grammar": None}}
BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": "s"},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"title": "t"}]},
    {"type": "tool_use", "id": "c", "name": "f", "input": {"a": [1]}},
]
FOUND = [
    {"type": "text", "text": "1"},
    {"type": "tool_reference", "tool_name": "f"},
    {"type": "search_result", "source": "s", "content": "a", "citations": {"enabled": False}},
]
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": FOUND}
MESSAGE = GUARDED | {
    "max_tokens": 9,
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        TURNS[1],
        {"role": "assistant", "content": BLOCKS},
        {"role": "user", "content": [RESULT]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA, "type": "custom"}],
    "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2, "display": "omitted"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "stop_sequences": ["b"],
}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
RESPONSE = GUARDED | {
    "max_output_tokens": 9,
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"text": "Hm"}], "encrypted_content": "e30="},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}", "namespace": "n"},
        {"type": "function_call_output", "call_id": "c", "output": "1"},
        {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "x"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [FUNCTION]},
        {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": "start: /a/"}},
    ],
    "tool_choice": {"type": "custom", "name": "g"},
    "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "include": ["reasoning.encrypted_content"],
    "previous_response_id": None,
    "metadata": {"a": "b"},
}
DETECTION = {"detectors": {"pii": {"threshold": 0.5}}}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETION,
    "/v1/messages": MESSAGE,
    "/v1/messages/count_tokens": MESSAGE,
    "/v1/responses": RESPONSE,
    "/tokenize": CHAT,
    "/v1/responses/input_tokens": {
        "input": [
            {"type": "additional_tools", "tools": [{"type": "function", "name": "f"}]},
            {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "q"}},
            {"type": "mcp_approval_request", "id": "a", "name": "f", "arguments": "{}"},
            {"type": "mcp_approval_response", "approval_request_id": "a", "approve": True},
            {"type": "computer_call_output", "call_id": "c", "output": {"text": "a"}},
            {"type": "tool_search_output", "call_id": "t", "tools": []},
        ],
        "detectors": {"input": DETECTORS},
    },
    "/detokenize": {"tokens": [1, 2], "model": "m"},
    "/api/v2/chat/completions-detection": CHAT
    | {"detectors": {"output": DETECTORS}, "logprobs": None, "top_logprobs": None},
    "/api/v2/text/completions-detection": COMPLETION,
    "/api/v2/text/detection/content": DETECTION | {"content": "a@b.org"},
    "/api/v2/text/detection/stream-content": DETECTION | {"content": "a@b.org. And"},
    "/api/v2/text/detection/chat": {
        "detectors": {"text_chat": {"threshold": 0.5}},
        "messages": TURNS,
        "tools": [],
    },
    "/api/v2/text/detection/context": {
        "detectors": {"text_context_doc": {"threshold": 0.5}},
        "content": "a",
        "context_type": "docs",
        "context": ["b"],
    },
    "/api/v2/text/detection/generated": {
        "detectors": {"text_generation": {"threshold": 0.5}},
        "prompt": "a",
        "generated_text": "b",
    },
}
CUT = {"truncate": True, "truncate_prompt_tokens": 9, "detectors": {"input": DETECTORS}}
RERANK = CUT | {"model": "rerank", "query": "a", "documents": ["a@b.org", {"text": "b"}]}
RETRIEVAL_BODIES = {
    "/v1/embeddings": CUT
    | {"model": "embed", "input": ["a", "b"], "dimensions": 8, "input_type": "query"},
    "/v1/rerank": RERANK | {"top_n": 1, "max_tokens_per_doc": 4, "return_documents": True},
    "/v2/rerank": RERANK,
}
NOT_IN_MESSAGES = {
    "n",
    "seed",
    "logit_bias",
    "min_tokens",
    "stop_token_ids",
    "logprobs",
    "top_logprobs",
}
NOT_IN_MESSAGES |= {"repetition_penalty", "frequency_penalty", "min_p", "chat_template_kwargs"}
ODD = [
    *(None, True, False, 0, -1, 1, 2**31, 2**63, -(2**70), 10**400, 1e308, 1e-320, 0.5),
    *(
        "",
        " ",
        "\0",
        "\r\n",
        "é" * 300,
        "🦜",
        "\ud800",
        "{",
        "{{ 1/0 }}",
        "<think>",
        "<|eos|>",
        "(",
        "#",
    ),
    *(
        "[" * 5000,
        '{"a":' * 900 + "1" + "}" * 900,
        "1e999",
        '"\\ud800"',
        '{"a": "\\ud800"}',
        "user",
    ),
    *([], [[]], [None], [""], [-1], {}, {"": None}, {"type": None}, {"type": []}, {"$ref": "#"}),
    json.loads('{"a":' * 150 + "1" + "}" * 150),
]
SCRIPT = "<think>", "a", "</think>", "<tool_call>", '{"name": "f", "arguments": {}}', "</tool_call>"


def places(value):
    for key in (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    ):
        yield value, key
        yield from places(value[key])


def mutated(body, rng):
    body = json.loads(json.dumps(body))
    if "stream" in body:
        body["stream"] = rng.random() < 0.5
    for _ in range(rng.randint(1, 3)):
        listed = list(places(body)) or [({0: 0}, 0)]
        (holder, key), (other, its_key) = rng.choices(listed, k=2)
        holder[key] = copy.deepcopy(rng.choice([*ODD, *[other[its_key]] * 8]))
        if rng.random() < 0.2:
            del holder[key]
    return body


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        remote = {
            "kind": "remote",
            "url": stack.enter_context(in_thread(DetectorServer().listening())).url,
        }
        kinds = "text_chat", "text_context_doc", "text_generation"
        config = {"detectors": {kind: remote | {"type": kind} for kind in kinds}}
        engine = stack.enter_context(serving(scripted(*SCRIPT, context=700), **config))
        yield {"engine": engine} | {
            protocol: stack.enter_context(
                serving(
                    models={"*": {"upstream": f"{engine.url}/v1", "protocol": protocol}},
                    cache={},
                    **config,
                )
            )
            for protocol in ("chat", "messages")
        }


def check_mutations(server, path, valid, caplog):
    rng = random.Random(path)
    kind = "application/x-ndjson" if "stream-content" in path else "application/json"
    statuses = Counter()
    for _ in range(ROUNDS):
        body = mutated(valid, rng)
        with server.open(path, body, {"Content-Type": kind}) as response:
            text = response.read().decode()
        statuses[response.status] += 1
        faults = [record.message for record in caplog.records if record.levelno >= logging.ERROR]
        assert response.status < 500 and not faults, (json.dumps(body), text, faults)
        if response.headers.get_content_type() == "text/event-stream":
            ends = (
                "[DONE]",
                "message_stop",
                "event: error",
                "response.completed",
                "response.incomplete",
            )
            assert any(end in text for end in (*ends, "response.failed"))
    return statuses


@pytest.mark.parametrize("backend", ["engine", "chat", "messages"])
@pytest.mark.parametrize("path", BODIES)
def test_no_body_is_an_internal_error(servers, backend, path, caplog):
    body = BODIES[path]
    if backend == "messages":
        body = {name: value for name, value in body.items() if name not in NOT_IN_MESSAGES}
    statuses = check_mutations(servers[backend], path, body, caplog)
    impossible = ("tokenize" in path and backend != "engine") or (
        "prompt" in body and backend == "messages"
    )
    assert statuses[200] or impossible


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
def test_no_body_breaks_a_real_chat_template(granite, path, caplog):
    assert check_mutations(granite, path, BODIES[path], caplog)[200]


@pytest.mark.parametrize("path", RETRIEVAL_BODIES)
def test_no_body_breaks_a_real_encoder(retrieval, path, caplog):
    assert check_mutations(retrieval, path, RETRIEVAL_BODIES[path], caplog)[200]


def test_every_route_is_covered_and_no_path_is_an_internal_error(servers):
    routes = servers["engine"].app.router.routes()
    table = [web.RouteDef(r.method, r.resource.canonical, r.handler, {}) for r in routes]
    with_bodies = {
        route.path for route in table if route.method == "POST" and "{" not in route.path
    }
    assert with_bodies == {*BODIES, *RETRIEVAL_BODIES}
    texts = [quote(odd[:200], errors="surrogatepass") for odd in ODD if isinstance(odd, str)]
    for route in (route for route in table if route.path not in with_bodies):
        for server in servers.values():
            for text in texts:
                path = re.sub(r"\{.*\}", text, route.path) + f"?model={text}"
                with server.open(path, None, {"x-api-key": text}, route.method) as response:
                    assert response.status < 500, path
