"""Budgets, grammars and forced calls in formats with channels or a wrapper, on scripted models."""

import re

import pytest

from lastword.core.request import ToolCall
from lastword.formats.records import FORMATS
from tests.support.scripted import EOS
from tests.support.serving import HI, calls_of, reasoning_of, tool

TOOLS = [tool("ping", {"n": {"type": "integer"}}), tool("ping_all")]
TOOLS[0]["function"]["parameters"]["additionalProperties"] = False
BOOLEAN = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
}


class Speaker:
    """Scripts a model in one format."""

    def __init__(self, saying, name):
        self._saying, self._name, self.record = saying, name, FORMATS[name]
        self.channels = self.record.channels

    def thought(self, text):
        return self.record.reasoning.opening + text + self.channels.separator

    def answer(self, text):
        return self.channels.answer_headers[0] + text

    def calls(self, *arguments):
        return self.record.write_calls([ToolCall("", "ping", each) for each in arguments])

    def __call__(self, text, **options):
        markers = sorted(self.record.markers)
        script = re.findall("|".join([*map(re.escape, markers), "."]), text, re.DOTALL)
        return self._saying(*script, markers=markers, format=self._name, **options)


@pytest.fixture(params=["harmony", "muse", "inkling"])
def speak(request, saying):
    return Speaker(saying, request.param)


def test_reasoning_streams_apart_and_is_counted_with_its_header(speak):
    server = speak(speak.thought("hm") + speak.answer("ok"))
    reply = server.chat()
    assert (reasoning_of(reply.choices[0]), reply.choices[0].message.content) == ("hm", "ok")
    header = server.backend.preparer.tokenizer.encode(speak.record.reasoning.opening)
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(header) + 3
    for limit in range(1, reply.usage.completion_tokens):
        cut = server.choice(max_tokens=limit)
        assert "hm".startswith(reasoning_of(cut)) and "ok".startswith(cut.message.content)


def test_a_spent_budget_leads_to_an_answer_and_no_more_reasoning(speak):
    server = speak(speak.thought("abcdef") * 3, favourites={"z": 9})
    choice = server.choice(thinking_token_budget=2, max_tokens=60)
    assert reasoning_of(choice) == "ab" and choice.message.content
    choice = server.choice(reasoning_effort="none", max_tokens=40)
    assert reasoning_of(choice) == "" and choice.message.content


@pytest.mark.parametrize("rest", ["", "prose"])
def test_a_grammar_binds_the_message_to_the_user(speak, rest):
    text = speak.thought("not json") + (speak.answer(rest) if rest else "")
    favourites = {"u": 6, "t": 5, "f": 4, speak.channels.header_ends[0]: 7}
    choice = speak(text, favourites=favourites).choice(**BOOLEAN, max_tokens=99)
    assert (reasoning_of(choice), choice.message.content) == ("not json", "true")


def test_a_forced_call_follows_reasoning_and_its_schema(speak):
    favourites = {"1": 6, "p": 5, "c": 5, "}": 9, "<": 8, "/": 9, EOS: 10}
    server = speak(speak.thought("hm"), favourites=favourites)
    choice = server.choice(tools=TOOLS, tool_choice=tool("ping"), max_tokens=300)
    assert (reasoning_of(choice), choice.message.content) == ("hm", None)
    assert calls_of(choice) == [("ping", '{"n": 1}')]


def test_calls_can_be_several_one_or_none(speak):
    server = speak(speak.thought("hm") + speak.calls('{"n": 1}', '{"n": 2}'))
    both = [("ping", '{"n": 1}'), ("ping", '{"n": 2}')]
    for fields in ({}, {"tool_choice": "required"}, BOOLEAN):
        assert calls_of(server.choice(tools=TOOLS, **fields)) == both
        assert calls_of(server.choice(tools=TOOLS, parallel_tool_calls=False, **fields)) == both[:1]
    assert not calls_of(server.choice(tools=TOOLS, tool_choice="none", max_tokens=200))


def test_a_continued_message_is_answer_from_its_first_token(speak):
    messages = [*HI, {"role": "assistant", "content": "It"}]
    server = speak("", favourites={"s": 50})
    choice = server.choice(messages, continue_final_message=True, max_tokens=4)
    assert reasoning_of(choice) == "" and choice.message.content.endswith("ss")


def test_a_wrapper_may_open_a_constrained_answer(saying):
    server = saying(*"<think>a</think><response>true</response>", markers=(), format="granite-3")
    for fields in ({}, BOOLEAN):
        choice = server.choice(**fields)
        assert (reasoning_of(choice), choice.message.content) == ("a", "true")


def test_a_spent_budget_also_opens_the_wrapper(saying):
    server = saying(
        *"<think>a", *"x" * len("</think><response>"), "b", markers=(), format="granite-3"
    )
    choice = server.choice(thinking_token_budget=1)
    assert (reasoning_of(choice), choice.message.content) == ("a", "b")
