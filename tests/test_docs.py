"""The manual's Python and TOML examples run as written."""

import re
import tomllib

import pytest

from lastword.protocols.codec import checked
from lastword.server.access import Access
from lastword.server.app import make_app
from lastword.server.config import Config
from lastword.server.models import registry_of
from tests.support.manual import PAGES, blocks, run_python


def examples(language):
    """Those in clients.md need more packages, and test_clients.py runs them."""
    pages = [page for page in PAGES if page.name != "clients.md"]
    return [pytest.param(code, id=page.name) for page in pages for code in blocks(language, page)]


@pytest.mark.parametrize("code", examples("python"))
def test_a_python_example_runs(code, request, capsys):
    run_python(code, request.getfixturevalue("retrieval" if ".embed" in code else "granite").url)
    assert bool(capsys.readouterr().out) == ("print(" in code)


@pytest.mark.parametrize("text", examples("toml"))
def test_a_config_example_is_accepted(text):
    config = checked(tomllib.loads(text), Config)
    assert make_app(registry_of(config), config, Access([])).router.routes()


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / (path or page.name)).read_text(errors="replace")
            headings = [
                heading.lower().replace(" ", "-").replace("`", "")
                for heading in re.findall(r"^#+ (.*)", text, re.M)
            ]
            assert not anchor or anchor in headings, (page.name, path, anchor)
