"""Replies that outlive their replica."""

import pytest

from tests.support.serving import HI, reasoning_of, serving, tool
from tests.support.upstreams import DONE, Scripted, call, chat_reply, delta, usage

CHAT = "/v1/chat/completions"
DIES = [0.02, Scripted.BREAK]
REPLY = [
    *(delta(reasoning=text) for text in ("Let ", "me")),
    *(delta(text) for text in ("One E", "ND", "less ")),
    *(call('{"n":', "f", index=0, id="a"), call("1}", index=0), call('{"n":2}', "g", index=1)),
    *(delta(finish="tool_calls"), usage(8), DONE),
]
RECUT = [
    delta(reasoning="Let me"),
    *map(delta, "One ENDless "),
    call('{"n":1}', "f", index=0, id="z"),
]
RECUT += REPLY[-4:]


@pytest.fixture
def replicas(stack, upstream):
    """A gateway whose replicas give the replies in turn, whichever is asked."""

    def start(owner, *replies, count=2, **settings):
        script, bodies = list(replies), []

        def replica():
            def reply():
                bodies.append(each.body)
                return script.pop(0)

            each = upstream(reply).pose_as(owner)
            each.routes["/tokenize"] = lambda body: {
                "tokens": [0] * sum(len(m["content"].split()) for m in body["messages"])
            }
            return each.url

        table = {"upstream": [replica() for _ in range(count)], "rest_seconds": 0.001, **settings}
        server = stack.enter_context(serving(models={"model": table}))
        server.script, server.bodies = script, bodies
        return server

    return start


def streamed(server, **fields):
    with server.openai.chat.completions.stream(
        model="model", messages=HI, stream_options={"include_usage": True}, **fields
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        reply = stream.current_completion_snapshot
    reply.choices[0].ending = chunks[-2].choices[0].ending
    return reply


def test_a_deterministic_replica_goes_on_from_any_point(replicas):
    server = replicas("lastword")
    for cut in range(1, len(REPLY) - 2):
        server.script += [[*REPLY[:cut], *DIES], RECUT]
        reply = streamed(server, tools=[tool("f"), tool("g")], stop="END!")
        (choice,) = reply.choices
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls]
        assert (reasoning_of(choice), choice.message.content) == ("Let me", "One ENDless ")
        assert calls == [("f", '{"n":1}'), ("g", '{"n":2}')] and reply.usage.completion_tokens == 8
        assert (choice.finish_reason, choice.ending["resumed"]) == ("tool_calls", True)
        assert server.bodies[-1] == server.bodies[-2] and "seed" in server.bodies[-1]


def test_a_reply_outlives_two_replicas_and_each_choice_goes_on(replicas):
    a, b = delta("a"), delta("b", index=1)
    ends = [delta(finish="stop"), delta(index=1, finish="stop"), usage(4), DONE]
    server = replicas("lastword", [a, ends[0], *DIES], [a, b, *DIES], [b, b, a, *ends], count=3)
    _, body = server.call(CHAT, {"messages": HI, "n": 2})
    assert [choice["message"]["content"] for choice in body["choices"]] == ["a", "bb"]


@pytest.mark.parametrize(
    "other",
    [
        [delta(reasoning="Let us"), *chat_reply("x")],
        [delta(reasoning="Let me see"), *chat_reply("One E")],
        [delta(reasoning="Let me"), *chat_reply("On")],
    ],
)
def test_a_replica_that_does_not_repeat_the_reply_adds_nothing(replicas, other):
    server = replicas("lastword", [*REPLY[:3], *DIES], other)
    *frames, error, _ = server.frames(CHAT, {"messages": HI})
    text = "".join(frame["choices"][0]["delta"].get("content", "") for frame in frames)
    assert (text, "error" in error, len(server.bodies)) == ("One E", True, 2)


@pytest.mark.parametrize("owner", ["vllm", "lastword"])
def test_plain_text_is_continued_with_true_counts(replicas, owner):
    differs = [chat_reply("Other")] if owner == "lastword" else []
    first = [delta("One two"), delta("\n\nE"), *DIES]
    server = replicas(owner, first, *differs, chat_reply("\n", "\nEight", " nine"))
    reply = streamed(server, max_tokens=10, stop="END")
    assert reply.choices[0].message.content == "One two\n\nEight nine"
    assert reply.choices[0].ending == {"cause": "end_of_turn", "resumed": True}
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, 5)
    last = server.bodies[-1]
    assert last["messages"][-1] == {"role": "assistant", "content": "One two"}
    assert (last["max_tokens"], last["continue_final_message"]) == (8, True)


def test_a_reply_that_had_used_its_limit_ends_there(replicas):
    choice = streamed(replicas("vllm", [delta("One two"), *DIES]), max_tokens=2).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("One two", "length")


@pytest.mark.parametrize(
    ("owner", "first", "fields", "settings"),
    [
        ("someone", delta("a"), {}, {}),
        ("vllm", delta(reasoning="a"), {}, {}),
        ("vllm", delta("{"), {"response_format": {"type": "json_object"}}, {}),
        ("lastword", delta("a"), {}, {"resume": False}),
    ],
)
def test_where_neither_way_is_sound_the_reply_fails(replicas, owner, first, fields, settings):
    server = replicas(owner, [first, *DIES], **settings)
    assert server.call(CHAT, {"messages": HI, **fields})[0] == 502 and len(server.bodies) == 1
