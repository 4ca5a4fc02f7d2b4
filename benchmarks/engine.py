"""The engine beside llama-server and OpenVINO GenAI: alternating runs, and their medians."""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.harness import LASTWORD, at_once, print_row, started, timed
from benchmarks.limits import Limits, ceiling
from benchmarks.workloads import SUITES
from lastword import Generator
from lastword.runners import machine

US, LLAMA, OPENVINO = "lastword", "llama.cpp", "OpenVINO"
RAW = [
    # Name, streams, tokens decoded, and the least ratio beside each peer.
    ("Prefill", 4, 0, {LLAMA: 3, OPENVINO: 1.25}),
    ("Decode, 1 stream", 1, 64, {LLAMA: 2, OPENVINO: 2}),
    ("Decode, 16 streams", 16, 64, {LLAMA: 3, OPENVINO: 2}),
]


def servers(stack, options, streams, *flags):
    """Each with its default settings, except that llama-server gets a slot for every stream."""
    forced = ["--instruction-set", options.instruction_set] if options.instruction_set else []
    running = {US: stack.enter_context(started([*LASTWORD, options.model, *forced, *flags]))}
    if options.llama_server:
        slots = ["-np", streams, "-c", streams * 512] if streams > 4 else ["-c", 8192]
        command = [options.llama_server, "-m", options.gguf, "-t", machine.cores(), *slots]
        running[LLAMA] = stack.enter_context(started(command, "/health"))
    return running


def over_http(server):
    def seconds(prompts, tokens):
        body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": False}
        timing = timed(server.url, at_once([body | {"prompt": prompt} for prompt in prompts]))
        assert timing.completion_tokens == tokens * len(prompts)
        return timing.seconds

    return seconds


def openvino(stack, options):
    command = [
        options.openvino_python,
        Path(__file__).with_name("openvino_worker.py"),
        options.openvino_model,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    worker = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

    def seconds(prompts, tokens):
        print(json.dumps([prompts, tokens]), file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    return seconds


def medians(rows):
    return [median(column) for column in zip(*rows, strict=True)]


def verdict(ratio, target):
    return f"{ratio:.2f}× ({'meets' if ratio >= target else 'MISSES'} {target}×)"


def raw_rates(options):
    """Prompts are 256 random tokens. Decode time is a run's time, less that of a run of one token."""
    rng, limits = random.Random(0), Limits(options.instruction_set)

    def rate(seconds, streams, tokens):
        def run(count):
            return seconds([rng.choices(range(1000, 20000), k=256) for _ in range(streams)], count)

        return streams * tokens / (run(tokens + 1) - run(1)) if tokens else streams * 256 / run(1)

    for index, (name, streams, tokens, targets) in enumerate(RAW):
        with ExitStack() as stack:
            running = servers(stack, options, streams, "--speculation", "off")
            contenders = {who: over_http(server) for who, server in running.items()}
            if options.openvino_python:
                contenders[OPENVINO] = openvino(stack, options)
            for seconds in contenders.values():
                rate(seconds, streams, 0)
            rounds, best = [], []
            for _ in range(options.rounds):
                best.append(limits.measure())
                rounds.append([rate(each, streams, tokens) for each in contenders.values()])
        rates = dict(zip(contenders, medians(rounds), strict=True))
        peers, (bandwidth, products) = list(rates)[1:], medians(best)
        if not index:
            beside = [f"Beside {peer}" for peer in peers]
            print_row("Tokens a second", *rates, *beside, "Share of the limit", header=True)
        ratios = [verdict(rates[US] / rates[peer], targets[peer]) for peer in peers]
        rows, position = (streams, 256 + tokens / 2) if tokens else (256, 128)
        top = ceiling(
            options.model, (bandwidth, products), rows, decoding=tokens, position=position
        )
        share = f"{rates[US] / top:.0%} ({bandwidth / 1e9:.0f} GB/s, {products / 1e9:,.0f} G products/s)"
        print_row(name, *(f"{value:,.0f}" for value in rates.values()), *ratios, share)


def summary(timings, server):
    gaps = sorted(gap for timing in timings for gap in timing.gaps)
    return (
        median(timing.seconds for timing in timings),
        median(first for timing in timings for first in timing.first_token) * 1000,
        gaps[int(len(gaps) * 0.99)] * 1000,
        server.peak_mb(),
    )


def served(options, suite):
    print_row(
        "Work (ours / theirs)",
        "Seconds",
        "First token, ms",
        "p99 gap, ms",
        "Peak MB",
        "Speed",
        header=True,
    )
    for workload in (each for each in SUITES[suite] if options.only in each.name):
        with ExitStack() as stack:
            running = servers(stack, options, workload.streams)
            timings = {who: [] for who in running}
            for server in running.values():
                warm = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
                timed(server.url, at_once([warm]))
            for round_ in range(options.rounds):
                for who, server in running.items():
                    timings[who].append(timed(server.url, workload.make(random.Random(round_))))
            figures = [summary(timings[who], server) for who, server in running.items()]
        columns = zip(zip(*figures, strict=True), (",.2f", ",.0f", ",.0f", ",.0f"), strict=True)
        cells = [" / ".join(format(value, form) for value in values) for values, form in columns]
        ratio = figures[-1][0] / figures[0][0]
        print_row(
            workload.name, *cells, verdict(ratio, workload.target) if LLAMA in running else ""
        )


def library(options):
    """The same chats through `Generator`, beside llama-server."""
    print_row("Through the library", "Seconds (ours / theirs)", "Speed", header=True)
    for workload in SUITES["targets"][:2]:
        with ExitStack() as stack:
            peer = servers(stack, options, workload.streams).get(LLAMA)
            generator = stack.enter_context(
                Generator(options.model, instruction_set=options.instruction_set)
            )

            def send(body, generator=generator):
                return generator.agenerate(body.pop("messages"), **body)

            async def ours(conversations):
                began = time.perf_counter()
                await asyncio.gather(*(each(send) for each in conversations))
                return time.perf_counter() - began

            rounds = []
            for round_ in range(options.rounds):
                seconds = asyncio.run(ours(workload.make(random.Random(round_))))
                theirs = (
                    timed(peer.url, workload.make(random.Random(round_))).seconds
                    if peer
                    else seconds
                )
                rounds.append((seconds, theirs))
        seconds, theirs = medians(rounds)
        print_row(
            workload.name,
            f"{seconds:.2f} / {theirs:.2f}",
            verdict(theirs / seconds, 1) if peer else "",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama-server", help="the program")
    parser.add_argument("--gguf", help="the same model for llama-server")
    parser.add_argument("--openvino-python", help="a Python that has openvino-genai")
    parser.add_argument("--openvino-model", help="the same model, exported by optimum-intel")
    parser.add_argument("--instruction-set", help="force one for lastword")
    parser.add_argument(
        "--suites", nargs="+", choices=["raw", "library", *SUITES], default=["raw", "targets"]
    )
    parser.add_argument("--only", default="", help="run the workloads whose names hold this")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if bool(options.llama_server) != bool(options.gguf) or bool(options.openvino_python) != bool(
        options.openvino_model
    ):
        sys.exit("each peer needs both its program and its model")
    for suite in options.suites:
        print(f"\n{options.model}, {machine.cores()} threads: {suite}\n")
        if suite == "raw":
            raw_rates(options)
        elif suite == "library":
            library(options)
        else:
            served(options, suite)


if __name__ == "__main__":
    main()
