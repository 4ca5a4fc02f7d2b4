"""The response cache and stored responses, in memory and in a real Redis."""

import asyncio
import time

import pytest

from lastword.backends.stores import MemoryStore
from tests.support.scripted import scripted
from tests.support.serving import HI, eventually, serving
from tests.support.upstreams import chat_reply, delta

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
OTHER = {"Authorization": "Bearer other"}


@pytest.fixture(params=["memory", "redis"])
def store(request):
    return request.getfixturevalue("redis").config if request.param == "redis" else {}


def test_a_hit_replays_the_true_ending_in_any_protocol(gateway, store):
    server = gateway([delta(reasoning="hm"), *chat_reply("a", "b")], {"cache": {}, **store})
    choice = server.choice(max_tokens=2)
    assert (choice.finish_reason, choice.ending["inferred"]) == ("length", True)
    assert server.message(max_tokens=2).stop_reason == "max_tokens"
    assert server.response(max_output_tokens=2).status == "incomplete"
    assert len(server.upstream.requests) == 1


def test_the_key_covers_stops_unknown_fields_and_the_caller(gateway, store):
    server = gateway(chat_reply("a", "b"), {"cache": {}, **store})
    variants = [
        ({}, {}),
        ({"stop": "b"}, {}),
        ({"stop": "b", "include_stop_str_in_output": True}, {}),
        ({"new": 1}, {}),
        ({}, OTHER),
    ]
    for _ in range(2):
        replies = [
            server.call(CHAT, {"messages": HI, **fields}, headers)[1]
            for fields, headers in variants
        ]
        assert [r["choices"][0]["message"]["content"] for r in replies] == [
            "ab",
            "a",
            "ab",
            "ab",
            "ab",
        ]
    assert len(server.upstream.requests) == len(variants)


def test_errors_and_cancelled_replies_are_not_stored(gateway, store):
    server = gateway([delta("par")], {"cache": {}, **store})
    assert server.call(CHAT, {"messages": HI})[0] == 502
    server.upstream.reply = [delta("par"), 30]
    server.open(CHAT, {"messages": HI, "stream": True}).close()
    eventually(lambda: not server.upstream.open)
    server.upstream.reply = chat_reply("whole")
    assert server.call(CHAT, {"messages": HI})[1]["choices"][0]["message"]["content"] == "whole"


def test_a_local_models_reply_is_cached_with_its_logprobs():
    with serving(scripted("a", b"\xff"), cache={}) as server:
        first, steps = server.choice(logprobs=True), len(server.backend.engine.runner.steps)
        assert (
            server.choice(logprobs=True) == first
            and len(server.backend.engine.runner.steps) == steps
        )
        assert server.choice(max_tokens=1).message.content == "a"


def test_a_stored_response_belongs_to_its_key_and_expires(gateway, store):
    server = gateway(chat_reply("a"), {"responses": {"seconds": 0.4}, **store})
    _, first = server.call(RESPONSES, {"input": "one", "instructions": "old"})
    follow = {"input": "two", "previous_response_id": first["id"]}
    assert server.call(RESPONSES, follow)[0] == 200
    assert [m["content"] for m in server.upstream.body["messages"]] == ["one", "a", "two"]
    path = f"{RESPONSES}/{first['id']}"
    assert server.call(path) == (200, first)
    assert server.call(path, None, OTHER)[0] == server.call(path, None, OTHER, "DELETE")[0] == 404
    assert server.call(RESPONSES, follow, OTHER)[0] == 404
    unstored = server.call(RESPONSES, {"input": "one", "store": False})[1]
    assert server.call(f"{RESPONSES}/{unstored['id']}")[0] == 404
    time.sleep(0.45)
    status, body = server.call(RESPONSES, follow)
    assert status == 404 and "expired" in body["error"]["message"]


def test_replicas_share_redis_and_survive_its_death(gateway, redis):
    one, two = (gateway(chat_reply("a"), {"cache": {}, **redis.config}) for _ in range(2))
    _, made = one.call(RESPONSES, {"input": "Hi"})
    assert two.call(f"{RESPONSES}/{made['id']}") == (200, made)
    redis.kill()
    assert one.call(CHAT, {"messages": HI})[0] == 200
    assert two.call(f"{RESPONSES}/{made['id']}")[0] == 503


def test_a_memory_store_is_bounded():
    async def kept():
        store = MemoryStore(60, capacity=10)
        for key, size in (("a", 4), ("b", 4), ("b", 4), ("c", 4), ("huge", 11)):
            await store.put(key, b"x" * size)
        return [key for key in ("a", "b", "c", "huge") if await store.get(key)]

    assert asyncio.run(kept()) == ["b", "c"]
