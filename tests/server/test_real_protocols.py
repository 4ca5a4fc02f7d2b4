"""Messages and Responses on the default model, through their SDKs."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.support.serving import user

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ASK = "What is the weather in Oslo?"


class Person(BaseModel):
    name: str
    age: int


def test_a_messages_tool_loop(granite):
    tools = [{"name": "get_weather", "description": "The weather.", "input_schema": CITY}]
    first = granite.message(user(ASK), tools=tools, temperature=0)
    (use,) = first.content
    assert (first.stop_reason, use.input) == ("tool_use", {"city": "Oslo"})
    result = {
        "type": "tool_result",
        "tool_use_id": use.id,
        "content": [{"type": "text", "text": "14 degrees"}],
    }
    history = [*user(ASK), {"role": "assistant", "content": [use.to_dict()]}, *user([result])]
    assert "14" in granite.message(history, tools=tools, temperature=0).content[0].text


def test_messages_prefill_and_structured_output(granite):
    prefilled = [*user("What is the capital of France?"), {"role": "assistant", "content": "It is"}]
    assert granite.message(prefilled, max_tokens=1, temperature=0).content[0].text == " Paris"
    asked = {"model": "m", "max_tokens": 64, "extra_body": {"temperature": 0}}
    parsed = granite.anthropic.messages.parse(
        messages=user("Ada is 36."), output_format=Person, **asked
    )
    assert parsed.parsed_output == Person(name="Ada", age=36)


def test_a_coding_agents_request_shares_its_prefix_whatever_its_billing_block(granite):
    def ask(stamp):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={stamp}"}]
        system.append(
            {"type": "text", "text": "Be careful. " * 40, "cache_control": {"type": "ephemeral"}}
        )
        body = {
            "system": system,
            "messages": [*user("Hi"), {"role": "system", "content": "Say ok."}],
        }
        body |= {
            "max_tokens": 1,
            "thinking": {"type": "adaptive"},
            "context_management": {"edits": []},
        }
        return granite.call("/v1/messages?beta=true", body)[1]["usage"]

    assert (ask(1)["cache_read_input_tokens"], ask(2)["cache_read_input_tokens"]) == (0, 128)


def test_a_responses_tool_loop_by_previous_response_id(granite):
    responses = granite.openai.responses
    tools = [
        {
            "type": "function",
            "name": "get_weather",
            "description": "The weather.",
            "parameters": CITY,
        }
    ]
    with responses.stream(model="m", input=ASK, tools=tools, temperature=0) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    output = [{"type": "function_call_output", "call_id": call.call_id, "output": "14 degrees"}]
    second = granite.response(output, previous_response_id=first.id, tools=tools, temperature=0)
    assert "14" in second.output_text and "Oslo" in second.output_text
    assert responses.retrieve(second.id) == second
    responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(second.id)


def test_responses_parses_and_calls_a_custom_tool_in_a_namespace(granite):
    parsed = granite.openai.responses.parse(
        model="m", input="Ada is 36.", text_format=Person, temperature=0
    )
    assert parsed.output_parsed == Person(name="Ada", age=36)
    shell = {"type": "custom", "name": "shell", "description": "Runs a command."}
    tools = [
        {"type": "namespace", "name": "os", "description": "", "tools": [shell]},
        {"type": "web_search"},
    ]
    (call,) = granite.response(
        'Run: echo "hi"', tools=tools, tool_choice="required", temperature=0
    ).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "os",
        "shell",
        'echo "hi"',
    )


def test_both_sdks_read_the_model_list(granite):
    assert (
        [m.id for m in granite.anthropic.models.list()]
        == [m.id for m in granite.openai.models.list()]
        == ["model"]
    )
