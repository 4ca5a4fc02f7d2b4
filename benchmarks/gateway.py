"""The gateway's CPU time beside LiteLLM and a proxy that reads nothing, with stops enforced."""

import argparse
import asyncio
import io
import json
import random
import secrets
import string
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import aiohttp
import uvloop

from benchmarks.harness import LASTWORD, print_row, started
from benchmarks.workloads import PROSE

PEERS = [sys.executable, "-m", "benchmarks.peers"]
STOPS = ["\nUser:", "The end", "</answer>"]
CHUNKS = 150
KEY = f"sk-{secrets.token_hex(32)}"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
_RNG = random.Random(0)
WORDS = ["".join(_RNG.choices(string.ascii_lowercase, k=_RNG.randint(6, 10))) for _ in range(1000)]
CONFIG = """
[models.m]
upstream = "{url}/v1"
[models.messages]
upstream = "{url}/v1"
protocol = "messages"
[models.guarded]
upstream = "{url}/v1"
detectors = {{ input = ["personal", "words"], output = ["personal", "words"] }}
[detectors.personal]
kind = "pii"
action = "redact"
[detectors.words]
kind = "words"
action = "block"
words = {words}
"""


def body_for(protocol, model, tokens, stream, turns=1):
    text = "Tell me about the ferry. " * (1 if turns == 1 else 80)
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n in range(turns)]
    common = {"model": model, "stream": stream}
    if protocol == "responses":
        return common | {"input": messages, "max_output_tokens": tokens}
    stop = "stop_sequences" if protocol == "messages" else "stop"
    return common | {"messages": messages, "max_tokens": tokens, stop: STOPS}


async def cpu_for(server, protocol, body, clients, each):
    """Microseconds of the server's CPU for each request."""
    data = json.dumps(body)

    async def client(session):
        for _ in range(each):
            async with session.post(
                f"{server.url}/v1/{protocol}", data=data, headers=HEADERS
            ) as response:
                assert b"ferry" in await response.read() and response.status == 200

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = server.cpu_seconds()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return (server.cpu_seconds() - before) / (clients * each) * 1e6


def measure(
    servers, rounds, protocol="chat/completions", model="m", kinds=("chunk", "small", "large")
):
    def one(name, server, kind):
        if kind in ("chunk", "crowd"):
            clients = 64 if kind == "chunk" else 500
            return (
                uvloop.run(
                    cpu_for(server, protocol, body_for(protocol, model, CHUNKS, True), clients, 1)
                )
                / CHUNKS
            )
        body = body_for(protocol, model, 12, False, turns=1 if kind == "small" else 101)
        each = (200 if kind == "small" else 40) // (8 if name == "LiteLLM" else 1)
        return uvloop.run(cpu_for(server, protocol, body, 8, each))

    runs = {name: {kind: [] for kind in kinds} for name in servers}
    for _ in range(rounds):
        for kind in kinds:
            for name, server in servers.items():
                runs[name][kind].append(one(name, server, kind))
    return {
        name: [f"{median(times):,.0f}" for times in by_kind.values()]
        for name, by_kind in runs.items()
    }


async def scan(server, size):
    """Seconds to answer a prompt of this size, and the longest that another request waited meanwhile."""
    messages = [{"role": "user", "content": (PROSE * (size // len(PROSE) + 1))[:size]}]
    body = json.dumps({"model": "guarded", "messages": messages, "max_tokens": 1}).encode()
    async with aiohttp.ClientSession() as session:
        began, longest = time.perf_counter(), 0
        url = f"{server.url}/v1/chat/completions"
        reply = asyncio.ensure_future(session.post(url, data=io.BytesIO(body), headers=HEADERS))
        while not reply.done():
            asked = time.perf_counter()
            await (await session.get(f"{server.url}/health")).read()
            longest = max(longest, time.perf_counter() - asked)
        assert reply.result().status == 200
        return f"{time.perf_counter() - began:.2f} s, others wait at most {longest * 1000:.0f} ms"


def guardrails(ours, rounds):
    print("\nWith pii and 1,000 words. Target: at most twice the CPU for a chunk.\n")
    runs = [
        [measure({"": ours}, 1, model=m, kinds=["chunk"])[""][0] for m in ("m", "guarded")]
        for _ in range(rounds)
    ]
    plain, guarded = (median(map(int, column)) for column in zip(*runs, strict=True))
    print(f"A chunk: {guarded} µs, against {plain} µs without.")
    for size in (100_000, 1_000_000, 10_000_000):
        print(f"A prompt of {size:,} characters: {uvloop.run(scan(ours, size))}")


def background(ours, rounds):
    plain = body_for("responses", "m", CHUNKS, True)
    for name, body in (
        ("A streamed response", plain),
        ("In the background", plain | {"background": True}),
    ):
        runs = [uvloop.run(cpu_for(ours, "responses", body, 64, 1)) for _ in range(rounds)]
        print(f"{name}: {median(runs) / CHUNKS:.0f} µs for a chunk.")


def litellm(stack, program, url, folder):
    params = {"model": "openai/m", "api_base": f"{url}/v1", "api_key": "dummy"}
    (folder / "litellm.yaml").write_text(
        json.dumps({"model_list": [{"model_name": "m", "litellm_params": params}]})
    )
    offline = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    command = [program, "--config", folder / "litellm.yaml"]
    return stack.enter_context(
        started(command, "/health/liveliness", LITELLM_MASTER_KEY=KEY, **offline)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", help="the program")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="leave out the translations")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(started(PEERS)).url
        (folder / "lastword.toml").write_text(CONFIG.format(url=url, words=json.dumps(WORDS)))
        ours = stack.enter_context(started([*LASTWORD, "--config", folder / "lastword.toml"]))
        servers = {
            "lastword": ours,
            "Copying bytes": stack.enter_context(started([*PEERS, "--copy", url])),
        }
        if options.litellm:
            servers["LiteLLM"] = litellm(stack, options.litellm, url, folder)
        columns = ("A streamed chunk", "A small request", "A 200 KB request")
        print("Targets: a chunk within 2× of copying; a request 15× below LiteLLM; under 100 MB.\n")
        print_row("CPU, µs", *columns, "Peak MB", "Start, s", header=True)
        for name, cells in measure(servers, options.rounds).items():
            print_row(
                name,
                *cells,
                f"{servers[name].peak_mb():.0f}",
                f"{servers[name].seconds_to_ready:.2f}",
            )
        guardrails(ours, options.rounds)
        background(ours, options.rounds)
        if options.brief:
            return
        print()
        print_row("Client → upstream", *columns, header=True)
        for protocol in ("chat/completions", "messages", "responses"):
            for model, upstream in (("m", "chat"), ("messages", "messages")):
                cells = measure({"": ours}, options.rounds, protocol, model)[""]
                print_row(f"{protocol.partition('/')[0]} → {upstream}", *cells)
        servers.pop("LiteLLM", None)
        print("\nA chunk with 500 streams, µs:", measure(servers, options.rounds, kinds=["crowd"]))


if __name__ == "__main__":
    main()
