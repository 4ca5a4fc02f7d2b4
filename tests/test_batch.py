"""`lastword batch`, as a command, on files that people and programs write."""

import json
import signal
import subprocess
from collections import Counter

import pytest
from aiohttp import web
from typer.testing import CliRunner

from lastword.batch import sender
from lastword.cli import app
from tests.conftest import SMALL
from tests.support.commands import LASTWORD
from tests.support.scripted import START, scripted
from tests.support.serving import HI, eventually, serving

CHAT = {"choices": [{"finish_reason": "stop"}]}


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": START}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


class Batch:
    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        self.source.write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())

    def arguments(self, *options):
        return ["batch", str(self.source), str(self.target), *options]

    def run(self, *options):
        return CliRunner().invoke(app, self.arguments(*options))

    def records(self):
        return [json.loads(each) for each in self.target.read_bytes().splitlines()]


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


@pytest.fixture(scope="module")
def url():
    with serving(scripted("a", "b")) as server:
        yield server.url


def test_a_local_model_answers_every_protocol_and_endings_are_counted(batch):
    short = {"model": "gpt-4o", "temperature": 0, "max_tokens": 2}
    batch.write(
        line("chat", "/v1/chat/completions", messages=HI, stream=True, **short),
        line("messages", "/v1/messages", messages=HI, **short),
        line("responses", "/v1/responses", input="Hi", temperature=0, max_output_tokens=2),
        line("text", prompt="1, 2, 3, 4,", stop="6", temperature=0),
        line("refused", prompt="Hi", max_tokens=-1),
    )
    result = batch.run("--model", SMALL, "--threads", "1")
    assert result.exit_code == 0
    assert result.stderr.startswith("5 of 5 lines have a result: 3 max_tokens, 1 ")
    assert "1 stop_sequence" in result.stderr and "1 error" in result.stderr
    responses = {each["custom_id"]: each["response"] for each in batch.records()}
    assert responses["text"]["body"]["choices"][0]["text"] == " 5, "
    assert responses["refused"]["status_code"] == 400
    assert {path.name for path in batch.source.parent.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_a_bad_line_gets_an_error_of_its_own(batch, url, monkeypatch):
    monkeypatch.setattr("lastword.batch.lines._LONGEST_LINE", 500)
    batch.write(
        line("first"),
        "  ",
        '{"custom_id": "cut',
        "[1]",
        line("elsewhere", "/metrics"),
        line("first", prompt="again"),
        line("long", prompt="x" * 2000),
        '{"custom_id": 7, "method": null, "url": "/v1/completions", "body": {"prompt": "x"}}',
    )
    result = batch.run("--url", url)
    assert result.exit_code == 0 and "first error is on line 3: it is not a JSON" in result.stderr
    errors = [each for each in batch.records() if each["error"]]
    assert [(e["error"]["line"], e["error"]["code"], e["custom_id"]) for e in errors] == [
        (3, "invalid_json", None),
        (4, "invalid_json", None),
        (5, "invalid_request", "elsewhere"),
        (6, "duplicate_custom_id", None),
        (7, "line_too_long", None),
    ]
    assert {each["custom_id"] for each in batch.records() if not each["error"]} == {"first", 7}


def test_a_batch_that_is_killed_twice_ends_with_one_record_for_each_line(batch, url):
    count = 400
    batch.write(*("{broken\r\n" if n % 50 == 7 else line(f"r{n}") for n in range(count)))
    for how, records in ((signal.SIGKILL, 50), (signal.SIGINT, 150)):
        command = [*LASTWORD, *batch.arguments("--url", f"{url}/v1", "--concurrency", "4")]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            eventually(lambda n=records: _line_count(batch.target) > n, 60)
            process.send_signal(how)
        assert _line_count(batch.target) < count
        with batch.target.open("ab") as file:
            file.write(b'{"id":"batch_req_torn","custom_id":"r')
    result = batch.run("--url", url)
    assert "392 end_of_turn, 8 error" in result.stderr and "earlier run" in result.stderr
    expected = Counter(None if n % 50 == 7 else f"r{n}" for n in range(count))
    assert Counter(each["custom_id"] for each in batch.records()) == expected


def _line_count(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_a_second_run_sends_only_what_has_no_answer(batch, upstream):
    behind = upstream(lambda: web.json_response(CHAT))
    batch.write(line("a"), line("b")[:-5])
    batch.run("--url", behind.url)
    batch.write(line("new"), line("b"), line("a"))
    assert "3 stop" in batch.run("--url", behind.url).stderr
    assert len(behind.requests) == 3
    assert sorted(each["custom_id"] for each in batch.records()) == ["a", "b", "new"]


@pytest.mark.parametrize("change", ["model", "line", "stranger", "same file"])
def test_an_output_that_is_not_this_batchs_is_left_alone(batch, url, change):
    batch.write(line("a"))
    batch.run("--url", url)
    if change == "line":
        batch.write(line("a", prompt="another"))
    elif change == "stranger":
        batch.target.write_text("my notes")
    elif change == "same file":
        batch.target = batch.source
    before = batch.target.read_bytes()
    result = batch.run("--url", url, *(["--model", "other"] if change == "model" else []))
    assert result.exit_code == 1 and batch.target.name in result.stderr
    assert batch.target.read_bytes() == before


def test_passing_faults_are_tried_again_and_lasting_ones_stop_the_run(batch, upstream, monkeypatch):
    monkeypatch.setattr(sender, "_PAUSES", (0.01, 0.01))
    statuses = iter([503, 429, 200, 401])
    behind = upstream(lambda: web.json_response(CHAT, status=next(statuses)))
    batch.write(line("a"), line("b"))
    result = batch.run("--url", behind.url, "--concurrency", "1", "--api-key", "dummy")
    assert result.exit_code == 1 and "--api-key" in result.stderr
    assert [(each["custom_id"], each["error"]) for each in batch.records()] == [("a", None)]
    assert behind.requests[0][0]["Authorization"] == "Bearer dummy"
