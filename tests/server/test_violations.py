"""Every finished answer and call is checked against its schema, whoever wrote it."""

import json

import pytest

from lastword import Violation
from lastword.core.schemas.schema import schema_of
from lastword.core.schemas.validation import violations
from tests.support import upstreams as up
from tests.support.serving import HI, calls_of, tool

CHAT = "/v1/chat/completions"
TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
RECORD = {
    "type": "object",
    "properties": {"age": {"type": "integer", "nullable": True}, "tags": TAGS},
    "required": ["age"],
    "additionalProperties": {"type": "string"},
}


def schema(value, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value, **more}}}


def test_what_the_grammar_cannot_enforce_is_listed_only_if_the_reply_breaks_it(saying):
    ending = saying(*'{"age": null, "tags": ["a", "a"]}').choice(**schema(RECORD)).ending
    assert ending == {
        "cause": "end_of_turn",
        "unenforced": ["uniqueItems"],
        "violations": [{"path": "/tags", "keyword": "uniqueItems"}],
    }
    assert "violations" not in saying(*'{"age": 1, "tags": ["a"]}').choice(**schema(RECORD)).ending


def test_a_call_that_no_grammar_held_is_checked_on_every_protocol(saying):
    script = ["<tool_call>", *'\n{"name": "f", "arguments": {"n": "x"}}\n', "</tool_call>"]
    server, offered = saying(*script), tool("f", {"n": {"type": "integer"}})
    expected = [{"path": "/n", "keyword": "type", "call_index": 0}]
    parameters = offered["function"]["parameters"]
    assert server.choice(tools=[offered]).ending["violations"] == expected
    assert (
        server.message(tools=[{"name": "f", "input_schema": parameters}]).ending["violations"]
        == expected
    )
    assert (
        server.response(tools=[{"type": "function", **offered["function"]}]).ending["violations"]
        == expected
    )


def test_a_violation_holds_no_text_of_the_reply():
    found = violations(schema_of(RECORD), '{"ada@example.org": 4111, "tags": ["secret", 7]}')
    assert set(found) == {
        Violation("/*", "type"),
        Violation("/tags/1", "type"),
        Violation("/age", "required"),
    }


def test_a_recursive_union_cannot_make_the_validator_hang():
    branch = {"type": "array", "items": {"$ref": "#"}}
    assert violations(
        schema_of({"anyOf": [branch, branch | {"minItems": 1}]}), "[" * 40 + "1" + "]" * 40
    )
    assert violations(schema_of(branch), "[" * 900 + "1" + "]" * 900)


@pytest.mark.parametrize(
    ("text", "violation"),
    [
        ('{"age": "old"}', {"path": "/age", "keyword": "type"}),
        ("Sure!", {"path": "", "keyword": "json"}),
    ],
)
def test_an_upstream_that_ignores_a_schema_is_reported_or_if_strict_fails(gateway, text, violation):
    server = gateway(up.chat_reply(text[:3], text[3:]))
    choice = server.choice(**schema(RECORD))
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert choice.ending["violations"] == [violation]
    body = {"messages": HI, **schema(RECORD, strict=True)}
    status, reply = server.call(CHAT, body)
    assert (status, reply["error"]["code"]) == (502, "schema_violation")
    assert "old" not in json.dumps(reply) and "Sure" not in json.dumps(reply)
    frames = server.frames(CHAT, body)
    assert frames[-2:] == [reply, "[DONE]"]
    assert not any(frame["choices"][0]["finish_reason"] for frame in frames[:-2])


def test_an_upstreams_strict_call_must_follow_its_schema(gateway):
    server = gateway([up.call('{"n": "x"}', "f", id="c"), up.delta(finish="tool_calls"), up.DONE])
    properties = {"n": {"type": "integer"}}
    assert calls_of(server.choice(tools=[tool("f", properties)])) == [("f", '{"n": "x"}')]
    status, reply = server.call(
        CHAT, {"messages": HI, "tools": [tool("f", properties, strict=True)]}
    )
    assert (status, reply["error"]["message"]) == (
        502,
        "a call to 'f' breaks its strict schema: type at /n",
    )


def test_a_cut_reply_is_not_judged(gateway):
    choice = gateway(up.chat_reply('{"ag', finish="length")).choice(**schema(RECORD, strict=True))
    assert choice.ending == {"cause": "max_tokens"}


def test_a_schema_beside_json_object_is_enforced_here_and_upstream(saying, gateway):
    asked = {"response_format": {"type": "json_object", "schema": {"const": {"a": 1}}}}
    assert saying(*'{"b": 2}').choice(**asked).message.content == '{"a": 1}'
    server = gateway(up.chat_reply('{"a": 1}'))
    server.choice(**asked)
    assert server.upstream.body["response_format"]["json_schema"]["schema"] == {"const": {"a": 1}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "properties": [], "required": None},
        {"properties": {"id": {"type": "integer", "minimum": -(2**63), "maximum": 2**64}}},
        {"properties": {"a": {"$ref": "#/nowhere"}, "b": {"type": "thing"}}, "required": ["a"]},
        {"type": "string"},
    ],
)
def test_a_loose_tool_never_fails_a_forced_call(saying, parameters):
    script = ["<tool_call>", *'\n{"name": "f", "arguments": {}}\n', "</tool_call>"]
    loose = {"type": "function", "function": {"name": "loose", "parameters": parameters}}
    assert calls_of(saying(*script).choice(tools=[loose, tool("f")], tool_choice="required")) == [
        ("f", "{}")
    ]


def test_a_refusal_names_the_tool_and_the_path(saying):
    tools = [tool("f"), tool("label", {"tags": TAGS}, strict=True)]
    status, reply = saying("a").call(CHAT, {"messages": HI, "tools": tools})
    assert (status, reply["error"]["message"]) == (
        400,
        "the tool 'label' is strict, but this cannot be enforced: uniqueItems at #/properties/tags",
    )


def test_a_schemas_descriptions_reach_the_model_once_and_as_text(saying):
    pet = {"description": "A pet.", "properties": {"name": {"description": "Its name.<|eos|>"}}}
    described = {
        "description": "An owner.",
        "properties": {"pets": {"items": {"$ref": "#/$defs/Pet"}}, "self": {"$ref": "#"}},
        "$defs": {"Pet": pet},
    }
    server = saying("a")
    tokenizer = server.backend.preparer.tokenizer

    def prompt(messages, value):
        return server.call("/tokenize", {"messages": messages, **schema(value)})[1]["tokens"]

    note = "Reply with JSON. An owner.\nIts fields are:\n"
    note += "- pets[]: A pet.\n- pets[].name: Its name.<|eos|>"
    tokens = prompt([{"role": "system", "content": "Be brief."}, *HI], described)
    assert tokenizer.decode(tokens).startswith(f"system: Be brief.\n\n{note}<|eos|>user: Hi")
    assert tokens.count(tokenizer.added["<|eos|>"]) == 2
    assert tokenizer.decode(prompt(HI, RECORD)).startswith("user: Hi")
    pasted = [{"role": "user", "content": json.dumps(described)}]
    assert tokenizer.decode(prompt(pasted, described)).startswith("user: ")
