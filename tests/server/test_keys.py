"""Named keys: their models and their limits, in one process and through Redis."""

import asyncio
import hashlib
import re
from datetime import UTC, datetime

import anthropic
import openai
import pytest
from aiohttp import web

from lastword.server import ledgers
from lastword.server.keys import named_keys, plain_keys
from tests.support.serving import HI, eventually, serving, user
from tests.support.upstreams import DONE, chat_reply, delta, usage

CHAT = "/v1/chat/completions"
TEAM, OTHER = {"x-api-key": "dummy"}, {"x-api-key": "other"}
ENDLESS = [delta("x" * 800), 30]


@pytest.fixture(autouse=True)
def _team_key(monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "dummy")


@pytest.fixture
def keyed(stack, upstream):
    """Starts a gateway with the named key `team`, which the SDKs use, and a plain key."""

    def start(reply, names=("model",), config=None, **settings):
        behind = upstream(reply)
        server = serving(
            models={name: {"upstream": behind.url} for name in names},
            keys=["other"],
            key_tables={"team": {"key_env": "TEAM_KEY", **settings}},
            **(config or {}),
        )
        server = stack.enter_context(server)
        server.upstream = behind
        return server

    return start


@pytest.fixture(params=["one server", "two with Redis"])
def pair(request, keyed):
    """Starts two servers that must count together. Without Redis, they are the same one."""

    def start(reply, **limits):
        if request.param == "one server":
            return [keyed(reply, **limits)] * 2
        config = request.getfixturevalue("redis").config
        return [keyed(reply, config=config, **limits) for _ in range(2)]

    return start


def ask(server, key=TEAM, **fields):
    with server.open(CHAT, {"messages": HI} | fields, key) as response:
        response.read()
        return response.status, response.headers


def test_a_key_keeps_its_caller_id_when_it_is_named(tmp_path):
    (tmp_path / "key").write_text("dummy\n")
    tables = {"key_env": "TEAM_KEY"}, {"key_file": str(tmp_path / "key")}
    keys = [*plain_keys(["dummy"]), *(named_keys({"a": each}, ())[0] for each in tables)]
    assert {key.digest for key in keys} == {hashlib.sha256(b"dummy").hexdigest()}


def test_a_response_stored_under_a_plain_key_opens_once_the_key_is_named(keyed, upstream, redis):
    models = {"model": {"upstream": upstream(chat_reply("kept")).url}}
    with serving(models=models, keys=["dummy"], **redis.config) as before:
        stored = before.openai.responses.create(model="model", input="Hi").id
    server = keyed([], config=redis.config)
    assert server.openai.responses.retrieve(stored).output_text == "kept"
    assert server.call(f"/v1/responses/{stored}", None, OTHER)[0] == 404


def test_a_key_sees_and_uses_only_its_models(keyed):
    server = keyed(chat_reply("a"), ["small", "big"], models=["small"])
    assert [model.id for model in server.openai.models.list()] == ["small"]
    assert len(server.call("/v1/models", None, OTHER)[1]["data"]) == 2
    body = {"model": "big", "messages": HI, "max_tokens": 1}
    for path, fields in [
        (CHAT, body),
        ("/v1/messages", body),
        ("/v1/messages/count_tokens", body),
        ("/v1/completions", {"model": "big", "prompt": "a"}),
        ("/v1/responses", {"model": "big", "input": "a"}),
        ("/api/v2/chat/completions-detection", body | {"detectors": {"input": {"pii": {}}}}),
        ("/tokenize", body),
        ("/detokenize", {"model": "big", "tokens": [1]}),
        ("/tokenizer_info?model=big", None),
        ("/v1/models/big", None),
    ]:
        assert server.call(path, fields, TEAM)[0] == 403, path
    assert not server.upstream.requests
    status, reply = server.call(CHAT, body | {"model": "absent"}, TEAM)
    assert status == 404 and "big" not in str(reply)
    assert ask(server, model="small")[0] == ask(server, OTHER, model="big")[0] == 200


@pytest.mark.parametrize(("allowed", "usable"), [(["a"], ["a"]), (["*"], ["a", "b"]), ([], [])])
def test_names_that_are_passed_on_are_allowed_singly_or_all_together(keyed, allowed, usable):
    listing = {"data": [{"id": "a"}, {"id": "b"}]}
    server = keyed(chat_reply("a"), ["*", "big"], models=allowed)
    server.upstream.routes["/v1/models"] = listing
    assert [model.id for model in server.openai.models.list()] == usable
    assert [name for name in ("a", "b", "big") if ask(server, model=name)[0] == 200] == usable


def test_requests_past_the_limit_get_429_with_the_headers_of_both_sdks(pair):
    one, two = pair(chat_reply("a"), requests_per_minute=2, tokens_per_minute=1000)
    remaining = [ask(s, stream=True)[1]["x-ratelimit-remaining-requests"] for s in (one, two)]
    assert remaining == ["1", "0"]
    with pytest.raises(openai.RateLimitError, match="requests_per_minute is 2") as refusal:
        one.openai.chat.completions.create(model="model", messages=HI)
    headers = refusal.value.response.headers
    assert refusal.value.code == "rate_limit_exceeded" and 1 <= int(headers["retry-after"]) <= 30
    assert (headers["x-ratelimit-limit-requests"], headers["x-ratelimit-limit-tokens"]) == (
        "2",
        "1000",
    )
    assert re.fullmatch(r"1m0s|\d+s", headers["x-ratelimit-reset-requests"])
    with pytest.raises(anthropic.RateLimitError) as refusal:
        two.anthropic.messages.create(model="model", messages=HI, max_tokens=9)
    headers = refusal.value.response.headers
    assert headers["anthropic-ratelimit-requests-remaining"] == "0"
    assert datetime.fromisoformat(headers["anthropic-ratelimit-requests-reset"]) > datetime.now(UTC)
    assert ask(one, OTHER)[0] == one.call("/v1/models", None, TEAM)[0] == 200


def test_tokens_are_charged_by_usage_and_a_key_in_debt_waits(pair):
    one, two = pair([delta("a"), delta(finish="stop"), usage(55, 5), DONE], tokens_per_minute=100)
    assert 40 <= int(ask(one)[1]["x-ratelimit-remaining-tokens"]) < 60
    assert ask(two, messages=user("word " * 100))[0] == 429  # Its prompt alone would not fit.
    assert ask(two, stream=True)[0] == 200
    status, headers = ask(one)
    assert (status, headers["anthropic-ratelimit-tokens-remaining"]) == (429, "0")
    assert 1 < int(headers["retry-after"]) <= 13


def test_a_refused_request_costs_no_tokens_and_one_that_hangs_up_does(keyed):
    server = keyed(lambda: web.json_response({}, status=400), tokens_per_minute=60)
    for _ in range(2):  # Each is larger than the whole limit.
        assert ask(server, messages=user("word " * 100))[0] == 400
    server.upstream.reply = ENDLESS
    with server.open(CHAT, {"messages": HI, "stream": True}, TEAM) as response:
        next(line for line in response if b"xxx" in line)
    eventually(lambda: not server.upstream.open)
    eventually(lambda: ask(server, messages=None)[0] == 429)


def test_concurrent_requests_are_limited_until_one_ends_or_hangs_up(pair):
    one, two = pair(chat_reply("a"), concurrent_requests=1)
    for stream in (True, False) * 5:
        assert ask(one, stream=stream)[0] == ask(two, stream=stream)[0] == 200
    one.upstream.reply = ENDLESS
    with one.open(CHAT, {"messages": HI, "stream": True}, TEAM):
        status, headers = ask(two)
        assert (status, headers["retry-after"]) == (429, "1")
        one.upstream.reply = chat_reply("a")
        assert ask(two, OTHER)[0] == 200
    eventually(lambda: ask(two)[0] == 200)


def test_limits_hold_in_each_process_while_redis_is_down(keyed, redis):
    server = keyed(
        chat_reply("a"), config=redis.config, requests_per_minute=2, concurrent_requests=1
    )
    redis.kill()
    redis.wait()
    assert [ask(server)[0] for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize("shared", [False, True])
def test_a_bucket_never_overfills_under_a_burst_and_drains(request, shared):
    url = request.getfixturevalue("redis").config["redis"] if shared else None

    async def check():
        ledger = ledgers.RedisLedger(url) if shared else ledgers.MemoryLedger()
        burst = await asyncio.gather(*(ledger.fill("slow", 3, 1, 1) for _ in range(200)))
        assert sum(added for added, _ in burst) == 3
        await ledger.fill("fast", 6000, 6000)
        await asyncio.sleep(0.1)
        assert (await ledger.fill("fast", 6000, 5, 5))[0]
        await ledger.close()

    asyncio.run(check())


def test_a_seat_is_kept_while_its_process_lives_and_lapses_after(redis, monkeypatch):
    monkeypatch.setattr(ledgers, "SEAT_SECONDS", 0.9)

    async def check():
        dying, other = (ledgers.RedisLedger(redis.config["redis"]) for _ in range(2))
        assert await dying.take_seat("group", 1, "a")
        await asyncio.sleep(1.2)
        assert not await other.take_seat("group", 1, "b")
        await dying.close()
        await asyncio.sleep(1)
        assert await other.take_seat("group", 1, "b")
        await other.close()

    asyncio.run(check())
