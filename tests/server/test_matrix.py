"""Every client protocol, on every backend, streamed and not, with every cause."""

import anthropic
import openai
import pytest

from tests.support import upstreams as up
from tests.support.scripted import scripted
from tests.support.serving import HI, calls_of, reasoning_of, serving, tool

SAID = ["<think>", "hm", "</think>", "a#", "#b", "c"]
CALL = [
    "<think>",
    "hm",
    "</think>",
    "a",
    "<tool_call>",
    *'{"name": "f", "arguments": {"n": 1}}\n',
    "</tool_call>",
]
CASES = {
    # Script, limit, stop, context; the answer; and the ending in Chat, Messages and Responses.
    "end_of_turn": (SAID, 99, None, 999, "a##bc", "stop", "end_turn", None),
    "stop_sequence": (SAID, 99, "##", 999, "a", "stop", "stop_sequence", None),
    "max_tokens": (SAID, 4, "##", 999, "a#", "length", "max_tokens", "max_output_tokens"),
    "context_full": (
        SAID,
        99,
        None,
        15,
        "a##b",
        "length",
        "model_context_window_exceeded",
        "max_output_tokens",
    ),
    "a call": (CALL, 99, None, 999, "a", "tool_calls", "tool_use", None),
    "a cut call": (CALL, 36, None, 999, "a", "length", "max_tokens", "max_output_tokens"),
}
BACKENDS = ["engine", "chat", "messages"]


@pytest.fixture
def behind(stack):
    """The engine itself, or a gateway in front of it."""

    def start(backend, model):
        server = stack.enter_context(serving(model))
        models = {"model": {"upstream": f"{server.url}/v1", "protocol": backend}}
        return server if backend == "engine" else stack.enter_context(serving(models=models))

    return start


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_each_protocol_names_each_ending(behind, backend, case):
    script, limit, stop, context, answer, finish, stop_reason, incomplete = CASES[case]
    server = behind(backend, scripted(*script, context=context))
    calling, whole = script is CALL, case == "a call"

    choice = server.choice(max_tokens=limit, stop=stop, tools=[tool("f")] if calling else None)
    assert (reasoning_of(choice), choice.message.content, choice.finish_reason) == (
        "hm",
        answer,
        finish,
    )
    assert calls_of(choice) == ([("f", '{"n": 1}' if whole else '{"n"')] if calling else [])
    assert calling or choice.ending["cause"] == case

    tools = [{"name": "f", "input_schema": {"type": "object"}}] if calling else None
    message = server.message(max_tokens=limit, stop_sequences=stop and [stop], tools=tools)
    assert [block.type for block in message.content] == ["thinking", "text", *["tool_use"] * whole]
    assert (message.content[1].text, message.stop_reason) == (answer, stop_reason)
    assert message.stop_sequence == (stop if case == "stop_sequence" else None)

    if case != "stop_sequence":  # Responses has no stops.
        tools = [{"type": "function", "name": "f"}] if calling else []
        response = server.response(max_output_tokens=limit, tools=tools)
        assert response.output_text == answer
        assert (response.incomplete_details and response.incomplete_details.reason) == incomplete
        statuses = [item.status for item in response.output]
        assert statuses == ["completed"] * (1 + calling) + [
            "incomplete" if incomplete else "completed"
        ]


@pytest.mark.parametrize("backend", ["engine", "chat"])
def test_a_stop_token(behind, backend):
    choice = behind(backend, scripted("a", "b", "c")).choice(stop_token_ids=[98])
    assert choice.ending == {"cause": "stop_token", "matched": 98}


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [
        ("chat", up.chat_reply("no", finish="content_filter")),
        ("messages", up.message_reply(*up.text_block(0, "no"), reason="refusal")),
    ],
)
def test_an_upstreams_filter_is_a_guardrail(gateway, protocol, reply):
    server = gateway(reply, protocol=protocol)
    assert server.choice().finish_reason == "content_filter"
    assert server.message().stop_reason == "refusal"
    assert server.response().incomplete_details.reason == "content_filter"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failure_in_mid_reply_is_an_error_everywhere(behind, backend):
    model = scripted("par", "t", "y", speculation=False, delay=0.01)
    forward = model.engine.runner.forward
    model.engine.runner.forward = lambda s: 1 / 0 if s[0].start > 9 else forward(s)
    server, asked = behind(backend, model), {"model": "model", "messages": HI, "max_tokens": 9}
    with pytest.raises(openai.InternalServerError):
        server.openai.chat.completions.create(**asked)
    with pytest.raises(openai.InternalServerError):
        server.openai.responses.create(model="model", input="Hi")
    with pytest.raises(anthropic.InternalServerError):
        server.anthropic.messages.create(**asked)

    seen = []
    with pytest.raises(openai.APIError, match="the model failed"):
        seen.extend(
            c.choices[0] for c in server.openai.chat.completions.create(**asked, stream=True)
        )
    assert [(c.delta.content, c.finish_reason) for c in seen] == [("", None), ("par", None)]
    with (
        pytest.raises(anthropic.APIStatusError),
        server.anthropic.messages.stream(**asked) as stream,
    ):
        stream.get_final_message()
    *_, last = server.openai.responses.create(model="model", input="Hi", stream=True)
    assert (last.type, last.response.error.code, last.response.output_text) == (
        "response.failed",
        "server_error",
        "par",
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_overflow_is_told_as_each_client_looks_for_it(behind, backend):
    server = behind(backend, scripted("a", context=5))
    with pytest.raises(
        anthropic.BadRequestError, match="prompt is too long: 10 tokens > 5 maximum"
    ):
        server.anthropic.messages.create(model="m", messages=HI, max_tokens=1, stream=True)
    assert (
        server.call("/v1/responses", {"input": "Hi"})[1]["error"]["code"]
        == "context_length_exceeded"
    )
    first, *_, last = server.frames("/v1/responses", {"input": "Hi"})
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("backend", BACKENDS)
def test_tokens_are_counted_exactly(behind, backend):
    server = behind(backend, scripted("a"))
    count = server.anthropic.messages.count_tokens(
        model="m", messages=HI, system="Be brief."
    ).input_tokens
    usage = server.message(system="Be brief.").usage
    assert count == usage.input_tokens + usage.cache_read_input_tokens == 28
