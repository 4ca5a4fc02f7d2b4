"""What features cost through the library: grammars, long arguments, start-up and memory."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from statistics import median

from benchmarks import workloads
from benchmarks.harness import LASTWORD, print_row, started, timed
from lastword import Generator
from lastword.core.markup import Markup
from lastword.core.request import Request, Tool, ToolCall
from lastword.core.turn import Turn
from lastword.formats.records import FORMATS

ASK = [
    {
        "role": "user",
        "content": "List twenty invented people as a JSON array, with their ages, cities and jobs.",
    }
]
PEOPLE = {"type": "array", "items": workloads.PERSON, "minItems": 20}


def decoding():
    """Milliseconds for each output token, without speculation."""
    modes = {
        "Free": {"ignore_eos": True},
        "Under a schema": {"structured_outputs": {"json": PEOPLE}},
        "Under a regex that forces nothing": {"structured_outputs": {"regex": "(.|\\n){2000}"}},
    }
    with Generator(speculation=False) as generator:
        runs = {name: [] for name in modes}
        for _ in range(5):
            for name, options in modes.items():
                began = time.perf_counter()
                result = generator.generate(ASK, max_tokens=200, temperature=0, **options)
                runs[name].append((time.perf_counter() - began) / result.usage.completion_tokens)
    print_row("Decoding through the library", "ms a token", header=True)
    for name, times in runs.items():
        print_row(name, f"{median(times) * 1000:.2f}")


def parsing():
    tools = [Tool("write", parameters={"properties": {"text": {"type": "string"}}})]
    print_row("An argument, 4 characters at a time", "10 KB", "100 KB", "1 MB", header=True)
    for name in ("hermes", "qwen3-coder", "harmony", "muse", "gemma4", "lfm2"):
        cells, record = [], FORMATS[name]
        markup = Markup(calls=record.calls, tools=tools, channels=record.channels)
        for size in (10_000, 100_000, 1_000_000):
            arguments = json.dumps({"text": (workloads.PROSE * 3)[:size]})
            text = record.write_calls([ToolCall("", "write", arguments)])
            turn, began = Turn(0, Request(), markup, []), time.perf_counter()
            for start in range(0, len(text), 4):
                turn.write(text[start : start + 4])
            cells.append(f"{(time.perf_counter() - began) * 1000:,.0f} ms")
        print_row(name, *cells)


def start_and_memory():
    starts = []
    for _ in range(3):
        with started(LASTWORD) as server:
            starts.append(server.seconds_to_ready)
            at_start = server.peak_mb()
            timed(server.url, workloads.TARGETS[1].make(random.Random(0)))
            loaded = server.peak_mb()
    print(
        f"The default model is ready in {median(starts):.2f} s (target: 3), in {at_start:.0f} MB."
    )
    print(f"With 16 chats, KV included, it peaks at {loaded:.0f} MB (target: 1,000 plus the KV).")


def sharing():
    def seconds(server):
        return timed(server.url, workloads.chats(1, 0, 256)(random.Random(0))).seconds

    command = [*LASTWORD, "--speculation", "off"]
    with started(command) as one, started(command) as two, ThreadPoolExecutor(2) as pool:
        shares = [seconds(one) / max(pool.map(seconds, (one, two))) for _ in range(3)]
    print(
        f"Two servers on the same cores each keep {median(shares):.0%} of their speed (target: 33%)."
    )


def disturbances():
    """The longest gap in a running stream while another request is dealt with."""
    fields = {
        f"field_{n}": {"type": "string", "pattern": f"^[a-z]{{{n % 40}}}$"} for n in range(5000)
    }
    others = {
        "Nothing": {},
        "The server's first schema": {"structured_outputs": {"json": workloads.PERSON}},
        "A schema of 5,000 patterns": {"structured_outputs": {"json": {"properties": fields}}},
        "An oversized schema": {"structured_outputs": {"json": {"enum": list(range(400_000))}}},
        "A prompt of 4,000 tokens": {
            "messages": [{"role": "user", "content": workloads.PROSE[:18_000]}]
        },
    }
    print_row("Meanwhile", "Its status", "Longest gap, ms", header=True)
    with started(LASTWORD) as server, ThreadPoolExecutor(1) as pool:
        for name, fields in others.items():
            running = pool.submit(timed, server.url, workloads.chats(1, 0, 400)(random.Random(0)))
            body = json.dumps({"messages": ASK, "max_tokens": 1, **fields})
            time.sleep(0.2)
            connection = HTTPConnection(server.url.removeprefix("http://"))
            connection.request("POST", "/v1/chat/completions", body)
            status = connection.getresponse().status
            print_row(name, status, f"{max(running.result().gaps) * 1000:.0f}")


if __name__ == "__main__":
    for part in (decoding, parsing, start_and_memory, sharing, disturbances):
        part()
        print()
