"""Who asked for what, in logs, metrics and spans; and the ids that tie those to the caller's."""

import logging

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.serving import HI, hosted, in_thread, serving, user
from tests.support.upstreams import chat_reply

CHAT = "/v1/chat/completions"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"x-request-id": "job-7", "traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b"}
KEY = {"x-api-key": "private-key"}


@pytest.fixture
def named(monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "private-key")
    return {"key_tables": {"traced": {"key_env": "TEAM_KEY"}}}


def lines(caplog, event):
    return [record.fields for record in caplog.records if getattr(record, "event", "") == event]


def test_logs_and_metrics_name_the_key_the_model_and_the_route(gateway, named, caplog):
    caplog.set_level(logging.INFO, "lastword")
    server = gateway(chat_reply("a", "b"), named)
    before = server.metrics(KEY)
    server.call(CHAT, {"messages": HI}, KEY | TRACED)
    server.call(CHAT, {"messages": [*HI, {"role": 7}]}, KEY)
    server.call("/v1/v1/models?key=private", None, KEY)
    seen = server.metrics(KEY) - before
    who = {"key": "traced", "model": "model", "route": CHAT}
    (complete,) = lines(caplog, "request complete")
    assert complete.items() >= (who | {"request_id": "job-7", "trace_id": TRACE}).items()
    wrong_field, wrong_path = lines(caplog, "request refused")
    assert wrong_field.items() >= (who | {"field": "messages[1].role", "path": CHAT}).items()
    assert (wrong_path["route"], wrong_path["path"]) == ("unknown", "/v1/v1/models")
    assert [seen["requests_total", *who.values(), status] for status in ("200", "400")] == [1, 1]
    assert seen["key_tokens_total", "traced", "completion", "model", CHAT] == 2
    assert "private" not in str([r.getMessage() for r in caplog.records if r.name == "lastword"])


def test_a_callers_ids_come_back_and_go_upstream_but_never_name_a_reply(gateway):
    server = gateway(chat_reply("a"))
    with server.open(CHAT, {"messages": HI}, TRACED) as response:
        assert response.headers["x-request-id"] == "job-7"
        assert response.headers["request-id"].encode() in response.read()
    sent, _ = server.upstream.requests[-1]
    assert {name: sent[name] for name in TRACED} == TRACED


@pytest.mark.parametrize("value", ["a b", "x" * 201, "caf\xe9", f"00-{'0' * 32}-{PARENT}-01 x"])
def test_malformed_ids_are_left_out(gateway, value):
    server = gateway(chat_reply("a"))
    with server.open(CHAT, {"messages": HI}, dict.fromkeys(TRACED, value)) as response:
        assert response.status == 200
        assert response.headers["x-request-id"] == response.headers["request-id"]
    sent, _ = server.upstream.requests[-1]
    assert not any(name in sent for name in TRACED)


@pytest.mark.parametrize("fields", [{}, {"detectors": {"output": {"pii": {}}}}])
def test_ids_do_not_keep_a_request_from_the_cache(gateway, fields):
    server = gateway(chat_reply("a"), {"cache": {}})
    for headers in (TRACED, {"x-request-id": "job-8"}):
        assert server.call(CHAT, {"messages": HI} | fields, headers)[0] == 200
    assert len(server.upstream.requests) == 1


def test_a_span_follows_the_genai_conventions_and_holds_no_text(
    stack, upstream, named, monkeypatch
):
    exported = []

    async def receive(request):
        exported.append(await request.read())
        return web.Response()

    receiver = web.Application()
    receiver.router.add_post("/v1/traces", receive)
    url = stack.enter_context(in_thread(hosted(receiver)))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
    behind = upstream(chat_reply("private ", "answer"))
    body = {"model": "m", "messages": user("private"), "stop": "private!", "temperature": 0.5}
    with serving(models={"m": {"upstream": behind.url}}, **named) as server:
        server.call(CHAT, body, KEY | TRACED)
        behind.reply = lambda: web.json_response({"error": "private"}, status=400)
        server.call(CHAT, body, KEY)
    (batch,) = ExportTraceServiceRequest.FromString(b"".join(exported)).resource_spans
    good, bad = batch.scope_spans[0].spans
    assert (good.name, good.trace_id.hex(), good.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    assert behind.requests[0][0]["traceparent"] == f"00-{TRACE}-{good.span_id.hex()}-01"
    values = {each.key: each.value for each in good.attributes}
    assert values["gen_ai.request.temperature"].double_value == 0.5
    assert values["gen_ai.usage.output_tokens"].int_value == 2
    assert values["lastword.key"].string_value == "traced"
    assert "end_of_turn" in str(values["gen_ai.response.finish_reasons"])
    assert bad.status.code == bad.status.STATUS_CODE_ERROR
    assert b"private" not in b"".join(exported)
