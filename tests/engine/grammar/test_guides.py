"""Reasoning, grammars and calls together, on scripted models."""

import json
import logging
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pytest
from pydantic import BaseModel, Field

from lastword import Generator
from lastword.core.request import ToolCall
from tests.support.scripted import EOS, make_tokenizer, scripted
from tests.support.serving import HI, calls_of, reasoning_of, tool
from tests.support.turns import RECORDS

OPEN = {"opening": "<think>\n"}
N = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
N["additionalProperties"] = False
CLOSERS = {"}": 9, '"': 8, "]": 7, "1": 6, EOS: 10}
"""What a model prefers once it is off its script, so that its JSON ends."""


def schema(value, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value, **more}}}


def call(name, arguments):
    return ["<tool_call>", *f'\n{{"name": "{name}", "arguments": {arguments}}}\n', "</tool_call>"]


def test_reasoning_is_counted_by_position(saying):
    reply = saying("a", "b", "c", "</think>", "k", EOS, **OPEN).chat()
    usage, message = reply.usage, reply.choices[0].message
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (6, 4)
    assert (message.reasoning_content, message.reasoning, message.content) == ("abc", "abc", "k")


def test_a_block_that_never_closes_stays_reasoning_and_is_logged(saying, caplog):
    caplog.set_level(logging.INFO, "lastword")
    reply = saying("it is", " 9", EOS, **OPEN).chat()
    (choice,) = reply.choices
    assert (reasoning_of(choice), choice.message.content) == ("it is 9", "")
    assert choice.ending == {
        "cause": "end_of_turn",
        "empty_because": "reasoning_never_closed",
        "reasoning_closed": False,
    }
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    assert "request generated tokens but no content" in caplog.text
    assert "reasoning_tokens=2 reasoning_bytes=7 reasoning_closed=false" in caplog.text


def test_a_prompt_that_closed_the_block_keeps_it_closed(saying):
    choice = saying("<think>", "x", opening="<think>\n\n</think>\n").choice()
    assert (reasoning_of(choice), choice.message.content) == ("", "<think>x")


def test_invalid_bytes_in_reasoning_do_not_lose_a_call(saying):
    choice = saying(b"\xc3", "(", "</think>", *call("f", "{}"), **OPEN).choice(tools=[tool("f")])
    assert (reasoning_of(choice), calls_of(choice)) == ("\ufffd(", [("f", "{}")])


def test_stops_leave_reasoning_calls_and_json_alone(saying):
    choice = saying("the Q: is easy", "</think>", "7 Q: next", **OPEN).choice(stop="Q:")
    assert (reasoning_of(choice), choice.message.content) == ("the Q: is easy", "7 ")
    choice = saying(*call("fix", "{}")).choice(stop="x", tools=[tool("fix")])
    assert (calls_of(choice), choice.finish_reason) == ([("fix", "{}")], "tool_calls")
    assert saying(*'{"n": 12}').choice(stop=["n", "}"], **schema(N)).message.content == '{"n": 12}'


@pytest.mark.parametrize("start", [[], ["<think>"]])
@pytest.mark.parametrize("closer", [["</think>"], ["\n", "</think>", "\n\n"]])
@pytest.mark.parametrize("logprobs", [False, True])
def test_a_grammar_binds_the_answer_and_not_the_reasoning(saying, start, closer, logprobs):
    server = saying(*start, "not", " json", *closer, *'{"n": 4}', "junk", **({} if start else OPEN))
    reply = server.chat(**schema(N), logprobs=logprobs, min_tokens=50, ignore_eos=True)
    (choice,) = reply.choices
    assert (reasoning_of(choice), choice.message.content) == ("not json", '{"n": 4}')
    assert choice.finish_reason == "stop"
    assert reply.usage.completion_tokens == len(start) + 2 + len(closer) + 8


def test_a_spelled_out_closer_cannot_carry_text_past_the_grammar(saying):
    server = saying("hm", "</think", ">oops", markers=(), favourites={">": 9, "t": 5}, **OPEN)
    choice = server.choice(**schema({"type": "boolean"}))
    assert (reasoning_of(choice), choice.message.content) == ("hm", "true")


def test_eos_waits_for_the_grammar(saying):
    server = saying("hm", EOS, favourites={"</think>": 9, "t": 5}, **OPEN)
    choice = server.choice(**schema({"type": "boolean"}))
    assert (reasoning_of(choice), choice.message.content) == ("hm", "true")


@pytest.mark.parametrize("favourite", [" ", "\n"])
def test_no_padding_is_possible(saying, favourite):
    server = saying("</think>", favourites={favourite: 99, **CLOSERS}, **OPEN)
    choice = server.choice(**schema(N), thinking_token_budget=3, max_tokens=40)
    assert (choice.message.content, choice.finish_reason) == ('{"n": 1}', "stop")


def test_a_grammar_keeps_its_own_leading_newline(saying):
    choice = saying("hm", "</think>", "x", **OPEN).choice(structured_outputs={"regex": "\nok\n"})
    assert choice.message.content == "\nok\n"


def test_forced_tokens_take_one_step_and_a_finished_grammar_none(saying):
    server = saying(*'{"a_long_key_name": true}', opening="</think>", speculation=False)
    body = schema(
        N
        | {"properties": {"a_long_key_name": {"type": "boolean"}}, "required": ["a_long_key_name"]}
    )
    _, reply = server.call("/v1/chat/completions", {"messages": HI, "max_tokens": 25, **body})
    assert reply["choices"][0]["message"]["content"] == '{"a_long_key_name": true}'
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert len(server.backend.engine.runner.steps) == 1


@pytest.mark.parametrize(
    "name", ["thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"]
)
def test_a_budget_forces_the_whole_closing_sequence(saying, name):
    server = saying("<think>", *"abcdefghijklmn", "answer")
    reply = server.chat(**{name: 3})
    assert (reasoning_of(reply.choices[0]), reply.choices[0].message.content) == ("abc", "answer")
    assert reply.usage.completion_tokens == 1 + 3 + len(["\n", "</think>", "\n", "\n"]) + 2
    assert reasoning_of(server.choice(**{name: -1})) == "abcdefghijklmnanswer"


def test_no_effort_closes_a_block_that_the_template_insists_on(saying):
    choice = saying(*"abcdefghijk", "answer", **OPEN).choice(reasoning_effort="none")
    assert (reasoning_of(choice), choice.message.content) == ("", "answer")


@pytest.mark.parametrize(
    ("outputs", "content"),
    [
        ({"choice": ["no", 'y"es']}, "no"),
        ({"regex": r"\d{3}/x"}, "111/x"),
        ({"grammar": 'start: "a" B\nB: /n+o/'}, "ano"),
        ({"grammar": 'root ::= "x" [0-9]'}, "x1"),
        ({"json": '{"const": [1, 2]}'}, "[1, 2]"),
        ({"json_object": True}, "{}"),
    ],
)
def test_each_kind_of_structured_output(saying, outputs, content):
    server = saying("prose", favourites={"o": 5, "n": 4, **CLOSERS})
    assert server.choice(structured_outputs=outputs).message.content == content


def test_what_cannot_be_enforced_is_named_and_the_rest_is_enforced(saying):
    items = {"type": "string", "pattern": "(?<!x)$", "format": "colour"}
    loose = {"type": "array", "items": items, "uniqueItems": True, "minItems": 1}
    choice = saying("prose", favourites={'"': 9, "]": 8}).choice(**schema(loose))
    assert choice.ending["unenforced"] == ["format", "pattern", "uniqueItems"]
    assert len(json.loads(choice.message.content)) == 1


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: Annotated[float, Field(gt=0, lt=90)]


class Tree(BaseModel):
    label: Annotated[str, Field(min_length=2, max_length=5)]
    children: Annotated[list["Tree"], Field(max_length=2)] = []


class Record(BaseModel):
    id: UUID
    born: date
    colour: Colour | None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    pair: tuple[bool, Annotated[int, Field(multiple_of=5, ge=0, le=99)]]
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-\d$")]
    price: Decimal
    scores: dict[str, bool]
    tree: Tree


ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "email": {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",  # noqa: E501
        },
        "count": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "map": {
            "type": "object",
            "propertyNames": {"type": "string"},
            "additionalProperties": {"type": "null"},
        },
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["email", "count", "map", "next"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("source", [Record.model_json_schema(), ZOD], ids=["pydantic", "zod"])
def test_a_model_that_guesses_at_random_still_satisfies_generated_schemas(source):
    favourites = {'"': 32, "}": 31, "]": 30, ",": 31, "@": 30, ".": 29, "n": 29}
    favourites |= dict.fromkeys("abcXYZ0123456789{[ -\\é", 28)
    with Generator(scripted(favourites=favourites, opening="</think>")) as generator:
        result = generator.generate(HI, n=24, seed=1, temperature=1, **schema(source, strict=True))
    assert len({choice.text for choice in result.choices}) == 24
    for choice in result.choices:
        assert choice.ending.cause == "end_of_turn"
        jsonschema.validate(
            json.loads(choice.text), source, format_checker=jsonschema.FormatChecker()
        )


TOOLS = [tool("ping", {"n": {"type": "integer"}}), tool("pong")]


@pytest.mark.parametrize("choice", ["required", tool("ping")])
def test_a_forced_call_follows_its_schema_and_is_never_prose(saying, choice):
    server = saying("Hello", favourites={"i": 5, **CLOSERS})
    reply = server.choice(tools=TOOLS, tool_choice=choice)
    assert (calls_of(reply), reply.finish_reason) == ([("ping", '{"n": 1}')], "tool_calls")
    assert reply.message.content is None


@pytest.mark.parametrize("markers", [{}, {"markers": ()}])
def test_tool_choice_none_cannot_open_a_call(saying, markers):
    choice = saying(*call("pong", "{}"), **markers).choice(tools=TOOLS, tool_choice="none")
    assert not calls_of(choice) and "<tool_call>" not in choice.message.content


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_can_be_turned_off(saying, choice):
    server = saying(*call("pong", "{}"), "\n", *call("ping", '{"n": 2}'))
    both = [("pong", "{}"), ("ping", '{"n": 2}')]
    assert calls_of(server.choice(tools=TOOLS, tool_choice=choice)) == both
    assert (
        calls_of(server.choice(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False))
        == both[:1]
    )


def test_only_a_strict_call_that_the_model_chose_is_held_to_its_schema(saying):
    server = saying(*call("ping", '{"n": "x"}'), favourites=CLOSERS)
    assert calls_of(server.choice(tools=TOOLS)) == [("ping", '{"n": "x"}')]
    strict = tool("ping", {"n": {"type": "integer"}}, strict=True)
    assert calls_of(server.choice(tools=[strict])) == [("ping", '{"n": 1}')]


def test_an_announced_call_is_kept_well_formed(saying):
    server = saying("<tool_call>", '{"name": "', "pong", '"} oops', favourites=CLOSERS)
    assert calls_of(server.choice(tools=TOOLS)) == [("pong", "{}")]


def test_with_tools_and_a_schema_either_can_be_reached(saying):
    assert calls_of(saying(*call("pong", "{}")).choice(tools=TOOLS, **schema(N))) == [
        ("pong", "{}")
    ]
    assert saying(*'{"n": 3}').choice(tools=TOOLS, **schema(N)).message.content == '{"n": 3}'


def test_the_limit_outranks_calls_and_a_cut_call_can_come_back(saying):
    script = ["ok", *call("pong", "{}"), "\n", *call("ping", '{"p": "/tmp"}')]
    server = saying(*script)
    choice = server.choice(tools=TOOLS, max_tokens=len(script) - 6)
    assert (choice.message.content, choice.finish_reason) == ("ok", "length")
    assert calls_of(choice) == [("pong", "{}"), ("ping", '{"p": "/tm')]
    assert (
        server.choice([*HI, choice.message.to_dict(), *HI], tools=TOOLS).finish_reason
        == "tool_calls"
    )


def test_arguments_stream_as_they_are_made(saying):
    server = saying(*call("ping", json.dumps({"text": "word " * 40})), speculation=False)
    frames = server.frames("/v1/chat/completions", {"messages": HI, "tools": TOOLS})
    assert sum("tool_calls" in frame["choices"][0]["delta"] for frame in frames[:-1]) > 200


@pytest.mark.parametrize("name", RECORDS)
@pytest.mark.parametrize("as_tokens", [False, True])
@pytest.mark.parametrize("mode", ["auto", "strict", "required"])
def test_each_formats_grammar_accepts_what_the_format_writes(name, as_tokens, mode):
    record, arguments = RECORDS[name], '{"s": "a\\n<b> \\"c\\"", "e": "x", "n": [1, 2]}'
    markers = sorted(record.markers) if as_tokens else []
    tokenizer = make_tokenizer(markers=markers)
    text = record.write_calls([ToolCall("", "get", arguments)] * 2)
    script = [tokenizer.pieces[token] for token in tokenizer.encode(text)]
    properties = {"s": {"type": "string"}, "e": {"enum": ["x", "y"]}, "n": {"type": "array"}}
    tools = [tool("get", properties, strict=mode == "strict"), tool("get_more")]
    with Generator(scripted(*script, markers=markers, format=name)) as generator:
        result = generator.generate(
            HI, tools=tools, tool_choice="required" if mode == "required" else "auto"
        )
    assert [(c.name, c.arguments) for c in result.tool_calls] == [("get", arguments)] * 2
    assert (result.text, result.ending.cause) == ("", "end_of_turn")


def test_a_budget_that_ends_inside_a_drafted_call_closes_the_block_once(saying):
    drafted = call("ping", '{"q": "aaaaaaaaaaaaaaaaaaaaaaaa"}')
    server = saying(*drafted, **OPEN)
    reply = server.chat(tools=TOOLS, thinking_token_budget=42, max_tokens=200)
    assert reasoning_of(reply.choices[0]) == "".join(drafted[:42])
    assert (
        reply.choices[0].finish_reason == "stop" and "think" not in reply.choices[0].message.content
    )


def test_tool_choice_none_lets_reasoning_mention_a_call(saying):
    server = saying("no ", "<tool_call>", "</think>", "Hi", **OPEN)
    assert server.choice(tools=TOOLS, tool_choice="none").message.content == "Hi"


def test_any_pattern_that_cannot_compile_is_only_unenforced(saying):
    choice = saying(*'"a"').choice(**schema({"type": "string", "pattern": "^(a"}))
    assert (choice.message.content, choice.ending["unenforced"]) == ('"a"', ["pattern"])


def test_only_allowed_tools_are_offered(saying):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    server, body = saying("a"), {"messages": HI, "tools": TOOLS, "tool_choice": allowed}
    prompt = server.backend.preparer.tokenizer.decode(server.call("/tokenize", body)[1]["tokens"])
    assert "ping" in prompt and "pong" not in prompt


def test_a_stop_token_leaves_calls_and_json_alone(saying):
    choice = saying(*call("ping", '{"n": 7}')).choice(tools=TOOLS, stop_token_ids=[ord("7")])
    assert calls_of(choice) == [("ping", '{"n": 7}')]
    assert (
        saying(*'{"n": 7}').choice(stop_token_ids=[ord("7")], **schema(N)).message.content
        == '{"n": 7}'
    )


def test_hidden_reasoning_has_no_logprobs(saying):
    choice = saying("hm", "</think>", "k", **OPEN).choice(include_reasoning=False, logprobs=True)
    assert (reasoning_of(choice), [entry.token for entry in choice.logprobs.content]) == ("", ["k"])


def test_a_long_constant_arrives_whole(saying):
    assert (
        saying("a").choice(structured_outputs={"choice": ["xy" * 200]}).message.content
        == "xy" * 200
    )
