"""A user's install, away from the checkout, with no torch and no compiler."""

import os
import subprocess
import sys
import venv

import pytest

from tests.support.commands import served
from tests.support.manual import ROOT
from tests.support.serving import user

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_and_the_page_loads(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    wanted = f"git+{ROOT.as_uri()}"  # What is committed.
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env/bin"
    subprocess.run(
        [programs / "pip", "install", "-q", "--only-binary", ":all:", wanted], check=True
    )
    assert list(tmp_path.glob("env/lib/*/site-packages/lastword/server/page/vendor/LICENSES.txt"))
    assert "torch" not in subprocess.check_output([programs / "pip", "list"], text=True)

    bare = {"PATH": str(programs), "LASTWORD_CACHE_DIR": str(tmp_path / "cache")}
    with served(command=[programs / "lastword"], **bare) as server:
        choice = server.choice(user("Name the days of the week."), stop="Friday", temperature=0)
        assert "Thursday" in choice.message.content and choice.stop_reason == "Friday"
        for path, words in (
            ("/", b"<title>lastword"),
            ("/api.js", b"fetch("),
            ("/vendor/markdown-it.min.js", b"markdownit"),
            ("/page.css", b"grid"),
        ):
            with server.open(path) as response:
                assert words in response.read()
        subprocess.run([programs / "lastword", "check", server.url, "--api", "chat"], check=True)
    command = [programs / "lastword", "serve", "openai-community/gpt2", "--port", "0"]
    refused = subprocess.run(
        command, env=os.environ | bare, capture_output=True, text=True, check=False
    )
    assert refused.returncode == 1 and "pip install '.[torch]'" in refused.stderr
