"""What a long Responses conversation with a large image stores, and what each of its turns costs.

A gateway stands before an upstream that reads its request and answers at once, so the times hold
none of a model's work. They are the CPU time of the gateway, and of Redis where it is used.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import subprocess
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from statistics import median

import aiohttp
import redis
from aiohttp import web

from benchmarks.harness import LASTWORD, free_port, print_row, started

SAMPLES = 15
CHUNKS = [
    {"choices": [{"index": 0, "delta": {"content": "It is a ferry in a harbour. " * 8}}]},
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 60}},
]
REPLY = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS) + "data: [DONE]\n\n"
INSTRUCTIONS = "Describe what is asked, briefly. " * 600


@asynccontextmanager
async def upstream():
    async def answer(request):
        await request.read()
        return web.Response(text=REPLY, content_type="text/event-stream")

    app = web.Application(client_max_size=1 << 26)
    app.router.add_post("/v1/chat/completions", answer)
    runner, port = web.AppRunner(app), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        await runner.cleanup()


@contextmanager
def redis_server(folder):
    socket = folder / "redis.socket"
    command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not socket.exists():
                time.sleep(0.01)
            yield f"unix://{socket}", process.pid
        finally:
            process.terminate()


def cpu_milliseconds(pids):
    """From Linux's scheduler, which counts far more finely than clock ticks."""
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e6


def opening(seed):
    image = base64.b64encode(random.Random(seed).randbytes(2_250_000)).decode()
    parts = [
        {"type": "input_text", "text": "What is in this picture?"},
        {"type": "input_image", "image_url": f"data:image/png;base64,{image}"},
    ]
    return {"input": [{"role": "user", "content": parts}]}


async def measure(server, pids, stored_bytes, turns):
    """Megabytes stored; then milliseconds for a first turn, the early turns and the last turns."""
    async with aiohttp.ClientSession() as session:

        async def turn(body):
            data = json.dumps(body | {"model": "m", "instructions": INSTRUCTIONS}).encode()
            before = cpu_milliseconds(pids)
            payload = aiohttp.BytesIOPayload(io.BytesIO(data))
            async with session.post(f"{server.url}/v1/responses", data=payload) as response:
                reply = await response.json()
            assert reply["status"] == "completed", reply
            return reply["id"], cpu_milliseconds(pids) - before

        first = []
        for seed in range(1, SAMPLES + 1):
            made, cost = await turn(opening(seed))
            first.append(cost)
            async with session.delete(f"{server.url}/v1/responses/{made}"):
                pass
        empty = stored_bytes()
        previous, _ = await turn(opening(0))
        later = []
        for number in range(2, turns + 1):
            text = f"Question {number}: what else can you see in it?"
            previous, cost = await turn({"input": text, "previous_response_id": previous})
            later.append(cost)
    times = (median(each) for each in (first, later[:SAMPLES], later[-SAMPLES:]))
    return (stored_bytes() - empty) / 1e6, *times


async def run(upstream_url, store, turns, **environment):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config, pids = f'[models.m]\nupstream = "{upstream_url}"\n', []
        if store == "Redis":
            address, pid = stack.enter_context(redis_server(folder))
            config, pids = f'redis = "{address}"\n{config}', [pid]
        (folder / "config.toml").write_text(config)
        command = [*LASTWORD, "--config", folder / "config.toml"]
        server = stack.enter_context(started(command, **environment))
        size = redis_bytes(address) if store == "Redis" else process_bytes(server)
        return await measure(server, [server.process.pid, *pids], size, turns)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=500)
    turns = parser.parse_args().turns
    columns = "Stored (MB)", "Turn 1 (ms)", "Early turns (ms)", f"Turn {turns} (ms)"
    print_row("Store", *columns, header=True)
    async with upstream() as url:
        for store in ("memory", "Redis"):
            size, *times = await run(url, store, turns)
            if store == "memory":
                # A run of its own, in which glibc returns freed buffers at once but is slower.
                size, *_ = await run(url, store, turns, MALLOC_MMAP_THRESHOLD_="131072")
            print_row(store, *(f"{figure:.1f}" for figure in (size, *times)))


def redis_bytes(address):
    client = redis.Redis.from_url(address)
    return lambda: sum(client.memory_usage(key, samples=0) for key in client.scan_iter())


def process_bytes(server):
    return lambda: server.process.memory_info().rss


if __name__ == "__main__":
    asyncio.run(main())
