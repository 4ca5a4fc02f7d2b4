"""Another model answers when the one that was asked for fails before its reply has begun."""

import pytest
from aiohttp import web

from lastword.server import exchange
from tests.support.serving import HI, serving, user
from tests.support.upstreams import chat_reply, delta

CHAT = "/v1/chat/completions"


@pytest.fixture
def chain(stack, upstream):
    def start(*replies, first=None, second=None, **config):
        behind = list(map(upstream, replies))
        names = ["model", "second", "third"][: len(behind)]
        models = {name: {"upstream": each.url} for name, each in zip(names, behind, strict=True)}
        models["model"] |= {"fallback": names[1:], **(first or {})}
        models["second"] |= second or {}
        server = stack.enter_context(serving(models=models, **config))
        server.behind = behind
        return server

    return start


def status(code):
    return lambda: web.Response(status=code)


@pytest.mark.parametrize(
    "failure", [status(503), status(429), status(401), [delta(role="assistant")]]
)
def test_the_reply_names_the_model_that_wrote_it(chain, failure):
    server = chain(failure, status(400), chat_reply("ok"))
    reply, message, response = server.chat(), server.message(), server.response()
    assert reply.model == message.model == response.model == "third"
    assert reply.choices[0].message.content == message.content[0].text == "ok"
    assert server.openai.responses.retrieve(response.id).model == "third"
    frames = server.frames(CHAT, {"model": "model", "messages": HI})
    assert {frame["model"] for frame in frames[:-1]} == {"third"}
    assert server.behind[2].body["model"] == "third"


def test_a_stream_that_was_kept_alive_meanwhile_ends_with_the_right_name(chain, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    frames = chain([0.1], chat_reply("ok")).frames(
        "/v1/responses", {"model": "model", "input": "Hi"}
    )
    assert (frames[-1]["type"], frames[-1]["response"]["model"]) == ("response.completed", "second")


@pytest.mark.parametrize(("reply", "code"), [(status(400), 400), ([delta("par")], 502)])
def test_a_refusal_or_a_reply_that_has_begun_stands(chain, reply, code):
    server = chain(reply, chat_reply("ok"))
    assert server.call(CHAT, {"model": "model", "messages": HI})[0] == code
    assert not server.behind[1].requests


def test_if_all_fail_the_first_error_is_given(chain):
    assert chain(status(429), status(500)).call(CHAT, {"model": "model", "messages": HI})[0] == 429


def test_the_policies_of_both_apply(chain):
    detectors = {
        word: {"kind": "words", "words": [word], "action": "redact"} for word in ("ab", "cd")
    }
    first, second = ({"detectors": {"input": [word], "output": [word]}} for word in detectors)
    server = chain(
        status(503), chat_reply("ab cd"), first=first, second=second, detectors=detectors
    )
    assert server.choice(user("ab cd")).message.content == "[REDACTED] [REDACTED]"
    assert server.behind[1].body["messages"] == user("[REDACTED] [REDACTED]")


def test_a_key_never_falls_back_to_a_model_that_it_may_not_use(chain, monkeypatch):
    monkeypatch.setenv("NARROW", "k")
    keys = {"narrow": {"key_env": "NARROW", "models": ["model"]}}
    server = chain(status(503), chat_reply("ok"), key_tables=keys)
    code, _ = server.call(CHAT, {"model": "model", "messages": HI}, {"Authorization": "Bearer k"})
    assert code == 503 and not server.behind[1].requests
