"""Raw rates on GGUF files, beside ik_llama.cpp and llama.cpp: alternating rounds, and their medians.

The peers run `llama-batched-bench`, which only computes logits. lastword goes through its library,
so it also schedules, draws and decodes. Each round also times `limits`' bare loops.
"""

import argparse
import os
import random
import subprocess
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.engine import medians
from benchmarks.harness import print_row
from benchmarks.limits import Limits, ceiling
from lastword import Generator
from lastword.runners import machine


def ours(generator, sizes, rng):
    """Prefill and decode, in tokens a second.

    Decode time is the difference between two runs. The shorter lasts until all its streams have begun.
    """
    streams, prompt, reply = sizes
    prompts = [rng.choices(range(1000, 20000), k=prompt + 1) for _ in range(streams)]

    def seconds(prompts, tokens):
        began = time.perf_counter()
        options = {"temperature": 0, "ignore_eos": True, "repetition_detection": False}
        generator.generate_many(prompts, max_tokens=tokens, **options)
        return time.perf_counter() - began

    cold = seconds([each[:prompt] for each in prompts], 1)
    _, shorter, longer = (seconds(prompts, tokens) for tokens in (1, streams, streams + reply))
    return streams * prompt / cold, streams * reply / (longer - shorter)


def theirs(command, file, sizes):
    """The first row, with a short prompt, only warms it up."""
    streams, prompt, reply = sizes
    work = ["-c", 512 * streams, "-npp", f"8,{prompt}", "-ntg", reply, "-npl", streams]
    arguments = list(map(str, [*command, "-m", file.resolve(), "-t", machine.cores(), *work]))
    with TemporaryDirectory() as folder:  # ik_llama.cpp writes a log where it runs.
        output = subprocess.check_output(
            arguments, cwd=folder, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    cells = [line for line in output.splitlines() if line.startswith("|")][-1].split("|")
    return float(cells[6]), float(cells[8])


def at_best(limits, file, sizes):
    streams, prompt, reply = sizes
    measured = limits.measure()
    return (
        ceiling(str(file), measured, streams * prompt, decoding=False, position=prompt / 2),
        ceiling(str(file), measured, streams, decoding=True, position=prompt + reply / 2),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--ik", type=os.path.abspath, help="ik_llama.cpp's llama-batched-bench")
    parser.add_argument("--llama", type=os.path.abspath, help="llama.cpp's llama-batched-bench")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--reply", type=int, default=32)
    options = parser.parse_args()
    sizes = options.streams, options.prompt, options.reply
    commands = {"ik_llama.cpp": [options.ik, "-rtr"], "llama.cpp": [options.llama]}
    peers = {name: command for name, command in commands.items() if command[0]}
    limits = Limits()
    heading = ["lastword", "Bare loops", *peers, "Beside the faster", "MB resident / in the file"]
    print_row("Prefill / decode, tokens a second", *heading, header=True)
    for file in options.files:
        with Generator(str(file), speculation=False) as generator:
            contenders = [partial(ours, generator, sizes, random.Random(0))]
            contenders += [partial(at_best, limits, file, sizes)]
            contenders += [partial(theirs, each, file, sizes) for each in peers.values()]
            rounds = [[each() for each in contenders] for _ in range(options.rounds)]
            resident = psutil.Process().memory_info().rss
        rates = [medians(runs) for runs in zip(*rounds, strict=True)]
        ratios = [own / max(others, default=own) for own, _, *others in zip(*rates, strict=True)]
        print_row(
            file.stem,
            *(f"{prefill:,.0f} / {decode:,.1f}" for prefill, decode in rates),
            " / ".join(f"{ratio:.2f}×" for ratio in ratios),
            f"{resident / 1e6:,.0f} / {file.stat().st_size / 1e6:,.0f}",
        )


if __name__ == "__main__":
    main()
