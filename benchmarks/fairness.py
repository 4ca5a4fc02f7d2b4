"""How long a short request takes while another caller asks for as much as it can.

python -m benchmarks.fairness [MODEL] [--seconds 20] [-- FLAGS FOR THE SERVER]
"""

import argparse
import asyncio
import random
import statistics
import sys
import time

import aiohttp

from benchmarks.harness import LASTWORD, print_row, started
from lastword.settings import DEFAULT_MODEL

TARGET_SECONDS = 1
PAUSE_SECONDS = 0.5
SHORT_LENGTHS = (1, 8)


def hogs(prompt_tokens):
    """Each hog's requests, which are all sent at once."""
    rng = random.Random(0)
    endless = {"prompt": "Once upon a time", "min_tokens": 1000}
    prompts = [[rng.randrange(1000, 20000) for _ in range(prompt_tokens)] for _ in range(10)]
    return {
        "None": [],
        "`n: 64, min_tokens: 1000`": [endless | {"n": 64, "max_tokens": 1000}],
        "200 requests with `min_tokens: 1000`": [endless | {"max_tokens": 1000}] * 200,
        f"Ten prompts of {prompt_tokens:,} tokens": [{"prompt": prompt} for prompt in prompts],
    }


async def post(session, url, key, body):
    async with session.post(url, json=body, headers={"x-api-key": key}) as response:
        reply = await response.read()
        if response.status != 200:
            raise SystemExit(f"{url} answered {response.status}: {reply[:300]}")


async def beside(url, bodies, key, seconds):
    """Times of short requests by their length, sent one after another for as long as the hog runs."""
    times = {length: [] for length in SHORT_LENGTHS}
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**options) as session:
        running = [
            asyncio.create_task(post(session, url + "/v1/completions", "hog", body))
            for body in bodies
        ]
        deadline = time.perf_counter() + (seconds if bodies else 2)
        while time.perf_counter() < deadline and not (
            running and all(task.done() for task in running)
        ):
            for length, taken in times.items():
                await asyncio.sleep(PAUSE_SECONDS)
                question = {"role": "user", "content": f"What comes after {len(taken)}?"}
                body = {"messages": [question], "max_tokens": length, "min_tokens": length}
                began = time.perf_counter()
                await post(session, url + "/v1/chat/completions", key, body)
                taken.append(time.perf_counter() - began)
        for task in running:
            if not task.cancel():
                task.result()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=float, default=20, help="how long each hog runs")
    parser.add_argument("--prompt-tokens", type=int, default=30_000)
    parser.add_argument("--only", default="", help="run the hogs whose names hold this")
    parser.add_argument("--same-key", action="store_true", help="ask with the hog's own key")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    key = "hog" if arguments.same_key else "other"
    columns = [f"{length} out: median, worst" for length in SHORT_LENGTHS]
    print_row("Hog", *columns, f"Within {TARGET_SECONDS} s", header=True)
    with started(
        [*LASTWORD, arguments.model, "--api-key", "hog", "--api-key", "other", *flags]
    ) as server:
        for name, bodies in hogs(arguments.prompt_tokens).items():
            if arguments.only in name:
                times = asyncio.run(beside(server.url, bodies, key, arguments.seconds)).values()
                cells = [f"{statistics.median(each):.2f} s, {max(each):.2f} s" for each in times]
                print_row(
                    name, *cells, "yes" if max(map(max, times)) <= TARGET_SECONDS else "**no**"
                )


if __name__ == "__main__":
    main()
