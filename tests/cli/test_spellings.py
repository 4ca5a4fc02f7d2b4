"""Another server's name for something gets an error that names ours."""

import pytest

from lastword import Generator, LastwordError
from tests.support.commands import invoke
from tests.support.serving import HI


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve --max-model-len 4096", "use --max-context."),
        ("serve --max_num_seqs=8", "use --max-batch."),
        ("serve --top_k 3", "use --top-k."),
        ("serve -ngl 99", "use --device."),
        ("serve -hf a/b:Q4_K_M", "use the MODEL argument."),
        ("serve --served-model-name --alias --jinja", "--jinja: leave it out"),
        ("serve --n-predict 9", "use the request field max_tokens."),
        ("serve --sleep-idle-seconds 9", "use idle_seconds, in the --config file"),
        ("chat --n-predict 9", "use --max-tokens."),
        ("chat --think=false", "use --reasoning-effort."),
        ("chat -c 4096", "use --max-context, with lastword serve."),
        ("batch a b -m c", "use --model."),
        ("run a/b", "use lastword chat."),
        ("models rm a/b", "use lastword models remove."),
    ],
)
def test_a_flag_or_command(line, advice):
    outcome = invoke(*line.split())
    assert outcome.exit_code == 2 and advice in outcome.stderr


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("c.yaml", "- a\n", "takes TOML"),
        ("c.toml", "\ufeff# LiteLLM\r\n\r\nmodel_list:\r\n  - model_name: a\r\n", "takes TOML"),
        ("c.toml", '[models.a]\nsource = "b: c\n', "line 2"),
        ("c.yaml", '[models.a]\nsource = "b"\nnum_ctx = 9\n', "`num_ctx`: use max_context"),
        ("c.toml", "[[model_list]]\n", "use a [models.NAME] table"),
    ],
)
def test_a_config_file(tmp_path, name, text, advice):
    (tmp_path / name).write_text(text)
    outcome = invoke("serve", "--config", tmp_path / name, "--port", 0)
    assert outcome.exit_code == 1 and advice in outcome.stderr


def test_a_field_in_the_spelling_of_the_caller_s_protocol_or_a_route(saying):
    server = saying("Hello")
    for path, fields, advice in (
        ("/v1/chat/completions", {"guided_regex": "a"}, "use structured_outputs.regex"),
        ("/v1/chat/completions", {"think": False}, "use reasoning_effort"),
        ("/v1/chat/completions", {"options": {"seed": 1}}, "at the top level"),
        ("/v1/completions", {"prompt": "a", "n_probs": 2}, "use logprobs"),
        ("/v1/messages", {"max_tokens": 9, "stop": "a"}, "use stop_sequences"),
        ("/v1/messages", {"max_tokens": 9, "grammar": "a"}, "on /v1/chat/completions"),
        ("/v1/responses", {"input": "a", "num_predict": 9}, "use max_output_tokens"),
        ("/api/chat", {}, "use /v1/chat/completions"),
    ):
        status, reply = server.call(path, {"model": "m", "messages": HI, **fields})
        assert status in (400, 404) and advice in str(reply)
    assert server.choice(options={}, think=None, num_predict=-1).message.content == "Hello"


def test_a_setting_of_the_library():
    with pytest.raises(LastwordError, match="use max_context"):
        Generator("absent/model", max_model_len=9)
