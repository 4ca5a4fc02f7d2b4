"""Where the model would write a valid value, the constraint leaves that value alone."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lastword import Generator
from lastword.core.request import ToolCall
from lastword.core.syntax import Body
from tests.support import schemas
from tests.support.scripted import make_tokenizer, scripted
from tests.support.serving import HI, calls_of
from tests.support.turns import RECORDS


def answering(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def offering(schema, **more):
    return {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema, **more}}]
    }


def plainest(text):
    return int(float(text)) if float(text).is_integer() else float(text)


@given(schemas.EXAMPLES)
def test_an_answer_has_the_same_value_with_and_without_its_schema(example):
    with Generator(scripted(example.text, opening="</think>", context=8192)) as generator:
        free, bound = (generator.generate(HI, **more) for more in ({}, answering(example.schema)))
    assert json.loads(bound.text) == json.loads(free.text) == json.loads(example.text)
    assert (bound.ending.cause, bound.ending.unenforced, bound.ending.violations) == (
        "end_of_turn",
        (),
        (),
    )


@pytest.mark.parametrize("name", RECORDS)
@settings(max_examples=8)
@given(
    schemas.objects(schemas.strings() | schemas.numbers() | schemas.arrays(schemas.strings())),
    st.booleans(),
)
def test_a_call_has_the_same_arguments_free_strict_and_forced(name, example, as_tokens):
    syntax = RECORDS[name].calls
    markers = sorted(RECORDS[name].markers) if as_tokens else []
    arguments = example.text
    if not isinstance(syntax.body, Body):  # These are written anew, and 1e3 would become 1000.0.
        arguments = json.dumps(json.loads(arguments, parse_float=plainest))
    text = RECORDS[name].write_calls([ToolCall("", "f", arguments)])
    tokenizer = make_tokenizer(markers=markers)
    script = [tokenizer.pieces[token] for token in tokenizer.encode(text)]
    ways = (
        offering(example.schema),
        offering(example.schema, strict=True),
        offering(example.schema) | {"tool_choice": "required"},
    )
    with Generator(scripted(*script, markers=markers, format=name, context=16384)) as generator:
        results = [generator.generate(HI, max_tokens=len(script) + 9, **way) for way in ways]
    for result in results:
        assert [call.parsed() for call in result.tool_calls] == [json.loads(example.text)]
        assert not result.ending.violations


PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("script", "meant"),
    [
        (['{"name": "Ada', '",\n', *'"age": 36}'], '{"name": "Ada", "age": 36}'),
        (['{"name": "Ada', '"}', *' "age": 36}'], '{"name": "Ada", "age": 36}'),
        (['{"name": "Ada", "age": 36', "\n", "}"], '{"name": "Ada", "age": 36}'),
        (['{"name": "Ada", "age": 36', ".", "0}"], '{"name": "Ada", "age": 36}'),
    ],
)
def test_a_value_that_the_model_ended_in_another_layout_does_not_run_on(saying, script, meant):
    server = saying(*script, favourites={"0": 9, "x": 8, "}": 1}, opening="</think>")
    assert server.choice(max_tokens=60, **answering(PERSON)).message.content == meant


@pytest.mark.parametrize(
    ("bounds", "wanted", "written"),
    [({"maximum": 1}, "85", "85e-2"), ({"exclusiveMinimum": 0}, "0.0", "0.01")],
)
def test_a_number_out_of_range_is_finished_at_once(saying, bounds, wanted, written):
    server = saying("[", *wanted, "]", favourites={"0": 9}, opening="</think>")
    schema = {"type": "array", "items": {"type": "number", "minimum": 0, **bounds}}
    assert server.choice(max_tokens=40, **answering(schema)).message.content == f"[{written}]"


def test_a_string_with_a_limit_on_its_length_can_be_long(saying):
    text = json.dumps("wörd " * 3000)
    server = saying(text[0], *[text[1:11]] * 3000, text[-1], context=40_000, blocks=10_000)
    with server.openai as client:
        schema = {"type": "string", "pattern": r"\S", "maxLength": 50_000}
        reply = client.chat.completions.create(
            model="m", messages=HI, extra_body=answering(schema) | {"repetition_detection": False}
        )
    assert (reply.choices[0].message.content, reply.choices[0].ending) == (
        text,
        {"cause": "end_of_turn"},
    )


def test_a_bare_call_and_a_json_answer_can_start_alike(saying):
    options = offering(PERSON) | answering(PERSON)
    person = '{"name": "fred", "age": 3}'
    assert saying(*person, format="llama3").choice(**options).message.content == person
    call = f'{{"name": "f", "parameters": {person}}}'
    assert calls_of(saying(*call, format="llama3").choice(**options)) == [("f", person)]


def test_a_tagged_value_follows_its_pattern_and_may_be_a_python_word(saying):
    properties = {
        "code": {"type": ["string", "null"], "pattern": "^[0-9]{2}$"},
        "on": {"type": "boolean"},
    }
    start = "<tool_call>\n<function=f>\n<parameter=on>\nTrue\n</parameter>\n<parameter=code>\n"
    end = "\n</parameter>\n</function>\n</tool_call>"
    for wanted, code in (("None", None), ("12", "12"), ("ab", "77")):
        server = saying(
            *start, *wanted, *end, format="qwen3-coder", markers=(), favourites={"7": 5}
        )
        ((_, arguments),) = calls_of(
            server.choice(**offering({"properties": properties}, strict=True))
        )
        assert json.loads(arguments) == {"on": True, "code": code}
