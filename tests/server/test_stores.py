"""The response cache and stored responses, in memory and in a real Redis."""

import asyncio
import random
import re
import time
from itertools import product
from types import SimpleNamespace

import pytest
from redis import Redis

from lastword.backends import cache
from lastword.backends.stores import MemoryStore, Put, Record, RedisStore, Room
from tests.support.scripted import scripted
from tests.support.serving import HI, eventually, serving
from tests.support.upstreams import chat_reply, delta

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
OTHER = {"Authorization": "Bearer other"}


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


@pytest.mark.parametrize("stream", [False, True])
def test_the_cache_says_when_it_hit_and_honours_cache_control(gateway, store, stream):
    server = gateway([], {"cache": {}, **store})

    def ask(control, upstream_says):
        server.upstream.reply = chat_reply(upstream_says)
        body = {"messages": HI, "stream": stream}
        with server.open(CHAT, body, {"Cache-Control": control} if control else {}) as response:
            said = re.search(r'"content":"(\w+)"', response.read().decode())
            assert ("Age" in response.headers) == (response.headers["X-Cache"] == "HIT")
            return response.headers["X-Cache"], said[1] if said else response.status

    assert ask("no-store", "a") == ("BYPASS", "a")
    assert ask("only-if-cached", "b") == (None, 504)
    assert ask("", "c") == ("MISS", "c")
    assert ask("", "d") == ask('max-age="60", only-if-cached, new', "d") == ("HIT", "c")
    assert ask("no-store", "e") == ("BYPASS", "e")
    assert ask("", "f") == ("HIT", "c")
    for control, text in (("No-Cache", "g"), ("max-age=0", "h"), ("max-age=soon", "i")):
        assert ask(control, text) == ("BYPASS", text)
        assert ask("", "other") == ("HIT", text)


def test_a_reply_older_than_max_age_is_made_again(gateway, monkeypatch):
    server = gateway(chat_reply("a"), {"cache": {}})
    server.call(CHAT, {"messages": HI})
    later = time.time() + 100
    monkeypatch.setattr(cache, "time", SimpleNamespace(time=lambda: later))
    for control, expected in (("max-age=200", ("HIT", "100")), ("max-age=50", ("MISS", None))):
        with server.open(CHAT, {"messages": HI}, {"Cache-Control": control}) as response:
            assert (response.headers["X-Cache"], response.headers["Age"]) == expected


def test_both_stores_keep_exactly_what_their_entries_need(redis):
    """Redis has the same room for a caller as memory has, and both get the same random work."""
    room, rng = Room(60, capacity=100_000, shares=200), random.Random(0)
    client = Redis.from_url(redis.config["redis"])
    client.config_set("maxmemory", room.capacity * room.shares)
    leaves = [Record(f"leaf{n}", rng.randbytes(rng.choice([9, 9000, 70_000]))) for n in range(12)]
    entry_names = [f"entry{n}" for n in range(10)]
    names = entry_names + [leaf.name for leaf in leaves]

    async def run():
        stores = MemoryStore(room), RedisStore(redis.config["redis"], "test", room)
        needs, outcomes = {}, set()
        for _ in range(400):
            caller, name = rng.choice("ab"), rng.choice(entry_names)
            if rng.random() < 0.25:
                one, other = [await store.delete(caller, name) for store in stores]
            else:
                needed = rng.choices(leaves, k=rng.randint(0, 6))
                entry = Record(name, b"entry", [leaf.name for leaf in needed])
                given = [leaf for leaf in needed if rng.random() < 0.9]
                one, other = [await store.put(caller, entry, given) for store in stores]
                needs[caller, name] = entry.needs
            assert one == other
            outcomes.add(one)
            in_memory, in_redis = [await store.get(caller, names) for store in stores]
            assert in_memory == in_redis
            present = {name for name, value in zip(names, in_memory, strict=True) if value}
            entries = present.intersection(entry_names)
            assert present == entries.union(*(needs[caller, each] for each in entries))
        assert outcomes == {True, False, *Put}
        for store, caller, name in product(stores, "ab", entry_names):
            await store.delete(caller, name)
        assert stores[0].size == 0 and not client.keys()
        await stores[1].close()

    asyncio.run(run())


def test_with_more_callers_than_shares_the_one_that_holds_most_gives_way():
    async def kept():
        store = MemoryStore(Room(60, capacity=10_000, shares=1))
        puts = [
            ("small", "a", 1000),
            ("large", "b", 3000),
            ("large", "c", 3000),
            ("new", "d", 2000),
        ]
        for caller, name, size in puts:
            await store.put(caller, Record(name, b"x" * size))
        return [name for caller, name, _ in puts if await store.get(caller, [name]) != [None]]

    assert asyncio.run(kept()) == ["a", "c", "d"]
