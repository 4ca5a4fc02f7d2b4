import re

import pytest
from huggingface_hub import constants

from lastword.checkpoints.derived import Label, derived
from lastword.checkpoints.names import name_of
from tests.conftest import SMALL
from tests.support.commands import invoke


def listed():
    return [re.split(r"  +", line) for line in invoke("models", "list").stdout.splitlines()[1:]]


def test_a_pulled_model_is_listed_as_downloaded_and_packed():
    assert invoke("models", "pull", SMALL, "--runner", "cpu").stdout == f"{SMALL} is ready.\n"
    ((downloaded, packed),) = (sizes for name, *sizes in listed() if name == SMALL)
    assert downloaded.endswith("B") and "B int8" in packed


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Caches of its own, in which a repository and its fork are at the same commit."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("LASTWORD_CACHE_DIR", str(tmp_path / "packed"))
    monkeypatch.chdir(tmp_path)
    assert listed() == []

    def download(repository, name):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        blob, link = root / "blobs" / name, root / "snapshots" / ("0" * 40) / name
        for folder in (blob.parent, link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(bytes(1000))
        link.symlink_to(blob)
        return link

    def pack(*files, form="int8"):
        label = Label(tuple(dict.fromkeys(map(name_of, files))), form) if files else None
        derived("weights", (files, form), lambda path: path.write_bytes(bytes(500)), label)

    base, own = download("a/base", "model.safetensors"), tmp_path / "own" / "model.safetensors"
    own.parent.mkdir()
    own.touch()
    download("fork/base", "model.safetensors")
    download("a/gguf", "m-Q8_0.gguf")
    pack(*(download("a/gguf", f"m-Q4_K_M-0000{part}-of-00002.gguf") for part in (1, 2)))
    for files in ([base], [own], [base, own], []):
        pack(*files)
    pack(base, form="int4")
    return own


def test_models_are_listed_by_the_names_that_serve_takes(machine):
    assert listed() == [
        [str(machine.parent), "-", "500 bytes int8"],
        ["a/base", "1.0 kB", "500 bytes int4, 500 bytes int8"],
        [f"a/base with {machine.parent}", "-", "500 bytes int8"],
        ["a/gguf:m-Q4_K_M-00001-of-00002.gguf", "2.0 kB", "500 bytes int8"],
        ["a/gguf:m-Q8_0.gguf", "1.0 kB", "-"],
        ["fork/base", "1.0 kB", "-"],
        ["unnamed", "-", "500 bytes"],
    ]


def test_removal_takes_only_what_is_named_and_never_the_user_s_own_files(machine, tmp_path):
    before = listed()
    mistyped = invoke("models", "remove", "a/base", "a/bas")
    assert mistyped.exit_code == 1 and "a/bas is neither" in mistyped.stderr
    assert listed() == before
    assert "a/base: 1.0 kB freed" in invoke("models", "remove", "a/base", "--packed-only").stdout
    assert ["a/base", "1.0 kB", "-"] in listed()
    invoke("models", "remove", "a/base", "./own", "unnamed", "hf.co/a/gguf:q4_k_m")
    assert [name for name, *_ in listed()] == ["a/gguf:m-Q8_0.gguf", "fork/base"]
    assert machine.exists() and not any((tmp_path / "packed").glob("*.label"))
    invoke("models", "remove", "a/gguf")
    assert [each.name for each in (tmp_path / "hub").glob("models--*")] == ["models--fork--base"]
