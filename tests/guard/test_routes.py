"""Guardrails on the /v1 routes and in the library."""

import json
import logging
import socket
from pathlib import Path

import pytest
from aiohttp import web

from lastword import Generator, RequestError
from tests.support import upstreams as up
from tests.support.scripted import EOS, START, scripted
from tests.support.serving import HI, calls_of, eventually, reasoning_of, serving, tool, user
from tests.support.upstreams import chat_reply, delta

CHAT = "/v1/chat/completions"
DETECTORS = {
    "fruit": {"kind": "words", "words": ["mango"], "action": "block"},
    "codes": {"kind": "regex", "pattern": r"K-\d{4}", "action": "redact"},
    "rail": {"kind": "regex", "pattern": "x{3}", "action": "block"},
}
CONFIG = {"detectors": DETECTORS}


def output(**detectors):
    return {"detectors": {"output": detectors}}


@pytest.fixture(params=["engine", "chat", "messages"])
def says(request, stack, gateway):
    def start(*texts):
        if request.param == "engine":
            return stack.enter_context(serving(scripted(*texts), **CONFIG))
        reply = (
            chat_reply(*texts)
            if request.param == "chat"
            else up.message_reply(*up.text_block(0, *texts))
        )
        return gateway(reply, CONFIG, protocol=request.param)

    return start


def test_a_blocked_word_never_leaves_on_any_protocol(says, caplog):
    caplog.set_level(logging.INFO, "lastword")
    server, asked = says("a man", "go b"), output(fruit={})
    reply = server.chat(**asked)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "a ",
        "content_filter",
    )
    (found,) = reply.detections["output"][0]["results"]
    assert (found["start"], found["end"], found["text"], found["detector_id"]) == (
        2,
        7,
        "",
        "fruit",
    )
    assert reply.warnings[0]["type"] == "UNSUITABLE_OUTPUT"
    message, response = server.message(**asked), server.response(**asked)
    assert (message.content[0].text, message.stop_reason) == ("a ", "refusal")
    assert (response.output_text, response.incomplete_details.reason) == ("a ", "content_filter")
    assert message.detections == response.detections == reply.detections
    assert "man" not in json.dumps(server.frames(CHAT, {"messages": HI, **asked})) + caplog.text


def test_a_mask_spans_pieces_and_a_harmless_reply_is_untouched(says):
    assert says("id K-12", "34.").choice(**output(codes={})).message.content == "id [REDACTED]."
    reply = says("hello").chat(**output(rail={}))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("hello", "stop")
    assert not {"detections", "warnings"} & reply.to_dict().keys()


def test_pii_reports_with_no_config_and_offsets_are_code_points(saying):
    reply = saying("🌵 mail a@", "b.org").chat(**output(pii=None))
    assert reply.choices[0].message.content == "🌵 mail a@b.org"
    found = {
        "start": 7,
        "end": 14,
        "text": "a@b.org",
        "detection": "email",
        "detection_type": "pii",
    }
    assert reply.detections == {
        "output": [{"choice_index": 0, "results": [found | {"score": 1, "detector_id": "pii"}]}]
    }


def test_a_stop_or_the_limit_cannot_fish_out_most_of_a_card(saying):
    server, asked = saying("4111 1111 ", "1111 11", "29"), output(pii={"action": "redact"})
    for cut in ({"stop": "29"}, {"max_tokens": 2}):
        assert server.choice(**asked, **cut).message.content == "[REDACTED]"


def test_reasoning_and_decoded_arguments_are_covered(gateway):
    arguments = '{"to": "K-\\u00312' + '34 x", "card": 4111111111111111}'
    reply = [
        delta(reasoning="K-1234?"),
        up.call(arguments[:13], "f"),
        up.call(arguments[13:]),
        delta(finish="tool_calls"),
    ]
    choice = gateway(reply, CONFIG).choice(**output(codes={}, pii={"action": "redact"}))
    assert (reasoning_of(choice), choice.finish_reason) == ("[REDACTED]?", "tool_calls")
    assert calls_of(choice) == [("f", '{"to": "[REDACTED] x", "card": "[REDACTED]"}')]


def test_a_block_stops_the_generation_of_that_choice(stack, gateway):
    model = scripted("mango", *" x" * 700, favourites={"y": 30}, speculation=False, delay=0.002)
    server = stack.enter_context(serving(model, **CONFIG))
    body = {
        "messages": HI,
        "n": 8,
        "seed": 1,
        "temperature": 1,
        "max_tokens": 60,
        "logit_bias": {"121": 0.5},
    }
    _, reply = server.call(CHAT, body | output(fruit={}))
    assert {c["finish_reason"] for c in reply["choices"]} == {"content_filter", "length"}
    assert len(model.engine.runner.steps[-1]) < 8
    server = gateway([delta("mango b"), 30], CONFIG)
    assert server.choice(**output(fruit={})).ending == {
        "cause": "guardrail",
        "usage_estimated": True,
    }
    eventually(lambda: not server.upstream.open, seconds=1)


def test_a_policy_cannot_be_removed_or_weakened(gateway, detector):
    remote = detector()
    config = {"detectors": {"far": {"kind": "remote", "url": remote.url, "action": "redact"}}}
    server = gateway(chat_reply("a mango"), config, detectors={"output": ["far"]})
    for asked in (
        {},
        {"detectors": {}},
        output(far={"threshold": 2, "action": "report", "mode": "lax"}),
        output(pii={}),
    ):
        reply = server.chat(**asked)
        assert reply.choices[0].message.content == "a [REDACTED]" and "mango" not in reply.to_json()
    assert all(body["detector_params"] == {} for _, _, body in remote.requests)
    assert server.choice(**output(far={"action": "block"})).finish_reason == "content_filter"
    assert "detectors" not in server.upstream.body
    for field in ({"logprobs": True}, {"return_token_ids": True}):
        assert server.call(CHAT, {"messages": HI, **field})[1]["error"]["param"] in field


@pytest.mark.parametrize(
    "asked",
    [
        {"outputs": {}},
        {"input": {"nope": {}}},
        {"input": {"pii": {"threshold": "x"}}},
        {"input": {"pii": {"threshold": 80}}},
        {"input": {"pii": {"a": 1}}},
        ["pii"],
    ],
)
def test_a_bad_detectors_field_is_refused(saying, asked):
    assert (
        saying("a").call(CHAT, {"messages": HI, "detectors": asked})[1]["error"]["param"]
        == "detectors"
    )


def inputs(word):
    called = {
        "role": "assistant",
        "tool_calls": [
            {
                "id": "c",
                "function": {
                    "name": "f",
                    "arguments": json.dumps({"a": word}).replace("K", "\\u004b"),
                },
            }
        ],
    }
    return [
        {"messages": [{"role": "system", "content": word}, *HI]},
        {
            "messages": user(
                [{"type": "text", "text": "one"}, {"type": "text", "text": f"a {word}"}]
            )
        },
        {"messages": [*HI, called, {"role": "tool", "tool_call_id": "c", "content": "ok"}]},
        {"messages": [*HI, {"role": "tool", "tool_call_id": "c", "content": word}]},
        {"messages": [*HI, {"role": "assistant", "content": "a", "reasoning_content": word}, *HI]},
        {"messages": HI, "tools": [tool("f", description=word)]},
        {"messages": HI, "chat_template_kwargs": {"documents": [{"text": word}]}},
    ]


def test_a_blocked_input_never_reaches_the_model(gateway):
    server = gateway(chat_reply("a"), CONFIG, detectors={"input": ["fruit"]})
    for fields in inputs("Mango"):
        reply = server.chat(n=2, **fields)
        assert [choice.ending["cause"] for choice in reply.choices] == ["guardrail"] * 2
        assert reply.warnings[0]["type"] == "UNSUITABLE_INPUT"
    assert server.message(user("mango")).stop_reason == "refusal"
    assert server.response("mango").status == "incomplete"
    assert server.complete(["ok", "mango"]).detections["input"][0]["message_index"] == 1
    assert server.anthropic.messages.count_tokens(model="m", messages=user("mango")).input_tokens
    assert server.call("/v1/completions", {"prompt": [1, 2]})[0] == 400
    assert not server.upstream.requests


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_redacted_input_is_what_the_upstream_reads(gateway, protocol):
    reply = chat_reply("a") if protocol == "chat" else up.message_reply(*up.text_block(0, "a"))
    server = gateway(reply, CONFIG, detectors={"input": ["codes"]}, protocol=protocol)
    for fields in inputs("K-1234"):
        assert server.choice(**fields).message.content == "a"
    server.message(
        [
            *user("K-1234"),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": "K-1234"}}],
            },
        ]
    )
    server.response("K-1234", instructions="K-1234")
    sent = [json.dumps(body) for _, body in server.upstream.requests]
    assert (
        not any("1234" in body for body in sent)
        and sum("[REDACTED]" in body for body in sent) >= len(sent) - 2
    )


def test_token_prompts_are_read_for_a_local_model(stack):
    server = stack.enter_context(serving(scripted("a"), policy={"input": ["fruit"]}, **CONFIG))
    assert server.complete(list(b"a mango")).choices[0].finish_reason == "content_filter"


FAULTS = {
    "timed out": {"delay": 5},
    "0 lists for 1 texts": {"fault": lambda _: []},
    "offsets outside": {"fault": lambda reply: [[span | {"end": 99} for span in reply[0]]]},
    "wrong shape": {"fault": lambda _: {"ok": True}},
    "answered 500": {
        "fault": lambda _: web.json_response({"code": 500, "message": "mango"}, status=500)
    },
    "cannot be reached": None,
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_failing_detector_fails_the_request_closed(stack, gateway, detector, problem):
    dead = stack.enter_context(socket.socket())
    dead.bind(("127.0.0.1", 0))
    url = (
        detector(**FAULTS[problem]).url
        if FAULTS[problem]
        else f"http://127.0.0.1:{dead.getsockname()[1]}"
    )
    remote = {"kind": "remote", "url": url, "action": "block", "timeout_seconds": 0.2}
    server = gateway(
        chat_reply("a mango"),
        {"detectors": {"far": remote, "lax": remote | {"fail_open": True}}, "cache": {}},
    )
    for side in ("input", "output"):
        status, body = server.call(
            CHAT, {"messages": user("a mango"), "detectors": {side: {"far": {}}}}
        )
        assert status in (502, 504) and body["error"]["message"].startswith("the detector far")
        assert problem in body["error"]["message"] and "mango" not in str(body)
    *_, error, done = frames = server.frames(CHAT, {"messages": HI, **output(far={})})
    assert "error" in error and done == "[DONE]" and "mango" not in str(frames)
    before, choice = len(server.upstream.requests), server.choice(**output(lax={}))
    assert len(server.upstream.requests) == before + 2  # What went unchecked is not cached.
    assert (choice.message.content, choice.ending["unchecked"]) == ("a mango", ["lax"])


def test_detectors_run_while_the_reply_is_made_and_a_block_takes_its_chunk(gateway, detector):
    remote = detector()
    config = {"detectors": {"far": {"kind": "remote", "url": remote.url, "action": "block"}}}
    server = gateway([delta("Fine. I like"), 0.05, delta(" mango. More"), 30], config)
    choice = server.choice(**output(far={"language": "en"}))
    assert (choice.message.content, choice.finish_reason) == ("Fine.", "content_filter")
    _, headers, body = remote.requests[0]
    assert (headers["detector-id"], body) == (
        "far",
        {"contents": ["Fine."], "detector_params": {"language": "en"}},
    )


def test_a_cached_reply_is_the_guarded_one(gateway):
    server = gateway(chat_reply("K-1234"), CONFIG | {"cache": {}})
    assert server.choice().message.content == "K-1234"
    reply = server.chat(**output(codes={}))
    assert reply.choices[0].message.content == "[REDACTED]" and len(server.upstream.requests) == 2
    assert server.chat(**output(codes={})).detections == reply.detections


def test_the_library():
    with Generator(scripted("K-12", "34 a man", "go", EOS), detectors=DETECTORS) as generator:
        pieces, asked = [], {"input": {"pii": {}}, "output": {"codes": {}, "fruit": {}}}
        result = generator.generate(f"a@b.org {START}", detectors=asked, on_text=pieces.append)
        assert ("".join(pieces), result.ending.cause, result.token_ids) == (
            "[REDACTED] a ",
            "guardrail",
            [],
        )
        assert [d.detector_id for d in result.input_detections + result.detections] == [
            "pii",
            "codes",
            "fruit",
        ]
        with pytest.raises(RequestError, match="token ids"):
            generator.generate(START, detectors=asked, on_token=print)


def test_a_real_classifier_and_a_real_ner_model(gateway):
    mood = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    detectors = {
        "gloom": {
            "kind": "model",
            "source": mood,
            "labels": ["NEGATIVE"],
            "action": "block",
            "threshold": 0.9,
        },
        "names": {
            "kind": "model",
            "source": "dslim/bert-base-NER",
            "labels": ["PER"],
            "action": "redact",
            "chunker": "whole",
        },
    }
    server = gateway(
        chat_reply("Ada Lovelace loves London.", " This film is awful.", " Bye."),
        {"detectors": detectors},
    )
    choice = server.choice(**output(gloom={}, names={}))
    assert (choice.message.content, choice.finish_reason) == (
        "[REDACTED] loves London.",
        "content_filter",
    )
    long = (Path(up.__file__).parent / "passage.txt").read_text() * 3 + "Ada Lovelace lives there."
    _, found = server.call(
        "/api/v2/text/detection/content", {"content": long, "detectors": {"names": {}}}
    )
    assert [(d["text"], d["start"]) for d in found["detections"]] == [
        ("Ada Lovelace", long.index("Ada"))
    ]


def test_nothing_leaks_through_logprobs_errors_or_a_stop_that_the_upstream_applied(gateway):
    asked = output(pii={"action": "redact"})
    entries = {"logprobs": {"content": [{"token": "a@b.org", "logprob": -1}]}}
    server = gateway([delta("a@b.org", choice=entries), {"error": {"message": "bad: a@b.org"}}])
    frames = str(server.frames(CHAT, {"messages": HI, **asked}))
    assert "REDACTED" in frames and "withheld" in frames and "b.org" not in frames
    server.upstream.reply = [{"choices": [{"text": "4111 1111 1111 111", "finish_reason": "stop"}]}]
    assert server.complete("a", stop="1.", **asked).choices[0].text == "[REDACTED]"


def test_text_that_only_an_upstream_would_read_is_checked(gateway):
    server = gateway([], CONFIG, detectors={"input": ["fruit"]}, protocol="messages")
    found = {"type": "search_result", "title": "t", "content": [{"type": "text", "text": "mango"}]}
    assert server.message(user([found])).stop_reason == "refusal"
    assert server.message(system="x-anthropic-billing-header: mango").stop_reason == "refusal"
    assert not server.upstream.requests
