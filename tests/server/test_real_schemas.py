"""On real weights, a schema leaves the model's values alone, and a message is continued naturally."""

import json

import pytest

from tests.support.serving import calls_of, user


def function(name, properties, required, **more):
    parameters = {"type": "object", "properties": properties, "required": required, **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def arguments(server, text, offered, choice="required"):
    reply = server.choice(
        user(text), tools=[offered], tool_choice=choice, temperature=0, max_tokens=150
    )
    assert reply.finish_reason == "tool_calls" and "violations" not in reply.ending
    return json.loads(calls_of(reply)[0][1])


TEXT = {"type": "string"}


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("city", [TEXT, TEXT | {"maxLength": 6}, {"enum": ["Krakau", "Kraków"]}])
def test_an_accented_argument_arrives_as_itself(granite, choice, city):
    weather = function("weather", {"city": city}, ["city"])
    assert arguments(granite, "Weather in Kraków?", weather, choice) == {"city": "Kraków"}


def test_json_mode_keeps_characters(granite):
    ask = user("Put this in JSON, with the keys speaker and quote: José says: It is 20°C outside")
    reply = granite.choice(ask, response_format={"type": "json_object"}, temperature=0)
    assert json.loads(reply.message.content) == {"speaker": "José", "quote": "It is 20°C outside"}


def test_a_forced_call_keeps_optional_arguments(granite):
    fields = dict.fromkeys(("location", "title", "date"), TEXT)
    event = function("create_event", fields, ["title", "date"], additionalProperties=False)
    ask = "Create an event called Standup on 2026-05-04, in the Blue Room."
    expected = {"title": "Standup", "date": "2026-05-04", "location": "Blue Room"}
    assert arguments(granite, ask, event) == arguments(granite, ask, event, "auto") == expected
    mail = function(
        "send_email", dict.fromkeys(("cc", "subject", "body", "to"), TEXT), ["body", "to"]
    )
    ask = "Send an email to bob@example.org with the body Hello. Put ann@example.org in cc."
    sent = arguments(granite, ask, mail)
    assert (sent["to"], sent["cc"]) == ("bob@example.org", "ann@example.org")


@pytest.mark.parametrize("bounds", [{"exclusiveMinimum": 0}, {"minimum": 0, "maximum": 1}])
def test_a_bounded_number_keeps_its_exponent(granite, bounds):
    setter = function("set_learning_rate", {"rate": {"type": "number", **bounds}}, ["rate"])
    assert arguments(granite, "Set the learning rate to 3e-5.", setter) == {"rate": 3e-5}


def test_a_nullable_value_can_be_null(granite):
    fields = {"name": TEXT, "age": {"type": "integer", "nullable": True}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }
    ask = user("Give the name and age as JSON, with null for what is unknown: Her name is Ada.")
    reply = granite.choice(ask, structured_outputs={"json": schema}, temperature=0)
    assert json.loads(reply.message.content) == {"name": "Ada", "age": None}


QUESTION = user("What is the capital of France?")
ANSWER = "The capital of France is Paris."


@pytest.mark.parametrize("cut", range(1, len(ANSWER)))
def test_a_message_cut_anywhere_goes_on_as_the_unbroken_text(granite, cut):
    start = {"role": "assistant", "content": ANSWER[:cut]}
    reply = granite.choice([*QUESTION, start], continue_final_message=True, temperature=0)
    assert ANSWER[:cut] + reply.message.content == ANSWER


def test_each_way_of_continuing_is_healed_and_counts_only_new_tokens(granite):
    start = {"role": "assistant", "content": "The capital of France is "}
    assert (
        granite.choice([*QUESTION, start | {"prefix": True}], temperature=0).message.content
        == "Paris."
    )
    assert granite.message([*QUESTION, start], temperature=0).content[0].text == "Paris."
    for text, following in (
        ("The capital of France is ", "Paris"),
        ("The capital of France is", " Paris"),
    ):
        body = {"messages": [*QUESTION, start | {"content": text}], "continue_final_message": True}
        reply = granite.chat(**body, temperature=0, max_tokens=1, logprobs=True)
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (following, 1)
        assert [entry.token for entry in reply.choices[0].logprobs.content] == [" Paris"]
        assert reply.usage.prompt_tokens == granite.call("/tokenize", body)[1]["count"]
