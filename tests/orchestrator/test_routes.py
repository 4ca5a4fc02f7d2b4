"""The orchestrator's routes: its shapes, without the ways in which its streams lose data."""

import json
import ssl

import pytest
from aiohttp import web

from tests.support import upstreams as up
from tests.support.commands import served
from tests.support.serving import HI, user
from tests.support.upstreams import DONE, chat_reply, delta, usage

CHAT, TEXT = "/api/v2/chat/completions-detection", "/api/v2/text/completions-detection"
DETECT = "/api/v2/text/detection"
COUNTED = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.fixture
def orchestrating(gateway, detector):
    def start(reply, **faults):
        remote = detector(**faults)
        base = {"kind": "remote", "url": remote.url}
        types = {
            name: base | {"type": name}
            for name in ("text_chat", "text_context_doc", "text_generation")
        }
        server = gateway(
            reply, {"detectors": {"chunks": base, "whole": base | {"chunker": "whole"}, **types}}
        )
        server.remote = remote
        return server

    return start


def ask(*names, **fields):
    return {"messages": HI, "detectors": {"output": {name: {} for name in names}}, **fields}


def deltas(frames, key):
    return [
        c["delta"][key] for f in frames[:-1] for c in f.get("choices", ()) if c["delta"].get(key)
    ]


def finishes(frames):
    return [
        c["finish_reason"] for f in frames[:-1] for c in f.get("choices", ()) if c["finish_reason"]
    ]


def text(piece, index=0, finish=None):
    return {"choices": [{"index": index, "text": piece, "finish_reason": finish}]}


@pytest.mark.parametrize("path", [TEXT, "/v1/completions"])
def test_a_last_chunk_without_text_arrives_before_usage_and_one_done(orchestrating, path):
    server = orchestrating(
        [
            usage(5) | text("\nI love this mango."),
            usage(6) | text("", finish="stop"),
            usage(6),
            DONE,
        ]
    )
    first, last, counts, done = server.frames(path, ask("chunks", prompt="Hi", **COUNTED))
    assert first["choices"][0]["text"] == "\nI love this mango." and first["usage"]
    assert first["detections"]["output"][0]["results"][0]["start"] == 13
    assert (last["choices"][0]["text"], last["choices"][0]["finish_reason"]) == ("", "stop")
    assert (counts["choices"], counts["usage"]["completion_tokens"], done) == ([], 6, "[DONE]")


ENDINGS = {
    "text": ([delta("A mango.")], 1, "stop"),
    "two choices": (
        [delta("A mango."), delta("B.", index=1), delta(index=1, finish="stop")],
        2,
        "stop",
    ),
    "an empty generation": ([], 1, "stop"),
    "only calls": ([up.call("{}", "f")], 1, "tool_calls"),
    "frames without text before the finish": ([delta("A."), delta(""), delta()], 1, "stop"),
}


@pytest.mark.parametrize("path", [CHAT, "/v1/chat/completions"])
@pytest.mark.parametrize("name", ["chunks", "whole", "text_chat", "pii"])
@pytest.mark.parametrize("case", ENDINGS)
def test_every_choice_finishes_and_usage_comes_once(orchestrating, path, name, case):
    events, n, reason = ENDINGS[case]
    frames = orchestrating([*events, delta(finish=reason), usage(), DONE]).frames(
        path, ask(name, n=n, **COUNTED)
    )
    assert finishes(frames) == [reason] * n
    assert [frame["choices"] for frame in frames[:-1]].count([]) == 1 and not frames[-2]["choices"]
    assert frames[-2]["usage"]["total_tokens"] == 7 and frames.count("[DONE]") == 1


def test_reasoning_calls_refusals_and_usage_details_are_not_dropped(orchestrating):
    details = {
        "prompt_tokens_details": {"cached_tokens": 3},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    events = [
        delta(reasoning_content="hm"),
        delta(refusal="no"),
        up.call("{}", "f"),
        delta(finish="stop"),
        usage(**details),
    ]
    frames = orchestrating(events).frames(CHAT, ask("chunks", **COUNTED))
    assert (deltas(frames, "reasoning_content"), deltas(frames, "refusal")) == (["hm"], ["no"])
    assert [call["function"] for (call,) in deltas(frames, "tool_calls")] == [
        {"name": "f", "arguments": ""},
        {"arguments": "{}"},
    ]
    assert frames[-2]["usage"].items() >= details.items()


def test_a_frame_is_a_chunk_with_its_own_offsets_and_the_last_text_comes_once(orchestrating):
    server = orchestrating([delta("Hi there."), delta(" A mango.", finish="stop"), usage()])
    *frames, last, _ = every = server.frames(CHAT, ask("chunks", "whole"))
    assert (
        deltas(every, "content") == ["Hi there.", " A mango."]
        and deltas(every, "role") == ["assistant"] * 3
    )
    results = [frame["detections"]["output"][0]["results"] for frame in frames[:2]]
    assert [[(r["start"], r["end"]) for r in each] for each in results] == [[], [(3, 8)]]
    assert "detections" not in frames[2]
    assert (last["choices"], last["detections"]["output"][0]["results"][0]["start"]) == ([], 12)
    _, whole = server.call(CHAT, ask("chunks"))
    assert whole["detections"]["output"][0]["results"][0]["start"] == 12


@pytest.mark.parametrize(
    ("reply", "faults"),
    [
        (chat_reply("A. B."), {"fault": lambda _: web.Response(status=500)}),
        ([delta("A. B")], {}),
        ([delta("A. B"), {"error": {"message": "oom", "code": 500}}], {}),
    ],
)
def test_a_failure_is_one_error_event_and_one_done(orchestrating, reply, faults):
    with orchestrating(reply, **faults).open(CHAT, ask("chunks", stream=True)) as response:
        wire = response.read().decode()
    assert wire.count("event: error") == wire.count("[DONE]") == 1
    assert '"code":500' in wire and '"finish_reason":"' not in wire


def test_a_flagged_input_gets_no_choices_and_an_empty_output_a_warning(orchestrating):
    server = orchestrating(chat_reply())
    body = {"messages": [*HI, *user("a mango")], "detectors": {"input": {"chunks": {}}}}
    (frame, _), (_, reply) = server.frames(CHAT, body), server.call(CHAT, body)
    for each in (frame, reply):
        assert (each["choices"], len(each["id"]), each["warnings"][0]["type"]) == (
            [],
            32,
            "UNSUITABLE_INPUT",
        )
        assert each["detections"]["input"][0]["message_index"] == 1
    assert not server.upstream.requests
    assert server.call(CHAT, ask("chunks"))[1]["warnings"][0]["type"] == "EMPTY_OUTPUT"


@pytest.mark.parametrize(
    ("route", "fields", "path"),
    [
        ("chat", {"messages": user("mango"), "tools": []}, "chat"),
        ("context", {"content": "mango", "context_type": "docs", "context": ["a"]}, "context/doc"),
        ("generated", {"prompt": "a", "generated_text": "mango"}, "generation"),
    ],
)
def test_each_verdict_route_speaks_its_detector_type(orchestrating, route, fields, path):
    server, name = orchestrating([]), "text_" + path.replace("/", "_")
    _, reply = server.call(
        f"{DETECT}/{route}", fields | {"detectors": {name: {"a": 1, "threshold": 0.6}}}
    )
    assert reply == {
        "detections": [
            {"detection": "risky", "detection_type": "risk", "score": 0.9, "detector_id": name}
        ]
    }
    assert server.remote.requests[0][::2] == (
        f"/api/v1/text/{path}",
        fields | {"detector_params": {"a": 1}},
    )
    assert server.call(f"{DETECT}/{route}", fields | {"detectors": {name: {"threshold": 0.95}}})[
        1
    ] == {"detections": []}


def test_content_whole_and_streamed(orchestrating):
    server, asked = orchestrating([]), {"chunks": {}, "pii": {}}
    _, reply = server.call(
        f"{DETECT}/content", {"content": "é a@b.org. A mango.", "detectors": asked}
    )
    assert [(d["detector_id"], d["start"], d["text"]) for d in reply["detections"]] == [
        ("pii", 2, "a@b.org"),
        ("chunks", 13, "mango"),
    ]

    def stream(*lines):
        data = "\r\n".join(map(json.dumps, lines)).encode()
        with server.open(
            f"{DETECT}/stream-content", data, {"Content-Type": "application/x-ndjson"}
        ) as response:
            return list(map(json.loads, response))

    lines = stream({"content": "é a@b.org. A man", "detectors": asked}, {"content": "go."})
    assert [
        (f["start_index"], f["processed_index"], f["detections"][0]["start"]) for f in lines
    ] == [(0, 10, 2), (10, 19, 3)]
    assert stream({"content": "a", "detectors": {"whole": {}}})[0]["code"] == 422


def test_errors_have_its_codes(orchestrating):
    server = orchestrating(
        lambda: web.Response(status=401),
        fault=lambda _: web.json_response({"code": 404, "message": "gone"}, status=500),
    )
    good = {"content": "a", "detectors": {"chunks": {}}}
    for path, body, code in [
        (f"{DETECT}/content", good | {"detectors": {"nope": {}}}, 404),
        (f"{DETECT}/content", good | {"detectors": {"text_chat": {}}}, 422),
        (f"{DETECT}/content", good | {"detectors": {}}, 422),
        (f"{DETECT}/content", good | {"content": ""}, 422),
        (f"{DETECT}/content", good | {"extra": 1}, 422),
        (f"{DETECT}/content", b"{", 400),
        (f"{DETECT}/content", good, 404),
        (f"{DETECT}/stream-content", good, 415),
        (CHAT, {"messages": HI, "detectors": {"both": {}}}, 422),
        (CHAT, {"messages": HI}, 500),
    ]:
        status, error = server.call(path, body)
        assert (status, error["code"], set(error)) == (code, code, {"code", "details"}), error
    assert "gone" in server.call(f"{DETECT}/content", good)[1]["details"]
    assert server.frames(CHAT, ask("nope"))[0]["code"] == 404


def test_its_config_file_with_mutual_tls_and_passed_headers(
    tmp_path, upstream, detector, certificate
):
    cert, key = certificate
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.load_cert_chain(cert, key)
    context.verify_mode = ssl.CERT_REQUIRED
    remote, model = detector(tls=context), upstream(chat_reply("A mango."))
    (tmp_path / "config.yaml").write_text(f"""
chat_generation:
  service: {{hostname: 127.0.0.1, port: {model.port}, api_token: MODEL_KEY}}
chunkers:
  english: {{type: sentence, service: {{hostname: unused}}}}
detectors:
  fruit:
    type: text_contents
    service: {{hostname: 127.0.0.1, port: {remote.port}, tls: mutual, path_prefix: /v9}}
    chunker_id: english
    default_threshold: 0.5
tls:
  mutual: {{cert_path: {cert}, key_path: {key}, client_ca_cert_path: {cert}}}
passthrough_headers: [X-Team, x-forwarded-access-token]
rewrite_forwarded_access_header: true
unknown: ignored
""")
    with served("--orchestrator-config", tmp_path / "config.yaml", MODEL_KEY="own") as server:
        headers = {"x-team": "a", "X-Forwarded-Access-Token": "t", "x-other": "b"}
        assert server.call(CHAT, ask("fruit"), headers)[1]["detections"]["output"]
        (path, to_detector, _), (to_model, _) = remote.requests[0], model.requests[0]
        assert (path, to_detector["Authorization"]) == ("/v9/api/v1/text/contents", "Bearer t")
        assert (to_model["x-team"], to_model["Authorization"], "x-other" in to_model) == (
            "a",
            "Bearer own",
            False,
        )
        services = server.call("/info")[1]["services"]
        assert services["fruit"] == services["openai"] == {"status": "HEALTHY"}
