"""Ordinary sampled chat with and without a draft model, beside llama-server with and without one.

Contenders take turns on the same requests, and lastword's replies must be the same either way.
"""

import argparse
import time
from contextlib import ExitStack
from statistics import median

from benchmarks.harness import LASTWORD, print_row, started, timed
from lastword.runners import machine

PLAIN, DRAFTED = "lastword", "lastword with a draft model"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I reverse a linked list in Python?",
    "Give me a plan for a weekend in Lisbon.",
    "Write a polite email that asks my landlord to fix the heating.",
    "What caused the fall of the Western Roman Empire?",
    "How should a beginner train for a 5 km run?",
    "Explain the difference between a stock and a bond.",
]


def contenders(stack, options):
    commands = {
        PLAIN: [*LASTWORD, options.model],
        DRAFTED: [*LASTWORD, options.model, "--draft", options.draft],
    }
    running = {name: stack.enter_context(started(each)) for name, each in commands.items()}
    if options.llama_server:
        llama = [options.llama_server, "-m", options.gguf, "-t", machine.cores(), "-c", 8192]
        llama += ["-np", options.streams]
        running["llama-server"] = stack.enter_context(started(llama, "/health"))
        if options.draft_gguf:
            llama += ["-md", options.draft_gguf, "--spec-type", "draft-simple"]
            running["llama-server with one"] = stack.enter_context(started(llama, "/health"))
    return running


def run_round(url, number, options):
    """Tokens a second, and the replies."""
    replies = {}

    def chat(seed):
        messages = [{"role": "user", "content": QUESTIONS[seed % len(QUESTIONS)]}]
        body = {"messages": messages, "max_tokens": options.tokens, "seed": seed}

        async def converse(send):
            replies[seed] = await send(body | {"temperature": 0.7})

        return converse

    time.sleep(0.1)  # The last contender's threads go to sleep.
    first = number * options.streams
    timing = timed(url, [chat(seed) for seed in range(first, first + options.streams)])
    return timing.completion_tokens / timing.seconds, replies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-server", help="the program")
    parser.add_argument("--gguf")
    parser.add_argument("--draft-gguf")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=len(QUESTIONS))
    options = parser.parse_args()
    print("Targets for one stream: 1.8× our own speed, and 3.3× llama-server's best. For 16: 1×.\n")
    with ExitStack() as stack:
        running = contenders(stack, options)
        rates = {name: [] for name in running}
        for number in range(options.rounds):
            replies = {}
            for name, server in running.items():
                rate, replies[name] = run_round(server.url, number, options)
                rates[name].append(rate)
            assert replies[PLAIN] == replies[DRAFTED]
    print_row("", "Tokens a second", "A draft model on lastword is faster by", header=True)
    for name, each in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates[DRAFTED], each, strict=True)]
        spread = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print_row(name, f"{median(each):.1f}", "" if name == DRAFTED else spread)


if __name__ == "__main__":
    main()
