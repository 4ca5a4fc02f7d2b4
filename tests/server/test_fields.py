"""A field is honoured, passed on or refused by name, and other servers' history is read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lastword.protocols import chat
from lastword.protocols.codec import decode_body
from lastword.protocols.json_text import punctuation
from tests.support.scripted import EOS, scripted
from tests.support.serving import HI, serving, user
from tests.support.upstreams import chat_reply, message_reply, text_block

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
LORA = {"lora": [{"id": 0, "scale": 0.5}]}
REDACTING = {"detectors": {"output": {"pii": {"action": "redact"}}}}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Grass is green."}}
CITED = DOCUMENT | {"citations": {"enabled": True}}


def body_for(path, text="Hi"):
    return {
        CHAT: {"messages": user(text)},
        COMPLETIONS: {"prompt": text},
        MESSAGES: {"messages": user(text), "max_tokens": 9},
        RESPONSES: {"input": text},
    }[path]


def result(*content):
    return {"type": "tool_result", "tool_use_id": "c", "content": list(content)}


@pytest.fixture(scope="module")
def local():
    with serving(scripted("ok")) as server:
        yield server


EVERY_PROTOCOL = pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES])


@EVERY_PROTOCOL
def test_another_servers_field_is_refused_unless_it_does_nothing(local, path):
    for fields in (LORA, {"dry_multiplier": 0.8}, {"lora_path": "a"}, {"prompt_logprobs": 0}):
        status, reply = local.call(path, body_for(path) | fields)
        assert status == 400 and reply["error"]["message"].startswith(*fields)
    neutral = {"lora": [], "dry_multiplier": 0.0, "n_predict": -1, "no_stop_trim": False, "n": 1}
    assert local.call(path, body_for(path) | neutral)[0] == 200


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (MESSAGES, {"messages": user([CITED])}, "citations"),
        (MESSAGES, {"messages": user([result(CITED)])}, "citations"),
        (MESSAGES, {"container": "c"}, "container"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
        (MESSAGES, {"stop": ["a"]}, "stop"),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format"),
        (RESPONSES, {"max_tokens": 5}, "max_tokens"),
        (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(local, gateway, path, fields, name):
    for server in (local, gateway(chat_reply("a"))):
        status, reply = server.call(path, body_for(path) | fields)
        assert status == 400 and name in reply["error"]["message"]


def test_an_upstream_of_the_same_protocol_is_sent_them(gateway):
    server = gateway(chat_reply("a"))
    assert server.call(CHAT, {"messages": HI, **LORA, **REDACTING})[0] == 200
    assert server.upstream.body["lora"] == LORA["lora"]
    server = gateway(message_reply(*text_block(0, "a")), protocol="messages")
    cited = body_for(MESSAGES, [CITED])
    assert server.call(MESSAGES, cited)[0] == 200
    assert server.upstream.body["messages"] == cited["messages"]
    assert server.call(MESSAGES, cited | REDACTING)[0] == 400  # A citation quotes unchecked text.


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_sampling_options_work_on_every_protocol(gateway, path):
    server, options = gateway(chat_reply("a")), {"seed": 7, "top_k": 3, "presence_penalty": 0.5}
    assert server.call(path, body_for(path) | options)[0] == 200
    assert options.items() <= server.upstream.body.items()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"enable_thinking": False}, (False, None, None, True)),
        ({"thinking": {"type": "enabled", "budget_tokens": 5}}, (True, None, 5, True)),
        ({"reasoning": {"effort": "low", "exclude": True}}, (True, "low", None, False)),
        ({"reasoning": {"enabled": False}, "reasoning_effort": "high"}, (True, "high", None, True)),
        ({"reasoning": "other", "thinking": {"effort": []}}, (None, None, None, True)),
    ],
)
def test_other_vendors_reasoning_switches_are_honoured(fields, expected):
    read = chat.read({"messages": HI, **fields}).generation
    assert (
        read.thinking,
        read.reasoning_effort,
        read.thinking_budget,
        read.show_reasoning,
    ) == expected


@pytest.mark.parametrize(
    ("path", "name", "advice"),
    [
        (CHAT, "max_tokens", "leave it out"),
        (CHAT, "max_completion_tokens", "leave it out"),
        (COMPLETIONS, "max_tokens", "leave it out"),
        (RESPONSES, "max_output_tokens", "leave it out"),
        (MESSAGES, "max_tokens", "give a large number"),
    ],
)
def test_a_negative_limit_is_told_what_to_send(local, path, name, advice):
    status, reply = local.call(path, body_for(path) | {name: -1})
    assert status == 400 and name in reply["error"]["message"]
    assert advice in reply["error"]["message"]


@EVERY_PROTOCOL
def test_a_lone_surrogate_becomes_the_replacement_character(gateway, path):
    server = gateway(chat_reply("a"))
    assert server.call(path, body_for(path, "cut \ud83d"))[0] == 200
    assert '"cut \ufffd"' in json.dumps(server.upstream.body, ensure_ascii=False)


def test_the_counting_routes_take_a_lone_surrogate_too(local):
    routes = {"/tokenize": CHAT, f"{MESSAGES}/count_tokens": MESSAGES}
    for route, path in (routes | {f"{RESPONSES}/input_tokens": RESPONSES}).items():
        lone, replaced = (local.call(route, body_for(path, text)) for text in ("\ud83d", "\ufffd"))
        assert lone == replaced and lone[0] == 200


AWKWARD = st.lists(st.sampled_from(["\ud83d", "\udf35", "🌵", "ud83d", *'\\"[{,a'])).map("".join)


@given(AWKWARD)
def test_only_lone_surrogates_are_replaced(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert decode_body(json.dumps({"a": text}).encode()) == {"a": expected}


@pytest.mark.parametrize("shift", range(12))
def test_no_pair_is_broken_in_a_long_body(shift):
    text = "a" * shift + "🌵" * 12_000
    assert decode_body(json.dumps({"a": text + "\ud83d"}).encode()) == {"a": text + "\ufffd"}


@given(st.lists(AWKWARD, min_size=1, max_size=5), st.sampled_from([1, 1, 1, 9000]))
def test_punctuation_within_strings_is_not_counted(texts, copies):
    data = json.dumps(
        [{"k": text} for text in texts[: 1 if copies > 1 else None]] * copies
    ).encode()
    objects = len(json.loads(data))
    assert punctuation(data, exact_above=0) == (objects + 1, objects - 1)


def test_json_pasted_into_a_message_is_only_text(gateway):
    pasted = json.dumps([[]] * 1000)
    server = gateway(chat_reply("a"), {"limits": {"body_brackets": 100, "body_commas": 100}})
    assert server.call(CHAT, {"messages": user(pasted)})[0] == 200
    assert server.call(CHAT, {"messages": HI, "x": json.loads(pasted)})[0] == 413


def outline(server):
    """Each message that the upstream got: its role, its text, and the ids of its calls or result."""
    return [
        (
            m["role"],
            m["content"],
            m.get("tool_call_id") or [c["id"] for c in m.get("tool_calls", ())],
        )
        for m in server.upstream.body["messages"]
    ]


SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}


def searched(title):
    page = {"type": "web_search_result", "title": title, "encrypted_content": "opaque"}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]}
    return {"role": "assistant", "content": [SEARCH, found, {"type": "text", "text": "So."}]}


def test_messages_server_tool_blocks_are_read_as_calls_and_results(gateway):
    server = gateway(chat_reply("a"))
    used = {"type": "tool_use", "id": "c", "name": "ToolSearch", "input": {}}
    found = result(
        {"type": "tool_reference", "tool_name": "f"},
        {"type": "search_result", "title": "T", "source": "S", "content": [DOCUMENT]},
    )
    turns = [*HI, searched("Title"), *HI, {"role": "assistant", "content": [used]}, *user([found])]
    assert server.call(MESSAGES, {"messages": turns, "max_tokens": 9})[0] == 200
    assert outline(server) == [
        ("user", "Hi", []),
        ("assistant", "", ["s"]),
        ("tool", '[{"type":"web_search_result","title":"Title"}]', "s"),
        ("assistant", "So.", []),
        ("user", "Hi", []),
        ("assistant", "", ["c"]),
        ("tool", "The tool f is available.\nT\nS\nGrass is green.", "c"),
    ]


def test_responses_builtin_tool_items_are_read_as_calls_and_results(gateway):
    server, found = gateway(chat_reply("a")), {"type": "function", "name": "found"}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [found | {"name": "added"}]},
        *HI,
        {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "q"}},
        {"type": "mcp_call", "id": "m", "name": "f", "arguments": "{}", "output": "out"},
        {"type": "image_generation_call", "id": "i", "result": "AAAA"},
        {"type": "shell_call", "id": "x", "call_id": "s", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "a.py"}]},
        {"type": "tool_search_call", "id": "y", "arguments": {"query": "f"}},
        {"type": "tool_search_output", "id": "z", "tools": [found]},
    ]
    assert server.call(RESPONSES, {"input": items})[0] == 200
    results = {
        "w": '{"status":"completed"}',
        "m": '{"output":"out"}',
        "i": "{}",
        "s": '{"output":[{"stdout":"a.py"}]}',
        "tool_search": '{"tools":[{"type":"function","name":"found"}]}',
    }
    pairs = [[("assistant", "", [key]), ("tool", text, key)] for key, text in results.items()]
    assert outline(server)[1:] == [message for pair in pairs for message in pair]
    body = server.upstream.body
    called = body["messages"][1]["tool_calls"][0]["function"]
    assert called == {"name": "web_search", "arguments": '{"action":{"query":"q"}}'}
    assert [each["function"]["name"] for each in body["tools"]] == ["added", "found"]
    assert "AAAA" not in json.dumps(body)


def test_a_special_token_in_a_search_result_is_only_text(local):
    def count(title):
        body = {"messages": [*HI, searched(title), *HI]}
        return local.call(f"{MESSAGES}/count_tokens", body)[1]["input_tokens"]

    assert count(EOS) == count("x" * len(EOS))


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_detection_after_a_server_tool_names_the_right_message(gateway, path):
    server, address = gateway(chat_reply("a")), "ada@example.org"
    search = [{"type": "web_search_call", "id": "w"}, {"role": "assistant", "content": "So."}]
    history = {
        MESSAGES: {"messages": [*HI, searched("Title"), *user(address)], "max_tokens": 9},
        RESPONSES: {"input": [*HI, *search, *user(address)]},
    }
    reply = server.call(path, history[path] | {"detectors": {"input": {"pii": {}}}})[1]
    (found,) = reply["detections"]["input"]
    assert outline(server)[found["message_index"]] == ("user", address, [])
