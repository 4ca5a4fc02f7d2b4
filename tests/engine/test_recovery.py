"""Kills, full disks and damage, while a model is fetched, packed or cached."""

import os
import resource
import subprocess
import time

import pytest

from lastword import ModelError
from lastword.checkpoints import derived, open_checkpoint
from lastword.runners.cpu import instructions
from lastword.runners.cpu.native import kernels_for
from tests.conftest import SMALL
from tests.support import commands, tiny
from tests.support.serving import eventually, user


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, but for the kernels, which are slow to build."""
    kernels_for(isa := instructions.choose())
    (own := tmp_path / "cache").mkdir()
    for path in derived.folder().glob(f"kernels-{isa.name}-*"):
        (own / path.name).write_bytes(path.read_bytes())
    monkeypatch.setenv("LASTWORD_CACHE_DIR", str(own))
    return own


def test_a_file_is_built_once_never_left_half_made_and_removed_after_long_disuse(folder):
    builds = []

    def get(inputs=1, build=lambda path: builds.append(path.write_text("whole"))):
        return derived.derived("thing", inputs, build)

    def interrupted(path):
        path.write_text("who")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get(1, interrupted)
    assert not any(path.stat().st_size for path in folder.glob("thing*"))
    assert get() == get() and len(builds) == 1
    (foreign := folder / "notes").touch()
    old, used = get(1), get(2)
    for path in folder.iterdir():
        os.utime(path, (0, time.time() - 40 * 24 * 3600))
    assert get(2) == used and get(3).exists()
    assert (old.exists(), used.exists(), foreign.exists()) == (False, True, True)


@pytest.mark.parametrize(
    "damage", [lambda d: d[:-9], lambda d: d[:999] + bytes([d[999] ^ 1]) + d[1000:]]
)
def test_damaged_packed_weights_are_packed_again(folder, tmp_path, damage):
    source = tiny.save_tiny(tmp_path, "llama")
    expected = tiny.our_logits(source, tiny.TOKENS[:9])
    (path,) = (path for path in folder.glob("weights*") if not path.suffix)
    path.write_bytes(damage(whole := path.read_bytes()))
    assert tiny.our_logits(source, tiny.TOKENS[:9]).equal(expected) and path.read_bytes() == whole


def test_a_damaged_download_is_named(tmp_path):
    source = tiny.save_tiny(tmp_path, "llama")
    os.truncate(tmp_path / "model.safetensors", 5000)
    for runner in ("cpu", "torch"):
        with pytest.raises(ModelError, match=r"cannot read the weights in .*model\.safetensors"):
            tiny.our_logits(source, [1], runner=runner)


def test_a_start_that_is_killed_while_downloading_and_then_packing_recovers(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_CACHE", str(hub := tmp_path / "hub"))

    def sizes(root, pattern):
        try:
            return sum(path.stat().st_size for path in root.rglob(pattern))
        except FileNotFoundError:
            return 0

    for root, pattern in ((hub, "*.incomplete"), (folder, "weights*.partial")):
        with subprocess.Popen([*commands.LASTWORD, "serve", SMALL, "--port", "0"]) as process:
            try:
                eventually(lambda: sizes(root, pattern) > 5 << 20, 200)  # noqa: B023
            finally:
                process.kill()
    with commands.served(SMALL) as server:
        assert "Paris" in server.choice(user("Capital of France?"), temperature=0).message.content
    assert not list(folder.glob("*.partial"))


@pytest.mark.parametrize("variable", ["LASTWORD_CACHE_DIR", "HF_HUB_CACHE"])
@pytest.mark.parametrize("fault", ["full", "unwritable"])
def test_a_full_or_unwritable_folder_is_one_clear_line(folder, tmp_path, variable, fault):
    """A limit on file size stands for a full disk. Not even root can write below a file."""
    assert open_checkpoint(SMALL).identity  # Downloaded now, so only the folder under test fails.
    (tmp_path / "file").touch()
    place = tmp_path / "file/below" if fault == "unwritable" else folder
    outcome = subprocess.run(
        [*commands.LASTWORD, "serve", SMALL, "--port", "0"],
        env=os.environ | {variable: str(place)},
        preexec_fn=lambda: (
            fault == "full" and resource.setrlimit(resource.RLIMIT_FSIZE, (9 << 20,) * 2)
        ),
        capture_output=True,
        text=True,
        check=False,
    )
    assert outcome.returncode == 1 and "Traceback" not in outcome.stderr
    assert f"Set {variable} to a writable folder" in outcome.stderr.splitlines()[-1]
    assert not list(folder.glob("*.partial"))
