"""Stored responses: what they cost, whose room they take, and what outlives what."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from redis import Redis

from lastword.backends.stores import MemoryStore
from tests.support.serving import eventually, user
from tests.support.upstreams import chat_reply, delta

RESPONSES = "/v1/responses"
MINE, OTHER = {"Authorization": "Bearer dummy"}, {"Authorization": "Bearer other"}
ADDRESS = "ada@example.org"
VERSION_1 = Path(__file__).with_name("responses_version_1.json")
"""The keys and values that the first release wrote to Redis for two turns, under the key `dummy`."""


def make(server, given, previous=None, headers=MINE, **fields):
    body = {"input": given, "previous_response_id": previous and previous["id"], **fields}
    status, reply = server.call(RESPONSES, body, headers)
    assert status == 200, reply
    return reply


def fetch(server, response, headers=MINE, method=None):
    return server.call(f"{RESPONSES}/{response['id']}", None, headers, method)


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def sent(server):
    return [message["content"] for message in server.upstream.body["messages"]]


@pytest.fixture
def stored_bytes(store, monkeypatch):
    """Redis's own figure, or the memory store's."""
    if store:
        client = Redis.from_url(store["redis"])
        return lambda: sum(client.memory_usage(key, samples=0) for key in client.scan_iter())
    made, make_store = [], MemoryStore.__init__
    monkeypatch.setattr(
        MemoryStore, "__init__", lambda self, room: made.append(self) or make_store(self, room)
    )
    return lambda: sum(each.size for each in made)


def test_a_chain_stores_only_what_each_turn_adds(gateway, store, stored_bytes):
    server, instructions = gateway(chat_reply("a"), store), "Be brief. " * 2000
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 100_000}
    chain = [make(server, user([image]), instructions=instructions)]
    after_first = stored_bytes()
    for turn in range(140):  # Enough items for a tree of three levels.
        chain.append(make(server, str(turn), chain[-1], instructions=instructions))
        del server.upstream.requests[:-1]
    assert stored_bytes() - after_first < 140 * 8000
    assert sent(server)[1][0]["image_url"]["url"] == image["image_url"]
    assert sent(server)[2:] == [text for turn in range(140) for text in ("a", str(turn))]
    assert fetch(server, chain[70]) == (200, chain[70])
    make(server, "branch", chain[1])
    assert sent(server)[1:] == ["a", "0", "a", "branch"]


def test_a_history_that_is_sent_again_is_not_stored_again(gateway, store, stored_bytes):
    server, items = gateway(chat_reply("a"), store), user("x" * 200_000)
    for turn in range(10):
        changing = {"role": "system", "content": f"It is minute {turn}."}
        items += [*references(make(server, [changing, *items])), *user(str(turn))]
    assert 200_000 < stored_bytes() < 300_000


def test_one_key_cannot_evict_anothers(gateway, store):
    if store:
        client = Redis.from_url(store["redis"])
        client.config_set("maxmemory", "6mb")
        client.config_set("maxmemory-policy", "allkeys-lru")
    server = gateway(chat_reply("a"), {"responses": {"mib": 1}, **store})
    others = make(server, "x" * 300_000, headers=OTHER)
    mine = [make(server, f"{turn:03}" * 70_000) for turn in range(40)]
    assert fetch(server, others, OTHER) == (200, others)
    assert (fetch(server, mine[0])[0], fetch(server, mine[-1])[0]) == (404, 200)


def test_a_conversation_past_its_room_is_answered_and_evicts_nothing(gateway, store):
    server = gateway(chat_reply("a"), {"responses": {"mib": 1}, **store})
    first = make(server, "x" * 600_000)
    second = make(server, "y" * 600_000, first)
    assert (fetch(server, first)[0], fetch(server, second)[0]) == (200, 404)


def test_deleting_a_response_takes_nothing_from_a_later_one(gateway, store, stored_bytes):
    server = gateway(chat_reply("a"), store)
    first = make(server, "one")
    second = make(server, "two", first)
    assert fetch(server, first, method="DELETE")[0] == 200
    assert fetch(server, first)[0] == fetch(server, first, method="DELETE")[0] == 404
    make(server, "three", second, store=False)
    assert sent(server) == ["one", "a", "two", "a", "three"]
    fetch(server, second, method="DELETE")
    assert stored_bytes() == 0


def test_a_conversation_in_use_outlives_its_first_response(gateway, store):
    server = gateway(chat_reply("a"), {"responses": {"seconds": 1}, **store})
    first = last = make(server, "one")
    while fetch(server, first)[0] == 200:
        time.sleep(0.1)
        last = make(server, "more", last)
    make(server, "again", last)
    assert sent(server)[:3] == ["one", "a", "more"]
    make(server, [*references(first), *user("two")])
    assert sent(server) == ["a", "two"]


def test_a_response_deleted_while_the_next_is_made_is_stored_again_with_it(gateway, store):
    server = gateway(chat_reply("a"), store)
    first = make(server, [*user("one")] * 20)
    server.upstream.reply = [0.3, *chat_reply("b")]
    with ThreadPoolExecutor() as pool:
        second = pool.submit(make, server, "two", first)
        eventually(lambda: len(server.upstream.requests) == 2)
        assert fetch(server, first, method="DELETE")[0] == 200
    server.upstream.reply = chat_reply("c")
    make(server, "three", second.result())
    assert sent(server) == [*["one"] * 20, "a", "two", "b", "three"]


def test_an_item_reference_stands_for_its_item_and_only_for_its_key(gateway, store):
    server = gateway([delta(reasoning="hm"), *chat_reply("a")], store)
    first = make(server, "one")
    make(server, [*user("one"), *first["output"], *user("two")])
    in_full = server.upstream.body
    thought, text = references(first)
    items = [*user("one"), thought, {"id": text["id"]}, *user("two")]
    make(server, items)
    assert server.upstream.body == in_full and sent(server) == ["one", "a", "two"]
    status, body = server.call(RESPONSES, {"input": items}, OTHER)
    assert status == 404 and thought["id"] in body["error"]["message"]
    for bad, expected in (("a b", 404), (first["id"], 404), (None, 400), (7, 400)):
        assert server.call(RESPONSES, {"input": [thought | {"id": bad}]}, MINE)[0] == expected


def test_each_reference_counts_toward_the_requests_memory(gateway):
    server = gateway(
        chat_reply("a" * 10_000),
        {"limits": {"request_memory_bytes": 500_000}},
        repetition_detection=False,
    )
    assert server.call(RESPONSES, {"input": references(make(server, "one")) * 100}, MINE)[0] == 413


@pytest.mark.parametrize("action", ["redact", "block"])
def test_a_referenced_item_is_guarded_and_stored_as_it_was_let_through(gateway, store, action):
    server = gateway(chat_reply(ADDRESS), store)
    items = [*references(make(server, "one")), *user("two")]
    server.upstream.reply = chat_reply("b")
    server.upstream.requests.clear()
    guarded = make(server, items, detectors={"input": {"pii": {"action": action}}})
    make(server, "three", guarded)
    assert sent(server) == (
        ["[REDACTED]", "two", "b", "three"] if action == "redact" else ["three"]
    )
    assert ADDRESS not in json.dumps([body for _, body in server.upstream.requests])


def test_a_reference_to_guarded_output_gives_what_the_caller_saw(gateway):
    server = gateway(chat_reply(ADDRESS))
    first = make(server, "one", detectors={"output": {"pii": {"action": "redact"}}})
    make(server, [*references(first), *user("two")])
    assert sent(server) == ["[REDACTED]", "two"]


def test_input_tokens_is_what_the_response_would_count(saying):
    server = saying("an answer")
    first = make(server, "one")
    for fields in (
        {"input": "two", "instructions": "Be brief.", "tools": [{"type": "function", "name": "f"}]},
        {"input": "two", "previous_response_id": first["id"]},
        {"input": [*references(first), *user("two")]},
    ):
        steps = len(server.backend.engine.runner.steps)
        counted = server.openai.responses.input_tokens.count(model="model", **fields)
        assert len(server.backend.engine.runner.steps) == steps
        usage = server.openai.responses.create(model="model", **fields).usage
        assert (counted.object, counted.input_tokens) == (
            "response.input_tokens",
            usage.input_tokens,
        )


def test_entries_of_version_1_open_and_can_be_continued(gateway, redis):
    entries, client = json.loads(VERSION_1.read_text()), Redis.from_url(redis.config["redis"])
    client.mset(entries)
    first, second = (json.loads(value)["response"] for value in entries.values())
    server = gateway(chat_reply("a"), redis.config)
    assert [fetch(server, each) for each in (first, second)] == [(200, first), (200, second)]
    assert fetch(server, first, OTHER)[0] == 404
    make(server, [*references(second), *user("And now?")], store=False)
    assert sent(server) == ["14 degrees.", "And now?"]

    third = make(server, "Thanks.", second)
    assert [fetch(server, each, method="DELETE")[0] for each in (first, second)] == [200, 200]
    assert [key.split(b":")[2] for key in client.scan_iter()] == [b"2"]
    make(server, "Bye.", third)
    assert sent(server) == ["Weather in Kraków?", "", "14", "14 degrees.", "Thanks.", "a", "Bye."]
    called = server.upstream.body["messages"][1]
    assert called["reasoning_content"] == "Look it up."
    assert called["tool_calls"][0]["function"]["arguments"] == '{"city":"Kraków"}'
