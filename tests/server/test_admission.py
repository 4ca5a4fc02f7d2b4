"""Bodies that are too much, clients that are too slow, and more requests than fit."""

import gzip
import json
import resource
import socket
import sys
import time
import zlib
from contextlib import suppress

import psutil
import pytest

from tests.support.commands import served
from tests.support.serving import HI, eventually
from tests.support.upstreams import chat_reply, delta

CHAT = "/v1/chat/completions"
BODY = json.dumps({"messages": HI}).encode()
GZIP = {"Content-Encoding": "gzip"}


@pytest.fixture
def connect(stack):
    """Opens a socket, and sends the start of a request."""

    def connect(server, length=None, data=b""):
        sock = stack.enter_context(socket.socket())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.settimeout(5)
        sock.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        sock.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n".encode())
        if length is not None:
            sock.sendall(b"Content-Length: %d\r\n\r\n%s" % (length, data))
        return sock

    return connect


def test_a_compressed_body_works_like_a_plain_one(gateway):
    server = gateway(chat_reply("a"))
    assert server.call(CHAT, gzip.compress(BODY), GZIP)[0] == 200
    assert server.call(CHAT, zlib.compress(BODY), {"Content-Encoding": "deflate"})[0] == 200
    assert (
        server.call(CHAT, BODY, GZIP)[0]
        == server.call(CHAT, gzip.compress(BODY)[:20], GZIP)[0]
        == 400
    )
    assert server.call(CHAT, BODY, {"Content-Encoding": "br"})[0] == 415


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_oversized_input_is_refused_under_a_memory_cap(upstream):
    def nested(depth):
        return BODY[:-1] + b', "x": ' + b"[" * depth + b"]" * depth + b"}"

    bomb = zlib.compressobj(1, wbits=31)
    bomb = b"".join([*(bomb.compress(b" " * (1 << 24)) for _ in range(64)), bomb.flush()])
    cases = [
        (bomb, GZIP, 413, "larger than"),
        (b" " * (40 << 20), {}, 413, "larger than"),
        (b'{"x": [' + b"[]," * 10_000_000 + b"[]]}", {}, 413, "brackets"),
        (nested(300), {}, 400, "nested deeper"),
        (nested(100_000), {}, 400, "not a JSON object"),
    ]
    with served("--upstream", upstream(chat_reply("a")).url) as server:
        process = psutil.Process(server.process.pid)
        cap = process.memory_info().vms + (250 << 20)
        resource.prlimit(process.pid, resource.RLIMIT_AS, (cap, cap))
        for body, headers, status, words in cases:
            code, reply = server.call(CHAT, body, headers)
            assert code == status and words in reply["error"]["message"]
        assert server.call(CHAT, nested(100))[0] == 200


def test_a_client_that_sends_slowly_is_cut_off(gateway, connect):
    server = gateway(chat_reply("a"), {"limits": {"client_seconds": 0.3}})
    headless, silent, dripping = connect(server), connect(server, 99, b"{"), connect(server, 99)
    with suppress(ConnectionError):
        for _ in range(8):
            dripping.sendall(b" ")
            time.sleep(0.1)
    assert headless.recv(99) == b""
    assert b" 408 " in silent.recv(99) and b" 408 " in dripping.recv(99)


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_cut_off_and_its_place_is_freed(gateway, connect, stream):
    reply = [delta("x" * 100_000)] * 300 + chat_reply("a")
    server = gateway(
        reply, {"limits": {"client_seconds": 1, "open_requests": 1}}, repetition_detection=False
    )
    body = json.dumps({"messages": HI, "stream": stream}).encode()
    assert b" 200 " in connect(server, len(body), body).recv(20)
    assert server.call(CHAT, {})[0] == 429
    eventually(lambda: server.call(CHAT, {})[0] == 400 and not server.upstream.open, 20)


@pytest.mark.parametrize("limit", [{"open_requests": 2}, {"request_memory_bytes": 2400}])
def test_overload_is_429_until_there_is_room_and_probes_still_answer(gateway, connect, limit):
    server = gateway(chat_reply("a"), {"limits": limit})
    held = [connect(server, 2000, b" " * 1000) for _ in range(2)]
    eventually(lambda: server.call(CHAT, BODY)[0] == 429)
    with server.open(CHAT, BODY) as response:
        assert (
            response.headers["Retry-After"] == "1" and next(iter(limit)) in response.read().decode()
        )
    assert server.call("/ready")[0] == 200
    held[0].close()
    eventually(lambda: server.call(CHAT, BODY)[0] == 200)


def test_choices_and_stored_responses_count_toward_the_memory(gateway):
    server = gateway(
        chat_reply("a" * 25_000),
        {"limits": {"request_memory_bytes": 100_000}},
        repetition_detection=False,
    )
    assert server.call(CHAT, {"messages": HI, "n": 100})[0] == 413
    stored = server.call("/v1/responses", {"input": "Hi"})[1]["id"]
    assert server.call(f"/v1/responses/{stored}")[0] == 413


@pytest.mark.parametrize("limit", [{"open_requests": 16}, {"request_memory_bytes": 16_000}])
def test_one_caller_cannot_take_all_the_places_or_memory(gateway, connect, limit):
    server = gateway(chat_reply("a"), {"limits": limit})
    for _ in range(20):
        connect(server, 2000, b" " * 1000)
    eventually(lambda: server.call(CHAT, BODY)[0] == 429)
    assert "for this caller" in server.call(CHAT, BODY)[1]["error"]["message"]
    assert server.call(CHAT, BODY, {"x-api-key": "another"})[0] == 200


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "x" * 7_700_000},
        {"prompt": "\x01" * 500_000},
        {"prompt": [1] * 100_000, "logprobs": 20},
    ],
    ids=["text", "escaped text", "logprobs"],
)
def test_an_echo_that_would_not_fit_is_refused_before_any_work(gateway, fields, stream):
    server = gateway(chat_reply("a"))
    body = fields | {"n": 128, "echo": True, "max_tokens": 0, "stream": stream}
    status, reply = server.call("/v1/completions", body)
    assert status == 413 and "request_memory_bytes" in reply["error"]["message"]
    assert not server.upstream.requests


def test_a_reply_is_charged_as_it_grows_unless_nothing_keeps_it(gateway):
    server = gateway(
        chat_reply(*["x" * 1000] * 100),
        {"limits": {"request_memory_bytes": 100_000}},
        repetition_detection=False,
    )
    assert server.call(CHAT, BODY)[0] == 413
    with server.open("/v1/responses", {"input": "Hi", "stream": True}) as stored:
        assert b"request_memory_bytes" in stored.read()
    assert server.frames(CHAT, {"messages": HI})[-2]["choices"][0]["finish_reason"] == "stop"


def test_a_large_reply_is_sent_in_pieces_that_add_up_to_the_same(saying):
    prompts = ['é"' * 300, "b" * 900]
    options = {"echo": True, "max_tokens": 0, "logprobs": 1}
    server = saying("a")
    large = server.complete(prompts, n=8, **options)
    small = server.complete(prompts, **options)
    assert [(choice.text, choice.logprobs) for choice in large.choices] == [
        (choice.text, choice.logprobs) for choice in small.choices for _ in range(8)
    ]


def test_a_large_cookie_is_ignored(gateway):
    assert gateway(chat_reply("a")).call(CHAT, BODY, {"Cookie": "a=" + "b" * 30_000})[0] == 200
