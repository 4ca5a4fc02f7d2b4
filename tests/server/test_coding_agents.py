"""Requests in the shapes that Claude Code and Codex are described as sending."""

import json

import pytest

from tests.support.scripted import scripted
from tests.support.serving import serving, user

CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
UNREADABLE = "UNREADABLE_TOOL_RESULT"
PATCH = "*** Begin Patch\n*** End Patch"
CALL = f'\n{{"name": "apply_patch", "arguments": {json.dumps({"input": PATCH})}}}\n'
SCRIPT = "<think>", "Plan.", "</think>", "<tool_call>", CALL, "</tool_call>"


@pytest.fixture(params=["engine", "gateway"])
def server(request, stack):
    server = stack.enter_context(serving(scripted(*SCRIPT, context=4096)))
    if request.param == "engine":
        return server
    return stack.enter_context(serving(models={"*": {"upstream": f"{server.url}/v1"}}))


def claude_code(messages, **more):
    system = ["x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "You help with code."]
    return {
        "model": "claude-unknown",
        "max_tokens": 32000,
        "system": [{"type": "text", "text": text} | CACHED for text in system],
        "messages": messages,
        "tools": [
            {"name": "apply_patch", "input_schema": SCHEMA, "strict": True, "defer_loading": False}
        ],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "u"},
    } | more


def test_claude_code_probes_then_runs_a_tool_loop(server):
    with server.open("/", method="HEAD") as probe:
        assert probe.status == 200
    assert server.call("/v1/models?limit=1000")[1]["data"]
    headers = {
        "anthropic-version": "2023-06-01",
        "anthropic-beta": "claude-code-20250219,not-yet-invented",
        "Authorization": "Bearer dummy",
        "x-api-key": "dummy",
        "x-claude-code-session-id": "s",
    }
    path, messages = (
        "/v1/messages?beta=true",
        [*user("Fix it."), {"role": "system", "content": "Be brief."}],
    )
    assert (
        server.call(path, claude_code(messages, max_tokens=1), headers)[1]["stop_reason"]
        == "max_tokens"
    )
    counted = server.call("/v1/messages/count_tokens?beta=true", claude_code(messages), headers)[1]
    assert counted["input_tokens"] > 0
    assert server.frames(path, claude_code(messages))[-2]["delta"]["stop_reason"] == "tool_use"
    thought, call = blocks = server.call(path, claude_code(messages), headers)[1]["content"]
    assert thought["signature"] and call["input"] == {"input": PATCH}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Done"} | CACHED
    messages += [{"role": "assistant", "content": blocks}, *user([result])]
    assert server.call(path, claude_code(messages), headers)[0] == 200


def test_claude_code_is_told_of_an_overflow_in_its_words(server):
    status, body = server.call("/v1/messages", claude_code(user("x" * 5000), stream=True))
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert body["error"]["message"].startswith("prompt is too long: ")


def codex(text, *items):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    inner = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
    return {
        "model": "unknown",
        "instructions": "You help with code.",
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": said}]}
            for role, said in (("developer", "Stay in the folder."), ("user", text))
        ]
        + list(items),
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
            {"type": "namespace", "name": "files", "description": "", "tools": [inner]},
            {"type": "web_search"},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
    }


def test_codex_runs_a_custom_tool_and_replays_its_items_without_ids(server):
    events = server.frames("/v1/responses", codex("Fix it."))
    thought, call = items = [e["item"] for e in events if e["type"] == "response.output_item.done"]
    assert thought["encrypted_content"] and (call["type"], call["input"]) == (
        "custom_tool_call",
        PATCH,
    )
    first = events[-1]["response"]
    assert (
        first["id"] and {"input_tokens", "output_tokens", "total_tokens"} <= first["usage"].keys()
    )
    items = [{k: v for k, v in item.items() if k not in ("id", "status")} for item in items]
    output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    last = server.frames("/v1/responses", codex("Fix it.", *items, output))[-1]
    assert last["type"] == "response.completed"
    assert last["response"]["usage"]["input_tokens"] > first["usage"]["input_tokens"] + len(PATCH)


def test_codex_is_told_of_an_overflow_inside_the_stream(server):
    last = server.frames("/v1/responses", codex("x" * 5000))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )


def test_an_image_in_a_tool_result_becomes_a_note_and_a_warning(saying):
    server, url = saying("ok"), "data:image/png;base64,AAAA"
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
    }
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [image]}
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    in_chat = [{"type": "text", "text": "Seen:"}, {"type": "image_url", "image_url": {"url": url}}]
    output = [{"type": "input_image", "image_url": url}]
    chat = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "c", "content": in_chat}]
    blocks = [*user("Hi"), {"role": "assistant", "content": [use]}, *user([result])]
    items = [{"type": "function_call", "call_id": "c", **call["function"]}]
    items += [{"type": "function_call_output", "call_id": "c", "output": output}]
    for path, body in (
        ("/v1/chat/completions", {"messages": chat}),
        ("/v1/messages", {"messages": blocks, "max_tokens": 9}),
        ("/v1/responses", {"input": items}),
    ):
        status, reply = server.call(path, body)
        assert (status, [each["type"] for each in reply["warnings"]]) == (200, [UNREADABLE])
        assert UNREADABLE in json.dumps(server.frames(path, body))
    tokens = server.call("/tokenize", {"messages": chat})[1]["tokens"]
    assert "Seen:\n[Image left out" in server.backend.preparer.tokenizer.decode(tokens)
    status, reply = server.call("/v1/messages", {"messages": user([image]), "max_tokens": 9})
    assert status == 400 and "reads only text" in reply["error"]["message"]
