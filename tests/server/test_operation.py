"""Metrics, logs, TLS, workers and shutdown."""

import http.client
import json
import socket
import ssl
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from lastword import ModelError
from tests.conftest import SMALL
from tests.support.commands import served
from tests.support.scripted import scripted
from tests.support.serving import HI, eventually, serving, user
from tests.support.upstreams import chat_reply, delta

CHAT = "/v1/chat/completions"


def test_metrics_count_endings_and_show_the_engine():
    with serving(
        {"counted": scripted("<think>", "a", "</think>", "bo@example.org", "!")}, cache={}
    ) as server:
        before = server.metrics()
        for options in ({}, {}, {"max_tokens": 2}, {"detectors": {"output": {"pii": {}}}}):
            server.call(CHAT, {"messages": HI} | options)
        server.call("/v1/secret-path")
        seen = server.metrics()
    seen.subtract(before)
    assert seen["endings_total", "end_of_turn", "counted"] == 3
    assert seen["empty_answers_total", "reasoning_hit_limit", "counted"] == 1
    assert seen["first_token_seconds_count", "counted"] == 4
    assert seen["tokens_total", "completion", "counted"] == 3 * 6 + 2
    assert (
        seen["detections_total", "pii", "output"]
        == seen["response_cache_lookups_total", "hit"]
        == 1
    )
    assert seen["http_errors_total", "unknown", "404"] == 1
    assert seen["kv_blocks", "counted", "cached"] > 0 == seen["kv_blocks", "counted", "used"]


def test_metrics_show_the_queue():
    with serving(
        {"queued": scripted(*"x" * 30, delay=0.02, max_batch=1, speculation=False)}
    ) as server:
        with ThreadPoolExecutor(3) as pool:
            replies = [pool.submit(server.call, CHAT, {"messages": HI}) for _ in range(3)]
            eventually(lambda: server.metrics()["engine_requests", "queued", "waiting"] == 2)
        assert [reply.result()[0] for reply in replies] == [200] * 3


def test_logs_and_metrics_carry_ids_and_repairs_but_no_key_and_no_text(upstream):
    behind = upstream(chat_reply("private ", "answer"))
    with served(
        "--upstream", behind.url, "--api-key", "private-key", "--log-format", "json"
    ) as server:
        key, ids = {"x-api-key": "private-key"}, []
        body = {"model": "private-name", "messages": user("private words")}
        for more in ({"max_tokens": 2}, {"stop": "answer", "stream": True}, {"n": "private"}):
            with server.open(CHAT, body | more, key) as response:
                ids.append(response.headers["x-request-id"])
                response.read()
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as sock:
            sock.sendall(b"GET / HTTP/1.1\r\nx-api-key : private-key\r\n\r\n")
            assert b" 400 " in sock.recv(99)
        seen = server.metrics(key)
        server.process.terminate()
        logged = server.process.stderr.read()
    assert "private" not in logged + str(seen)
    lines = list(map(json.loads, logged.splitlines()))
    assert [(line["id"], line["event"]) for line in lines[:3]] == list(
        zip(ids, ["request complete", "request complete", "request refused"], strict=True)
    )
    assert seen["upstream_repairs_total", "*", "limit_inferred"] == 1
    assert seen["upstream_repairs_total", "*", "stop_enforced"] == 1


def test_tls_is_served(upstream, certificate):
    flags = "--tls-cert", certificate[0], "--tls-key", certificate[1]
    with served("--upstream", upstream(chat_reply("a")).url, *flags) as server:
        trusting = openai.DefaultHttpxClient(
            verify=ssl.create_default_context(cafile=certificate[0])
        )
        reply = server.openai.with_options(http_client=trusting).chat.completions.create(
            model="m", messages=HI
        )
        assert server.url.startswith("https://") and reply.choices[0].message.content == "a"


def test_workers_share_the_port_the_responses_and_the_metrics(upstream, redis):
    behind = upstream(chat_reply("a"))
    with served(
        "--upstream", behind.url, "--workers", 2, "--redis", redis.config["redis"]
    ) as server:
        assert "ready" in server.process.stderr.readline()
        previous = None
        for _ in range(20):  # Each on a new connection.
            status, reply = server.call(
                "/v1/responses", {"input": "Hi", "previous_response_id": previous}
            )
            previous = reply["id"]
        assert (status, len(behind.body["messages"])) == (200, 39)
        assert server.metrics()["endings_total", "end_of_turn", "*"] == 20
        workers = [p for p in psutil.Process(server.process.pid).children() if p.net_connections()]
        assert len(workers) == 2
        workers[0].kill()
        assert server.process.wait(20) == 1 and not workers[1].is_running()


@pytest.mark.parametrize("source", ["engine", "upstream"])
def test_sigterm_lets_short_replies_finish_and_ends_the_rest_with_an_error(
    tmp_path, upstream, source
):
    (tmp_path / "c.toml").write_text("drain_seconds = 2")
    behind = upstream([*[delta("x"), 0.01] * 100, delta("end"), *[delta("x"), 0.01] * 5000])
    model = [SMALL, "--speculation", "off"] if source == "engine" else ["--upstream", behind.url]
    with served(*model, "--config", tmp_path / "c.toml") as server, ThreadPoolExecutor(3) as pool:
        body = {"messages": HI, "ignore_eos": True}
        whole, endless = (
            pool.submit(server.call, CHAT, body),
            pool.submit(server.frames, CHAT, body),
        )
        eventually(lambda: server.metrics()["open_requests",] == 2)
        with server.open(CHAT, body | {"max_tokens": 30, "stop": "end", "stream": True}) as short:
            server.process.terminate()
            assert b'"ending":' in short.read()
        with pytest.raises(urllib.error.URLError):
            server.call("/health")
        assert whole.result()[0] == 503
        *chunks, error, done = endless.result()
        assert error["error"]["message"] and done == "[DONE]"
        assert Counter(chunk["choices"][0]["finish_reason"] for chunk in chunks).keys() == {None}
        assert server.process.wait(10) == 0


def test_a_failed_step_ends_its_requests_and_a_dead_engine_fails_all_and_ready(saying):
    server = saying("a")
    server.backend.engine.runner.failure = MemoryError()
    assert [server.call(CHAT, {"messages": HI})[0] for _ in range(2)] == [500, 200]
    server.backend.engine.runner.failure = ModelError("the device has failed")
    assert [server.call(CHAT, {"messages": HI})[0] for _ in range(2)] == [503, 503]
    assert (server.call("/ready")[0], server.call("/health")[0]) == (503, 200)


def test_the_drain_takes_a_late_body_and_cuts_off_a_detector_without_failing_open(
    tmp_path, upstream, detector
):
    (tmp_path / "c.toml").write_text(
        f'drain_seconds = 1\n[detectors.slow]\nkind = "remote"\nurl = "{detector(delay=30).url}"\n'
        'action = "block"\nfail_open = true'
    )
    flags = "--upstream", upstream(chat_reply("mango")).url, "--config", tmp_path / "c.toml"
    with served(*flags) as server, ThreadPoolExecutor(1) as pool:
        guarded = pool.submit(
            server.call, CHAT, {"messages": HI, "detectors": {"output": {"slow": {}}}}
        )
        late, body = (
            http.client.HTTPConnection(server.url[7:]),
            json.dumps({"messages": HI}).encode(),
        )
        late.request("POST", CHAT, body[:9], {"Content-Length": len(body)})
        eventually(lambda: server.metrics()["open_requests",] == 2)
        server.process.terminate()
        assert "stopping" in server.process.stderr.readline()
        late.send(body[9:])
        assert late.getresponse().status == 200
        status, reply = guarded.result()
        assert status == 503 and "mango" not in str(reply)
