import os
import pty
import signal
import subprocess

import pytest

from tests.conftest import EMBEDDER, SMALL, load_model
from tests.support.commands import LASTWORD, invoke
from tests.support.scripted import scripted
from tests.support.serving import serving
from tests.support.upstreams import Scripted, chat_reply, delta


def test_piped_lines_are_one_prompt_and_standard_output_is_the_answer_alone():
    options = ["--temperature", 0, "--stop", ".", "--threads", 1]
    outcome = invoke("chat", SMALL, *options, text="What is the capital\nof France?\n")
    assert (outcome.exit_code, outcome.stdout) == (0, "The capital of France is Paris\n")
    summary = outcome.stderr.splitlines()[-1]
    assert summary.startswith("[stop_sequence, ") and '"." begins' in summary


def test_a_server_gets_the_system_prompt_and_options_and_a_pipe_gets_the_exact_text(upstream):
    behind = upstream([delta(reasoning="Hmm"), *chat_reply("\x1b[1m\tA", "\n")]).pose_as("x")
    options = ["--system", "Be brief", "--top-p", 0.5, "--seed", 7, "--api-key", "k"]
    root = behind.url.removesuffix("/v1")
    outcome = invoke("chat", "--url", root, "--prompt", "Sum:", *options, text="\ufeffa\r\nb\r\n")
    assert outcome.stdout == "\x1b[1m\tA\n" and outcome.stderr.startswith("Hmm\n[end_of_turn")
    headers, body = behind.requests[-1]
    assert [message["content"] for message in body["messages"]] == ["Be brief", "Sum:\n\na\nb"]
    assert (body["model"], body["top_p"], body["seed"]) == ("model", 0.5, 7)
    assert headers["Authorization"] == "Bearer k"


@pytest.mark.parametrize(
    ("reply", "options", "status", "words"),
    [
        (chat_reply("a", finish="length"), ["--max-tokens", 1], 0, "token limit"),
        (chat_reply("a", finish="length"), [], 3, "cut off"),
        (chat_reply("a", finish="repetition"), [], 3, "kept repeating itself"),
        (chat_reply("a", finish="content_filter"), [], 3, "guardrail blocked"),
        ([delta("a"), 0.05, Scripted.BREAK], [], 1, "lastword: "),
    ],
)
def test_the_exit_status_tells_a_script_whether_the_answer_is_whole(
    upstream, reply, options, status, words
):
    outcome = invoke("chat", "m", "--url", upstream(reply).url, "--prompt", "Hi", *options)
    assert (outcome.exit_code, outcome.stdout) == (status, "a\n") and words in outcome.stderr


def test_a_mistake_is_one_clear_line_before_any_model_is_loaded(stack):
    with serving(scripted("Hello")) as gone:
        pass
    locked = stack.enter_context(serving(scripted("Hello"), keys=["s3cret"]))
    for arguments, text, words in (
        (["absent/model"], " \n", "the prompt is empty"),
        (["absent/model"], b"\xff", "not UTF-8"),
        (["absent/model", "--top-p", 7], "Hi", "top_p"),
        (["--url", gone.url], "Hi", f"no server answers at {gone.url}/v1"),
        (["--url", locked.url], "Hi", "--api-key"),
    ):
        outcome = invoke("chat", *arguments, text=text)
        assert (outcome.exit_code, outcome.stdout) == (1, "")
        assert words in outcome.stderr and outcome.stderr.count("\n") == 1


class Terminal:
    """`lastword chat` on a pseudo-terminal."""

    def __init__(self, stack, *arguments):
        self.keyboard, line = pty.openpty()
        command = [*LASTWORD, "chat", *arguments]
        self.process = subprocess.Popen(command, stdin=line, stdout=line, stderr=line)
        stack.callback(os.close, self.keyboard)
        stack.callback(self.process.kill)
        os.close(line)
        self.until("> ")

    def until(self, words):
        shown = b""
        while words.encode() not in shown:
            shown += os.read(self.keyboard, 4096)
        return shown.decode()

    def type(self, line, until="> "):
        os.write(self.keyboard, f"{line}\n".encode())
        return self.until(until)


def test_a_conversation_has_commands_and_goes_on_after_a_block_or_an_interrupt(gateway, stack):
    blocking = {"detectors": {"pii": {"kind": "pii", "action": "block"}}}
    server = gateway(chat_reply("Hel\x07lo"), blocking, detectors={"input": ["pii"]})
    terminal = Terminal(stack, "--url", server.url)
    assert "/system TEXT" in terminal.type("/help")
    assert "no command /hepl" in terminal.type("/hepl")
    assert "use max_tokens" in terminal.type("/set num_predict 9")
    assert "temperature" in terminal.type("/set temperature hot").partition("hot")[2]
    terminal.type("/set temperature 0.5")
    terminal.type("/system Be brief")
    assert "Hello" in terminal.type("/etc/hosts is what?")
    assert "pii: email blocked" in terminal.type("I am bo@example.org")
    server.upstream.reply = [delta("So far"), 60]
    terminal.type('"""one', until=". ")
    terminal.type('two"""', until="So far")
    terminal.process.send_signal(signal.SIGINT)
    assert "[cancelled] You stopped the reply." in terminal.until("> ")
    server.upstream.reply = chat_reply("Yes")
    terminal.type("More")
    said = ["Be brief", "/etc/hosts is what?", "Hel\x07lo", "one\ntwo", "So far", "More"]
    assert [message["content"] for message in server.upstream.body["messages"]] == said
    assert server.upstream.body["temperature"] == 0.5
    terminal.type("/clear")
    terminal.type("Again")
    assert len(server.upstream.body["messages"]) == 2
    terminal.type("/exit", until="\n")
    assert terminal.process.wait(30) == 0


def test_a_server_s_default_model_is_one_that_can_answer(stack):
    models = {"embed": load_model(EMBEDDER, threads=1), "chat": scripted("Hello")}
    url = stack.enter_context(serving(models)).url
    assert invoke("chat", "--url", url, text="Hi").stdout == "Hello\n"
    assert "it can embed" in invoke("chat", "embed", "--url", url, text="Hi").stderr
