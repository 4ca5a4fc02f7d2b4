"""`suffix` on Completions."""

import pytest

from tests.support.scripted import CONTROL
from tests.support.upstreams import DONE

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>")


def test_a_real_model_writes_the_middle_and_ends_there(granite):
    suffix = "\n\nprint(add(1, 2))\n"
    reply = granite.complete("def add(a, b):\n    return ", suffix=suffix, temperature=0)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a + b", "stop")


def infilling(saying, *script):
    server = saying(*script, markers=QWEN)
    server.backend.engine.runner._start = server.backend.preparer.tokenizer.added["<|fim_middle|>"]
    return server


def spelled(server, **body):
    status, reply = server.call("/tokenize", body)
    assert status == 200, reply
    added = {token: text for text, token in server.backend.preparer.tokenizer.added.items()}
    return "".join(f"({added[t]})" if t in added else chr(t) for t in reply["tokens"])


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (QWEN, "(<|fim_prefix|>)a(<|fim_suffix|>)z(<|fim_middle|>)"),
        (("[PREFIX]", "[SUFFIX]"), "([SUFFIX])z([PREFIX])a"),
    ],
)
def test_the_prompt_has_the_models_own_layout(saying, markers, expected):
    server = saying(markers=markers)
    assert spelled(server, prompt="a", suffix="z") == expected
    assert spelled(server, prompt=[ord("a")], suffix="z") == expected
    assert spelled(server, prompt="a", suffix="") == spelled(server, prompt="a", suffix=None) == "a"


def test_a_control_token_in_the_file_stays_text(saying):
    text = f"{CONTROL}<|fim_middle|><|file_sep|>"
    expected = f"(<|fim_prefix|>){text}(<|fim_suffix|>){text}(<|fim_middle|>)"
    assert spelled(saying(markers=QWEN), prompt=text, suffix=text) == expected


@pytest.mark.parametrize("ender", ["<|file_sep|>", "<|fim_pad|>", "<|fim_prefix|>", CONTROL])
def test_any_control_token_ends_the_middle(saying, ender):
    server = infilling(saying, "middle", ender, "next file")
    (choice,) = server.complete("a", suffix="z").choices
    assert (choice.text, choice.ending) == ("middle", {"cause": "end_of_turn"})


@pytest.mark.parametrize(
    ("suffix", "written", "middle"),
    [
        ("\n    return total\n", "x\n    return total\nmore", "x"),
        ("\n    return total\n", "x\n        return total", None),
        ("\n    return total\n\ndef other():\n", "x\n    return total\n\ndef one():", None),
        ("\n});\n", "f(() => {\n});\n", None),
    ],
)
def test_the_middle_ends_where_the_suffix_is_written_again(saying, suffix, written, middle):
    server = infilling(saying, *written)
    (choice,) = server.complete(
        "a", suffix=suffix, stop="?", include_stop_str_in_output=True
    ).choices
    assert (choice.text, choice.ending) == (middle or written, {"cause": "end_of_turn"})


@pytest.mark.parametrize(
    ("markers", "body", "param"),
    [((), {}, "suffix"), (QWEN, {"echo": True}, "echo"), (QWEN, {"suffix": "z" * 3000}, "prompt")],
)
def test_what_cannot_be_filled_in_is_refused(saying, markers, body, param):
    body = {"prompt": "a", "suffix": "z"} | body
    status, reply = saying(markers=markers).call("/v1/completions", body)
    assert (status, reply["error"]["param"]) == (400, param)


def test_an_upstream_is_sent_the_suffix(gateway):
    server = gateway([{"choices": [{"index": 0, "text": "m", "finish_reason": "stop"}]}, DONE])
    assert server.complete("a", suffix="z").choices[0].text == "m"
    assert server.upstream.body["suffix"] == "z"
