"""The Arm kernels, run under qemu by the Arm Python that `make test-arm` installs.

They are compiled here, since that would take many minutes under emulation.
"""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from lastword.runners.cpu.instructions import INSTRUCTION_SETS
from lastword.runners.cpu.native import object_file
from lastword.runners.cpu.plan import CORE
from tests.support import tiny

pytestmark = [pytest.mark.arm, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parent.parent
PREFIX = Path(os.environ.get("ARM_PREFIX", ROOT / ".venv/arm"))
NEWEST = "max,sve=off,pauth=off"
DECODER = """
import sys
from array import array
import numpy as np
from lastword.checkpoints import open_checkpoint
from lastword.runners.cpu.startup import prepare
from lastword.runners.interface import Segment
from lastword.settings import EngineSettings

source, *tokens = sys.argv[1:]
tokens, blocks, runs = list(map(int, tokens)), array("i", range(8)), []
for name, chunk, threads in [("neon-i8mm", 70, 1), ("neon-i8mm", 3, 2), ("neon-dot", 70, 2)]:
    settings = EngineSettings(instruction_set=name, threads=threads, kv_cache_mib=8)
    runner = prepare(open_checkpoint(source), settings).start()
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        rows = runner.forward([Segment(part, start, blocks, len(part))]).rows
        runs.append(rows[: len(part), :301].copy())
    runner.close()
np.save(f"{source}/logits.npy", np.concatenate(runs).reshape(3, len(tokens), -1))
"""


def on_arm(*arguments, cpu=NEWEST):
    emulator = [
        "qemu-aarch64-static",
        "-cpu",
        cpu,
        "-L",
        PREFIX / "aarch64-conda-linux-gnu/sysroot",
    ]
    command = [*emulator, PREFIX / "bin/python", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{ROOT}"}
    outcome = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


@pytest.fixture(scope="module")
def compiled():
    for isa in INSTRUCTION_SETS:
        if isa.machine == "aarch64":
            object_file(isa, CORE, "aarch64-unknown-linux-gnu")


@pytest.mark.parametrize(
    ("cpu", "name"), [("cortex-a72", "plain"), ("neoverse-n1", "neon-dot"), (NEWEST, "neon-i8mm")]
)
def test_each_processor_gets_its_fastest_instructions(cpu, name):
    script = "from lastword.runners.cpu.instructions import choose; print(choose().name)"
    assert on_arm("-c", script, cpu=cpu).strip() == name


@pytest.mark.usefixtures("compiled")
def test_each_tile_is_exact():
    tests = ["tests/runners/cpu/test_tiles.py", "-k", "extremes and neon"]
    assert "26 passed" in on_arm("-m", "pytest", "--noconftest", "-p", "no:cacheprovider", *tests)


@pytest.mark.usefixtures("compiled")
def test_the_decoder_is_right_and_blind_to_instructions_chunking_and_threads(tmp_path):
    source, tokens = tiny.save_tiny(tmp_path, "llama"), tiny.TOKENS[:70]
    on_arm("-c", DECODER, source, *tokens)
    first, *others = torch.from_numpy(np.load(tmp_path / "logits.npy"))
    assert tiny.relative_error(tiny.expected_logits(source, tokens), first) < 0.06
    assert all(first.equal(other) for other in others)
