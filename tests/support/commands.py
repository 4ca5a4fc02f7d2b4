"""The installed command, run as a user would."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

from typer.testing import CliRunner

from lastword.cli import app
from tests.support.serving import Server

LASTWORD = [sys.executable, "-m", "lastword"]


def run(*arguments, text=""):
    return subprocess.run(
        [*LASTWORD, *arguments], input=text, capture_output=True, text=True, check=False
    )


def invoke(*arguments, text=""):
    """The same in this process, which is quicker. Lines are too wide to be wrapped."""
    words = list(map(str, arguments))
    return CliRunner().invoke(app, words, text, env={"COLUMNS": "400"}, catch_exceptions=False)


@contextmanager
def served(*arguments, command=LASTWORD, **environment):
    command = [*command, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            found = next(
                filter(
                    None, (re.search(r"url\W+(\w+://[^\s\"]+)/v1", line) for line in process.stderr)
                )
            )
            server = Server(found[1])
            server.process = process
            with server.openai:
                yield server
        finally:
            process.terminate()


def log_until(server, *words):
    """The server's next log lines, up to the first that has any of the words."""
    lines = []
    for line in server.process.stderr:
        lines.append(line)
        if any(word in line for word in words):
            return "".join(lines)
    raise AssertionError(f"the server stopped: {lines}")
