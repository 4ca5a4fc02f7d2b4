import re
import signal
import time

import psutil
from aiohttp import web

from tests.conftest import SMALL
from tests.support.commands import run, served
from tests.support.serving import user
from tests.support.upstreams import delta


def test_serve_answers_sleeps_when_idle_and_stops_cleanly():
    with served(LASTWORD_MODEL=SMALL) as server:
        assert server.call("/ready")[0] == 200
        reply = server.chat(user("What is the capital of France?"), model="anything", temperature=0)
        assert reply.model == SMALL and "Paris" in reply.choices[0].message.content
        time.sleep(0.3)
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times())
        time.sleep(0.5)
        assert sum(process.cpu_times()) - before < 0.05
        taken = run("serve", "--port", server.url.rpartition(":")[2])
        assert taken.returncode == 1 and "cannot listen" in taken.stderr
    assert server.process.returncode == 0


def test_a_model_that_cannot_load_is_one_clear_line(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    outcome = run("serve", str(tmp_path), "--port", "0")
    assert outcome.returncode == 1
    assert re.fullmatch(r"lastword: .*not a causal language model.*\n", outcome.stderr)


def test_an_empty_key_is_refused_and_not_taken_for_none():
    outcome = run("serve", "--port", "0", "--api-key", "")
    assert outcome.returncode == 1 and re.search("--api-key .* is empty", outcome.stderr)


def test_the_log_says_why_an_upstream_failed_and_a_second_interrupt_does_not_wait(upstream):
    behind = upstream(lambda: web.json_response({"error": "private"}, status=401))
    with served("--upstream", behind.url) as server:
        assert server.call("/v1/chat/completions", {"messages": user("Hi")})[0] == 401
        assert "--upstream-key-env" in server.process.stderr.readline()
        behind.reply = [delta("a"), 60]
        with server.open("/v1/chat/completions", {"messages": user("Hi"), "stream": True}):
            server.process.send_signal(signal.SIGINT)
            next(line for line in server.process.stderr if "stopping" in line)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(5) == -signal.SIGINT
