"""Tools, schemas and reasoning on real weights, through the official SDK."""

import json
import logging

import openai
import pytest
from pydantic import BaseModel

from lastword.checkpoints import open_checkpoint
from lastword.settings import DEFAULT_MODEL
from tests.conftest import ON_EACH_RUNNER, load_model
from tests.support.serving import calls_of, reasoning_of, serving, tool, user

pytestmark = ON_EACH_RUNNER

WEATHER = [tool("get_weather", {"city": {"type": "string"}}, description="The weather in a city.")]
ASK = user("What is the weather in Oslo and in Rome?")


class Person(BaseModel):
    name: str
    age: int


def test_the_sdk_runs_a_whole_tool_loop(granite):
    create, messages = granite.openai.chat.completions.create, list(ASK)
    first = create(model="m", messages=messages, tools=WEATHER, temperature=0).choices[0]
    cities = [json.loads(arguments)["city"] for _, arguments in calls_of(first)]
    assert (first.finish_reason, cities) == ("tool_calls", ["Oslo", "Rome"])
    messages.append(first.message)
    for call, degrees in zip(first.message.tool_calls, (14, 23), strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{degrees} degrees"})
    last = create(model="m", messages=messages, tools=WEATHER, temperature=0).choices[0]
    assert (
        last.finish_reason == "stop"
        and "14" in last.message.content
        and "23" in last.message.content
    )


def test_the_sdk_parses_answers_and_strict_calls(granite):
    options = {"model": "m", "messages": user("Ada is 36. Record her."), "temperature": 0}
    parse, ada = granite.openai.chat.completions.parse, Person(name="Ada", age=36)
    assert parse(response_format=Person, **options).choices[0].message.parsed == ada
    called = parse(tools=[openai.pydantic_function_tool(Person)], tool_choice="required", **options)
    assert called.choices[0].message.tool_calls[0].function.parsed_arguments == ada
    with pytest.raises(openai.LengthFinishReasonError):
        parse(response_format=Person, max_tokens=5, **options)


def test_a_call_cut_at_every_token_is_length_with_no_markup(granite, runner):
    full = granite.chat(ASK, tools=WEATHER, temperature=0)
    count = full.usage.completion_tokens
    for limit in range(1, count) if runner == "cpu" else [count // 4]:
        choice = granite.choice(ASK, tools=WEATHER, temperature=0, max_tokens=limit)
        assert choice.finish_reason == "length" and not choice.message.content
        for (_, cut), (_, whole) in zip(calls_of(choice), calls_of(full.choices[0]), strict=False):
            assert whole.startswith(cut)


@pytest.fixture(
    scope="module", params=["granite", pytest.param("SmolLM3", marks=pytest.mark.large)]
)
def thinker(request, runner, tmp_path_factory):
    """Granite was not trained to think, so it is given a template, and a budget to close the block."""
    if request.param == "SmolLM3":
        if runner == "torch":
            pytest.skip("in float32 it takes 12 GB")
        model, extra = load_model("HuggingFaceTB/SmolLM3-3B", runner=runner), {}
    else:
        path = tmp_path_factory.mktemp("template") / "thinking.jinja"
        opening = "{% if add_generation_prompt %}<think>\n{% if enable_thinking is false %}\n</think>\n{% endif %}{% endif %}"  # noqa: E501
        path.write_text(open_checkpoint(DEFAULT_MODEL).text("chat_template.jinja") + opening)
        model = load_model(DEFAULT_MODEL, runner=runner, chat_template=str(path))
        extra = {
            "thinking_token_budget": 40,
            "logit_bias": {min(model.preparer.vocabulary.eos): -100},
        }
    with serving(model) as server:
        yield lambda **options: server.chat(user("What is 17 plus 26?"), seed=1, **extra | options)


SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
SUM = {"type": "json_schema", "json_schema": {"schema": SUM | {"additionalProperties": False}}}


@pytest.mark.timeout(900)
def test_reasoning_under_a_schema_is_the_unconstrained_reasoning(thinker):
    bound = thinker(response_format=SUM, max_tokens=1200)
    (choice,) = bound.choices
    free = thinker(max_tokens=bound.usage.completion_tokens).choices[0]
    assert reasoning_of(choice) == reasoning_of(free) != ""
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"sum": 43}, "stop")


def test_with_a_budget_the_answer_still_arrives(thinker):
    reply = thinker(response_format=SUM, thinking_token_budget=24, max_tokens=80)
    (choice,) = reply.choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"sum": 43}, "stop")
    assert reply.usage.completion_tokens_details.reasoning_tokens <= 24 + 3


def test_a_small_limit_goes_to_reasoning_and_says_so(thinker, caplog):
    caplog.set_level(logging.INFO, "lastword")
    reply = thinker(response_format=SUM, max_tokens=4)
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.ending["empty_because"]) == (
        "length",
        "reasoning_hit_limit",
    )
    assert (
        reply.usage.completion_tokens_details.reasoning_tokens == reply.usage.completion_tokens == 4
    )
    assert "request generated tokens but no content" in caplog.text
    assert "cause=reasoning_hit_limit" in caplog.text and "constrained=true" in caplog.text


@pytest.mark.parametrize(
    "off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_with_thinking_off_every_token_goes_to_the_answer(thinker, off):
    reply = thinker(response_format=SUM, max_tokens=12, **off)
    assert json.loads(reply.choices[0].message.content).keys() == {"sum"}
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


@pytest.mark.large
@pytest.mark.timeout(900)
def test_granite_3_reasons_answers_without_its_wrapper_and_calls_tools(runner):
    if runner == "torch":
        pytest.skip("in float32 it takes 10 GB")
    with serving(load_model("ibm-granite/granite-3.3-2b-instruct", runner=runner)) as server:
        options = {"temperature": 0, "max_tokens": 200}
        choice = server.choice(
            user("What is 17 + 25?"), reasoning_effort="low", thinking_token_budget=30, **options
        )
        assert reasoning_of(choice) and "42" in choice.message.content
        assert "<" not in choice.message.content
        ask = user("What is the weather in Oslo?")
        first = server.choice(ask, tools=WEATHER, **options)
        assert calls_of(first) == [("get_weather", '{"city": "Oslo"}')]
        result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "14 C"}
        last = server.choice([*ask, first.message.to_dict(), result], tools=WEATHER, **options)
        assert "14" in last.message.content
