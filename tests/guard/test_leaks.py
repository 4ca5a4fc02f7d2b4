"""A value in any spelling and any place gets to no client, upstream or store, and spoils no JSON."""

import json
import random
import re
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lastword.backends.stores import MemoryStore
from lastword.core.request import Thought
from lastword.protocols.responses.request import decrypted, encrypted_content
from tests.support import upstreams as up
from tests.support.detectors import DetectorServer
from tests.support.serving import HI, in_thread, serving, tool, user
from tests.support.turns import cut

CHAT = "/v1/chat/completions"
CARD = "4111 1111 1111 1111"
KEY = "gh" + "p_" + "Zq9x" * 9
TRACES = re.compile(r"1111|１１１１|uff11|2671|example\.|Zq9x|kiwi|\\u006biwi|%6Biwi", re.I)
"""Found in every spelling of every value below, and nowhere else."""
IDS_AND_TIMES = re.compile(r'[0-9a-f]{24}|(?<![\w-])[\w-]{24}(?![\w-])|"created_at":[\d.]+')
VALUES = [
    *(
        CARD.replace(" ", gap)
        for gap in (" ", "", "\u00a0", "\u202f", "\u2011", "\u2013", "\u200b ")
    ),
    CARD.translate({ord(digit): 0xFF10 + int(digit) for digit in "14"}),
    "415-555-2671",
    "415\u2011555\u20112671",
    "ada@example.org",
    "ada%40example.org",
    "jose\u0301@example.org",
    f"\x1b[31m{KEY}\x1b[0m",
    f"token%20{KEY}",
    "kiwi fruit",
    "kiwi\nfruit",
    "%6Biwi fruit",
]
FILLERS = [
    "Ada\n",
    "tab\t",
    'a "quote" ',
    "back\\slash ",
    "é🌵 ",
    "{[",
    "Done. ",
    "x" * 70 + " ",
    "50% ",
]
TEXTS = st.tuples(st.sampled_from(FILLERS), st.sampled_from(VALUES), st.sampled_from(FILLERS))
TEXTS = TEXTS.map(lambda parts: f"{parts[0]}{parts[1]} {parts[2]}")


def nested(inner):
    dumped = st.tuples(inner, st.booleans()).map(lambda p: json.dumps([p[0]], ensure_ascii=p[1]))
    keyed = st.dictionaries(st.sampled_from("abc"), inner, min_size=1, max_size=2)
    return st.lists(inner, min_size=1, max_size=3) | keyed | dumped


DATA = st.recursive(TEXTS | st.just(4111111111111111) | st.just(1.5), nested, max_leaves=4)
DOCUMENTS = st.tuples(DATA, st.booleans()).map(lambda p: json.dumps({"k": p[0]}, ensure_ascii=p[1]))


def outline(value):
    """A value's structure, also that of JSON within its strings. It raises if any of that is broken."""
    if isinstance(value, str) and value.startswith("[") and not value.startswith("[REDACTED]"):
        return "json", outline(json.loads(value))
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    return list(map(outline, value)) if isinstance(value, list) else value == 1.5


class Rig:
    """A gateway for each action, in front of a Chat and a Messages upstream and a remote detector."""

    def __init__(self, stack, monkeypatch):
        self.stored, put = [], MemoryStore.put

        async def watched(store, caller, entry, needed=()):
            self.stored += [record.value.decode() for record in (entry, *needed)]
            return await put(store, caller, entry, needed)

        monkeypatch.setattr(MemoryStore, "put", watched)
        remote = stack.enter_context(in_thread(DetectorServer(pattern=r"kiwi\sfruit").listening()))
        self.upstream = stack.enter_context(in_thread(up.Scripted([]).listening()))
        detectors, models = {}, {}
        for action in ("redact", "block"):
            kinds = {"pii": {}, "secrets": {}, "remote": {"url": remote.url, "max_chunk": 64}}
            own = {
                f"{kind}-{action}": {"kind": kind, "action": action, **more}
                for kind, more in kinds.items()
            }
            detectors |= own
            for side in ("input", "output"):
                for protocol in ("chat", "messages"):
                    table = {"upstream": self.upstream.url, "protocol": protocol}
                    models[f"{side}-{action}-{protocol}"] = table | {"detectors": {side: list(own)}}
        self.server = stack.enter_context(serving(models=models, detectors=detectors, cache={}))
        self.serial = 0

    def ask(self, path, body, reply=None):
        """The whole reply. Each request is new to the cache."""
        self.serial += 1
        self.upstream.reply = reply or self.saying(body["model"], ["ok"])
        limit = "max_output_tokens" if "responses" in path else "max_tokens"
        status, whole = self.server.call(path, body | {limit: 5000 + self.serial})
        assert status == 200, whole
        return whole

    def saying(self, model, pieces):
        if model.endswith("messages"):
            return up.message_reply(*up.text_block(0, *pieces))
        return up.chat_reply(*pieces)

    def traces(self):
        """What the upstream and the stores have been given since the last call."""
        seen = [
            json.dumps(body, ensure_ascii=False) for _, body in self.upstream.requests
        ] + self.stored
        seen += [decrypted(each).text for each in re.findall(r"lastword1:[\w+/=]+", "".join(seen))]
        self.upstream.requests.clear()
        self.stored.clear()
        return [text for text in seen if TRACES.search(IDS_AND_TIMES.sub("", text))]


@pytest.fixture(scope="module")
def rig():
    with ExitStack() as stack, pytest.MonkeyPatch.context() as monkeypatch:
        yield Rig(stack, monkeypatch)


ASKS = {
    CHAT: ({"messages": HI}, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/completions": ({"prompt": "Hi"}, lambda reply: reply["choices"][0]["text"]),
    "/v1/messages": ({"messages": HI}, lambda reply: "".join(b["text"] for b in reply["content"])),
    "/v1/responses": (
        {"input": "Hi"},
        lambda reply: "".join(part["text"] for item in reply["output"] for part in item["content"]),
    ),
}


@settings(max_examples=250)
@given(
    DOCUMENTS,
    st.sampled_from(list(ASKS)),
    st.sampled_from(["redact", "block"]),
    st.integers(0, 999),
)
def test_a_json_answer_leaks_nothing_stays_valid_and_is_the_same_however_it_is_cut(
    rig, document, path, action, seed
):
    rng, (body, text_of) = random.Random(seed), ASKS[path]
    body = body | {"model": f"output-{action}-chat"}
    pieces = cut(document, rng.sample(range(2000), rng.randrange(80)))
    whole, in_pieces = (rig.ask(path, body, up.chat_reply(*each)) for each in ([document], pieces))
    assert (text_of(whole), whole.get("detections")) == (
        text_of(in_pieces),
        in_pieces.get("detections"),
    )
    assert not TRACES.search(text_of(whole)) and not rig.traces()
    if action == "redact":
        assert outline(json.loads(text_of(whole))) == outline(json.loads(document))
    for result in (whole.get("detections") or {"output": [{"results": []}]})["output"][0][
        "results"
    ]:
        assert TRACES.search(document[result["start"] : result["end"]])


@settings(max_examples=100)
@given(DOCUMENTS, st.integers(0, 999))
def test_a_calls_arguments_do_too(rig, document, seed):
    first, *rest = filter(None, cut(document, random.Random(seed).sample(range(2000), 30)))
    reply = [
        up.call(first, "f", id="c"),
        *map(up.call, rest),
        up.delta(finish="tool_calls"),
        up.DONE,
    ]
    whole = rig.ask(CHAT, {"messages": HI, "model": "output-redact-chat"}, reply)
    arguments = whole["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]
    assert not TRACES.search(arguments) and not rig.traces()
    assert outline(json.loads(arguments)) == outline(json.loads(document))


def places(text, document):
    """Bodies that each hold the text, or the JSON document, in one place."""
    data, schema = json.loads(document), {"type": "object", "description": text}
    called = {"id": "c", "type": "function", "function": {"name": "f", "arguments": document}}
    used = {"type": "tool_use", "id": "c", "name": "f", "input": data}
    unknown = [
        {"new_field": data},
        {"new_field": {text: 1}},
        {text: True},
        {"metadata": {"note": text}},
    ]
    bodies = {
        CHAT: [
            {"messages": [*HI, {"role": "tool", "tool_call_id": "c", "content": document}]},
            {"messages": [*HI, {"role": "assistant", "tool_calls": [called]}]},
            {"messages": [{"role": "user", "content": "Hi", "note": text}]},
            {"messages": user([{"type": "text", "text": "a", "more": data}, {"type": text}])},
            {
                "messages": user(
                    [{"type": "image_url", "image_url": {"url": f"http://a/?q={quote(text)}"}}]
                )
            },
            {"messages": [{"role": "assistant", "reasoning_details": [{"text": text}]}, *HI]},
            {"tools": [tool("f", {"a": schema})]},
            {"guided_choice": ["a", text]},
            {"structured_outputs": {"choice": [text]}},
            {"stop": [text]},
        ],
        "/v1/completions": [{"prompt": text}, {"prompt": [document]}, {"suffix": text}],
        "/v1/messages": [
            {"system": [{"type": "text", "text": text}]},
            {"messages": user([{"type": "tool_result", "tool_use_id": "c", "content": document}])},
            {"messages": [*HI, {"role": "assistant", "content": [used]}]},
            {"messages": user([{"type": "document", "source": {"type": "text", "data": text}}])},
            {
                "messages": user(
                    [{"type": "document", "source": {"type": "text", "data": "a"}, "title": text}]
                )
            },
            {"tools": [{"name": "f", "input_schema": schema, "input_examples": [data]}]},
            {"messages": user([{"type": "search_result", "source": text, "content": []}])},
            {"messages": user([{"type": "tool_reference", "tool_name": text}])},
            {"messages": user([{"type": "web_fetch_tool_result", "content": {"is_error": text}}])},
        ],
        "/v1/responses": [
            {"input": text},
            {"instructions": text},
            {"input": [{"type": "web_search_call", "action": {"query": text}}]},
            {"input": [{"type": "mcp_call", "arguments": document, "output": document}]},
            {"input": [{"type": "shell_call_output", "output": [{"image_url": f"data:, {text}"}]}]},
            {"input": [{"type": "function_call_output", "call_id": "c", "output": document}]},
            {
                "input": [
                    {"type": "reasoning", "encrypted_content": encrypted_content(Thought(text))},
                    *HI,
                ]
            },
            {
                "tools": [
                    {
                        "type": "namespace",
                        "name": "n",
                        "tools": [{"type": "custom", "name": "f", "description": text}],
                    }
                ]
            },
        ],
    }
    return [
        (path, ASKS[path][0] | body) for path, own in bodies.items() for body in (*own, *unknown)
    ]


@settings(max_examples=12)
@given(
    TEXTS,
    st.tuples(TEXTS, DATA).map(lambda pair: json.dumps({"k": pair})),
    st.sampled_from(["redact", "block"]),
)
def test_no_place_in_a_request_gets_a_value_to_the_upstream_or_a_store(rig, text, document, action):
    for path, body in places(text, document):
        protocol = "messages" if "messages" in path else "chat"
        reply = rig.ask(path, body | {"model": f"input-{action}-{protocol}"})
        assert reply["warnings"][0]["type"] == "UNSUITABLE_INPUT", body
        assert bool(rig.upstream.requests) == (action == "redact"), body
        assert not rig.traces(), body


@settings(max_examples=30)
@given(
    st.lists(TEXTS | st.just("Harmless."), min_size=1, max_size=4),
    st.sampled_from(["redact", "block"]),
)
def test_a_responses_chain_keeps_only_what_was_let_through(rig, turns, action):
    previous = None
    for text in turns:
        body = {"model": f"input-{action}-chat", "input": text, "previous_response_id": previous}
        reply = rig.ask("/v1/responses", body | {"instructions": text})
        is_blocked = action == "block" and text != "Harmless."
        assert reply["status"] == ("incomplete" if is_blocked else "completed")
        previous = reply["id"]
        assert rig.server.call(f"/v1/responses/{previous}")[1]["status"] == reply["status"]
    rig.ask(
        "/v1/responses",
        {"model": "output-block-chat", "input": "Go on.", "previous_response_id": previous},
    )
    users = [each for each in rig.upstream.body["messages"] if each["role"] == "user"]
    assert len(users) == 1 + (len(turns) if action == "redact" else turns.count("Harmless."))
    assert not rig.traces()


@pytest.mark.parametrize("action", ["redact", "report"])
def test_no_value_in_one_long_line_is_missed_at_a_chunks_edge(gateway, detector, action):
    remote = detector(pattern=r"[a-z]+\d+@example\.org")
    records = json.dumps(
        [{"mail": f"person{n}@example.org"} for n in range(200)], separators=(",", ":")
    )
    config = {"detectors": {"far": {"kind": "remote", "url": remote.url, "action": action}}}
    server = gateway(up.chat_reply(*re.findall(".{1,7}", records)), config)
    reply = server.chat(user(records), detectors={"input": {"far": {}}, "output": {"far": {}}})
    expected = [match.span() for match in re.finditer(r"person\d+@example\.org", records)]
    for side in ("input", "output"):
        assert [
            (each["start"], each["end"]) for each in reply.detections[side][0]["results"]
        ] == expected
    if action == "redact":
        assert json.loads(reply.choices[0].message.content) == [{"mail": "[REDACTED]"}] * 200


@pytest.mark.parametrize(
    ("settings_", "text", "shown"),
    [
        (
            {"kind": "words", "words": ["tango"]},
            r"C:\tango or t%61ngo",
            r"C:[REDACTED] or [REDACTED]",
        ),
        ({"kind": "regex", "pattern": "%40|josé"}, "a%40 jose\u0301!", "a[REDACTED] [REDACTED]!"),
        (
            {"kind": "regex", "pattern": "K-[0-9]+", "max_match": 4},
            f"K-{'7' * 99} ok",
            "[REDACTED] ok",
        ),
        (
            {"kind": "regex", "pattern": r"\d{4}"},
            'See {"n": -123456.5} or [1234 x',
            'See {"n": "[REDACTED]"} or ["[REDACTED]" x',
        ),
        (
            {"kind": "regex", "pattern": "a.*z"},
            '["a", {"b": 1}, "z!"]',
            '["[REDACTED]", {"[REDACTED]": "[REDACTED]"}, "[REDACTED]!"]',
        ),
        ({"kind": "regex", "pattern": "a.*z"}, 'x a {"b": [1]} z!', "x [REDACTED]!"),
    ],
)
def test_an_operators_pattern_is_matched_as_written_and_as_read(gateway, settings_, text, shown):
    server = gateway(up.chat_reply(*text), {"detectors": {"own": settings_ | {"action": "redact"}}})
    assert (
        server.choice(
            user(text), detectors={"input": {"own": {}}, "output": {"own": {}}}
        ).message.content
        == shown
    )
    assert server.upstream.body["messages"][0]["content"] == shown


def test_an_inner_guards_findings_are_kept_behind_an_outer_one(stack, gateway, detector):
    dead = {"kind": "remote", "url": detector(fault=lambda _: {}).url, "fail_open": True}
    inner = gateway(
        up.chat_reply("ada@example.org. ", "And ", "bob@example.org, ", "mango"),
        {"detectors": {"far": dead}},
        detectors={"input": ["pii"], "output": ["pii", "far"]},
    )
    fruit = {"fruit": {"kind": "words", "words": ["mango"], "action": "redact"}}
    for protocol in ("chat", "messages"):
        table = {
            "upstream": f"{inner.url}/v1",
            "protocol": protocol,
            "detectors": {"output": ["fruit"]},
        }
        outer = stack.enter_context(serving(models={"model": table}, detectors=fruit))
        reply = outer.chat(user("eve@example.org"))
        found = {
            side: [(d["detector_id"], d["text"]) for d in each[0]["results"]]
            for side, each in reply.detections.items()
        }
        assert found == {
            "input": [("pii", "")],
            "output": [("pii", ""), ("pii", ""), ("fruit", "")],
        }
        assert reply.choices[0].ending["unchecked"] == ["far"]
