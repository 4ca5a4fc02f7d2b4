import re
import time

import psutil

from tests.conftest import SMALL
from tests.support.commands import run, served
from tests.support.serving import user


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
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    outcome = run("serve", str(tmp_path), "--port", "0")
    assert outcome.returncode == 1
    assert re.fullmatch(r"lastword: .*not a causal language model.*\n", outcome.stderr)


def test_chat_answers_and_says_how_each_reply_ended():
    outcome = run("chat", SMALL, text="Say hello.\n/clear\n")
    assert outcome.returncode == 0 and "[end_of_turn, " in outcome.stdout
