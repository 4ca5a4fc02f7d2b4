import pytest
from typer.testing import CliRunner

from lastword.cli import app
from tests.conftest import SMALL
from tests.support.commands import served
from tests.support.serving import user
from tests.support.upstreams import chat_reply

UP = '[models.big]\nupstream = "http://127.0.0.1:9/v1"\n'


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("prot = 1", "`prot`"),
        ("port = 'x'", "port"),
        ("[models", "line 1"),
        ("", "no model"),
        ("[limits]\nn = 0", "limits.n"),
        ("[cache]\nttl = 1", "cache: Object contains unknown field `ttl`"),
        ("[models.a]\nthreads = 1", "models.a needs either"),
        ("[models.a]\nsource = 'x'\nthreads = 0", "models.a.threads"),
        ("[models.a]\nupstream = 'localhost:1'", "models.a.upstream"),
        (UP + "protocl = 'chat'", "models.big: Object contains unknown field `protocl`"),
        (UP + "protocol = 'grpc'", "models.big.protocol"),
        (UP + "format = 'x'", "models.big.format"),
        (UP + "api_key_env = 'NO_SUCH_KEY'", "models.big.api_key_env"),
        ("allowed_origins = ['*']", "allowed_origins[0]: Expected an origin such as"),
        (UP + "api_key_env = 'sk-by-mistake'", "names a variable, which"),
        ("tls = {cert_path = 'absent.pem'}\n" + UP, "absent.pem"),
        ("workers = 2\n" + UP, "needs redis"),
        ("workers = 2\n[models.a]\nsource = 'x'", "for a gateway"),
        ("host = '0.0.0.0'\n" + UP, "--api-key"),
        (UP + "[keys.a]", "keys.a needs either key_env or key_file"),
        (UP + "[keys.a]\nkey_env = 'NO_SUCH_KEY'", "keys.a.key_env names NO_SUCH_KEY"),
        (UP + "[keys.a]\nkey_file = 'absent'", "keys.a.key_file cannot be read"),
        (UP + "[keys.a]\nkey = 'x'", "keys.a: Object contains unknown field `key`"),
        (UP + "[keys.'a b']\nkey_env = 'HOME'", "a key's name"),
        (UP + "[keys.a]\nkey_env = 'HOME'\nmodels = ['bgi']", "keys.a.models has 'bgi'"),
        (UP + "[keys.a]\nkey_env = 'HOME'\n[keys.b]\nkey_env = 'HOME'", "are the same key"),
        (UP + "[keys.a]\nkey_env = 'HOME'\ntokens_per_minute = 0", "keys.a.tokens_per_minute"),
        ("[models.a]\nsource = 'x'\nidle_seconds = 0", "models.a.idle_seconds"),
    ],
)
def test_a_mistake_is_reported_with_its_key(tmp_path, monkeypatch, text, named):
    monkeypatch.setattr("lastword.logs.to_stderr", lambda **_: None)
    (tmp_path / "c.toml").write_text(text + "\n")
    outcome = CliRunner().invoke(app, ["serve", "--config", str(tmp_path / "c.toml")])
    assert outcome.exit_code == 1 and named in outcome.output


def test_a_file_from_windows_serves_local_and_upstream_models_and_flags_add_to_it(
    tmp_path, upstream
):
    text = f'[models.small]\nsource = "{SMALL}"\n'
    text += f'[models.big]\nupstream = ["{upstream(chat_reply("a")).url}"]\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    with served("--config", tmp_path / "c.toml", "--api-key", "dummy", "--threads", 1) as server:
        assert server.choice(model="big").message.content == "a"
        assert (
            "Paris"
            in server.choice(
                user("Capital of France?"), model="small", temperature=0
            ).message.content
        )
        assert server.call("/v1/models")[0] == 401


def test_a_flag_keeps_the_files_policy_for_its_model(tmp_path, upstream):
    policy = '[models."*"]\ndetectors = {output = ["p"]}\n'
    policy += '[detectors.p]\nkind = "pii"\naction = "redact"\n'
    (tmp_path / "c.toml").write_text(policy)
    with served(
        "--config", tmp_path / "c.toml", "--upstream", upstream(chat_reply("a@b.org")).url
    ) as server:
        assert server.choice().message.content == "[REDACTED]"


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        ({"LASTWORD_API_KEY": ""}, "LASTWORD_API_KEY) is empty"),
        ({"LASTWORD_API_KEY": " "}, "LASTWORD_API_KEY) is empty"),
        ({"LASTWORD_API_KEY": "Bearer s3cret"}, "starts with Bearer"),
        ({"KEYS": ","}, "api_keys_env is empty"),
        ({"KEYS": "a, bearer s3cret"}, "starts with Bearer"),
        ({"LASTWORD_SERVED_MODEL_NAME": "mine"}, "names a local model"),
        ({"LASTWORD_SERVED_MODEL_NAME": "big", "LASTWORD_MODEL": "x"}, "a name of its own"),
    ],
)
def test_a_mistake_in_a_variable_stops_the_start(tmp_path, environment, named):
    (tmp_path / "c.toml").write_text("api_keys_env = 'KEYS'\n" * ("KEYS" in environment) + UP)
    arguments = ["serve", "--config", str(tmp_path / "c.toml")]
    outcome = CliRunner().invoke(app, arguments, env=environment)
    assert outcome.exit_code == 1 and named in outcome.output and "s3cret" not in outcome.output


def test_a_local_model_can_be_served_under_another_name():
    with served(SMALL, "--served-model-name", "mine", "--threads", 1) as server:
        assert [model.id for model in server.openai.models.list()] == ["mine"]
        assert server.chat(model="mine", max_tokens=1, seed=0).model == "mine"
