"""Loops, through each protocol and both kinds of model."""

import json

import pytest

from lastword import Generator
from tests.conftest import SMALL
from tests.support.scripted import scripted
from tests.support.serving import HI, calls_of, eventually, reasoning_of, serving, tool
from tests.support.upstreams import call, chat_reply, delta, message_reply, text_block

CHAT = "/v1/chat/completions"
LINE = "Wait, let me check that once more. "
SOON = {"min_characters": 200}
SIZES = {"max_pattern_size": 20, "min_count": 3}


def test_a_loop_is_reported_as_cut_in_every_protocol(saying, gateway):
    local = saying(*[LINE] * 150)
    text = local.choice().message.content
    behind_messages = gateway(message_reply(*text_block(0, LINE * 150)), protocol="messages")
    for server in (local, gateway(chat_reply(*[LINE * 3] * 50)), behind_messages):
        choice = server.choice()
        assert (choice.finish_reason, choice.ending["cause"]) == ("length", "repetition")
        assert choice.message.content == text
        assert server.message().stop_reason == "max_tokens"
        assert server.response().status == "incomplete"
    assert local.complete("<|reply|>").choices[0].finish_reason == "length"


def test_a_looping_upstream_is_hung_up_on(gateway):
    server = gateway([delta(LINE * 150), 30])
    assert server.choice().ending == {"cause": "repetition", "usage_estimated": True}
    eventually(lambda: not server.upstream.open)


def test_a_looping_call_is_cut_and_so_is_a_loop_of_calls(saying, gateway):
    opening, whole = '{"a": "', '{"a": "once more"}'
    in_one = [
        saying("<tool_call>", '{"name": "f", "arguments": ' + opening, *[LINE] * 20),
        gateway([call(opening, "f", index=0), *[call(LINE, index=0)] * 20, *chat_reply()]),
    ]
    of_many = [
        saying(*["<tool_call>", f'{{"name": "f", "arguments": {whole}}}', "</tool_call>"] * 30),
        gateway([*(call(whole, "f", index=n, id=f"c{n}") for n in range(30)), *chat_reply()]),
    ]
    for server in (*in_one, *of_many):
        choice = server.choice(tools=[tool("f")], repetition_detection=SOON)
        assert (choice.finish_reason, choice.ending["cause"]) == ("length", "repetition")
        first = calls_of(choice)[0][1]
        assert LINE * 5 in first if server in in_one else json.loads(first) == json.loads(whole)


class Ruminating:
    """Makes a scripted model think its thought for as long as the block is open."""

    def __init__(self, model):
        self._ids = {piece: i for i, piece in enumerate(model.preparer.tokenizer.pieces)}
        model.engine.runner._next = self._next

    def _next(self, past):
        think, close, answer = (self._ids[each] for each in (b"<think>", b"</think>", b"42"))
        if think not in past:
            return think
        if close not in past:
            return self._ids[LINE.encode()]
        return self._ids[b"<|eos|>"] if answer in past else answer


@pytest.fixture
def ruminating(stack):
    model = scripted(LINE, "42")
    Ruminating(model)
    return stack.enter_context(serving(model))


def test_a_looping_thought_is_closed_and_the_answer_follows(ruminating):
    number = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
    for options in ({}, {"response_format": number}):
        choice = ruminating.choice(**options)
        assert (choice.message.content, choice.finish_reason) == ("42", "stop")
        assert choice.ending["reasoning_looped"] and choice.ending["reasoning_closed"]
        assert reasoning_of(choice).startswith(LINE * 50)
    endless = ruminating.choice(repetition_detection=False, max_tokens=150)
    assert endless.ending["empty_because"] == "reasoning_hit_limit"


def test_a_gateway_leaves_loops_to_a_server_that_can_close_a_thought(ruminating):
    table = {"upstream": f"{ruminating.url}/v1", "repetition_detection": SOON}
    with serving(models={"model": table}) as server:
        choice = server.choice()
        assert choice.message.content == "42" and len(reasoning_of(choice)) < 400
        assert server.response(repetition_detection=False, max_output_tokens=150).output_text == ""


def test_any_other_upstreams_looping_thought_is_cut(gateway):
    choice = gateway([*[delta(reasoning=LINE)] * 150, *chat_reply("42")]).choice()
    assert (choice.finish_reason, choice.message.content or "") == ("length", "")
    assert choice.ending["reasoning_looped"] and not choice.ending["reasoning_closed"]


def test_an_upstreams_own_finish_for_a_loop_is_a_cut(gateway):
    server = gateway(chat_reply("aaa", finish="repetition"))
    choice = server.choice(repetition_detection=SIZES)
    assert (choice.finish_reason, choice.ending["cause"]) == ("length", "repetition")
    assert server.upstream.body["repetition_detection"] == SIZES
    for ours in (False, SOON):
        server.choice(repetition_detection=ours)
        assert "repetition_detection" not in server.upstream.body


def test_no_loop_is_found_within_min_tokens(saying, gateway):
    options = {"repetition_detection": SOON, "min_tokens": 100}
    assert 100 < saying(*[LINE] * 150).chat(**options).usage.completion_tokens < 105
    for reply in (chat_reply(LINE * 30), [delta(reasoning=LINE * 30), *chat_reply()]):
        choice = gateway(reply).choice(**options)
        assert len(choice.message.content or reasoning_of(choice)) == 450


def test_a_request_overrides_its_models_setting_also_in_the_cache(gateway):
    server = gateway(chat_reply(LINE * 150), {"cache": {}}, repetition_detection=False)
    assert server.choice().finish_reason == "stop"
    assert server.choice(repetition_detection=True).finish_reason == "length"
    assert server.choice(repetition_detection=None).finish_reason == "stop"


@pytest.mark.parametrize(
    "value",
    [
        "off",
        {"min_repeats": 1},
        {"min_repeat": 5},
        {"max_pattern_size": 5},
        {"max_pattern_size": 5, "min_pattern_size": 6, "min_count": 2},
        SIZES | SOON,
    ],
)
def test_a_bad_setting_is_refused_by_name(saying, value):
    status, body = saying("a").call(CHAT, {"messages": HI, "repetition_detection": value})
    assert (status, body["error"]["param"]) == (400, "repetition_detection")


def test_a_real_models_loop_is_cut_by_the_models_own_setting():
    with Generator(SMALL, threads=1, repetition_detection=SOON) as generator:
        result = generator.generate("It rained. " * 9 + "It", temperature=0, max_tokens=200)
    assert result.ending.cause == "repetition" and result.text.count("It rained.") > 15
