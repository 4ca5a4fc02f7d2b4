"""Tokens a second on one GGUF file: the CPU runner's steps beside `llama-batched-bench`.

Neither side tokenizes or samples. The contenders take turns, and each figure is a median.
"""

import argparse
import shlex
import subprocess
import time

import numpy as np

from benchmarks.harness import print_row
from lastword.checkpoints import open_checkpoint
from lastword.engine.state.blocks import BlockPool, BlockTable
from lastword.runners import machine
from lastword.runners.cpu.startup import prepare
from lastword.settings import EngineSettings

PROMPT, SHORT_PROMPT, REPLY, STREAMS = 256, 8, 16, 8


def ours(runner, vocabulary_size, prompt, streams):
    """The rates of prefill and of decode. Tokens are random, so that streams choose other experts."""
    pool, rng = BlockPool(runner.capacity, 0, runner.copy), np.random.default_rng(0)
    tables = [BlockTable("") for _ in range(streams)]

    def step(start, count):
        tokens = rng.integers(0, vocabulary_size, (streams, count)).tolist()
        assert all(pool.grow(table, start + count, start) for table in tables)
        segments = [t.segment(own, start, 1, 0) for t, own in zip(tables, tokens, strict=True)]
        began = time.perf_counter()
        runner.forward(segments)
        return time.perf_counter() - began

    prefill, decode = step(0, prompt), sum(step(prompt + each, 1) for each in range(REPLY))
    return prompt * streams / prefill, REPLY * streams / decode


def theirs(command, file):
    """The first row warms the program up."""

    def last_row(prompts, streams):
        arguments = f"-c 2048 -t {machine.cores()} -npp {prompts} -ntg {REPLY} -npl {streams}"
        line = [*shlex.split(command), "-m", file, *arguments.split()]
        output = subprocess.run(line, capture_output=True, text=True, check=True)
        table = [row.split("|") for row in (output.stdout + output.stderr).splitlines()]
        return [row for row in table if len(row) == 12 and row[1].strip().isdigit()][-1]

    alone, together = (
        last_row(f"{SHORT_PROMPT},{PROMPT}", 1),
        last_row(SHORT_PROMPT, f"1,{STREAMS}"),
    )
    return float(alone[6]), float(alone[8]), float(together[8])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("peers", nargs="*", help="commands, as in 'PATH/llama-batched-bench -rtr'")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    prepared = prepare(open_checkpoint(options.file), EngineSettings())
    runner, size = prepared.start(), prepared.vocabulary_size
    ours(runner, size, SHORT_PROMPT, STREAMS)
    rates = {name: [] for name in ("lastword", *options.peers)}
    for _ in range(options.rounds):
        _, together = ours(runner, size, SHORT_PROMPT, STREAMS)
        rates["lastword"].append((*ours(runner, size, PROMPT, 1), together))
        for peer in options.peers:
            rates[peer].append(theirs(peer, options.file))
    print_row(options.file, "Prefill", "One stream", "Eight streams", header=True)
    for name, rounds in rates.items():
        print_row(name, *(f"{rate:.1f}" for rate in np.median(rounds, axis=0)))
