"""Starting servers on loopback, timing requests to them, and printing tables."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

LASTWORD = [sys.executable, "-m", "lastword", "serve"]


@dataclass
class Running:
    url: str
    process: psutil.Process
    seconds_to_ready: float

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def peak_mb(self):
        with open(f"/proc/{self.process.pid}/status") as status:  # noqa: PTH123
            return (
                next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
                * 1024
                / 1e6
            )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(command, ready="/ready", port=None, log=subprocess.DEVNULL, **environment):
    """Runs a server that takes --host and --port, until the block ends."""
    port, began = port or free_port(), time.perf_counter()
    url = f"http://127.0.0.1:{port}"
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": log}
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as process:
        try:
            while not _answers(url + ready):
                if process.poll() is not None or time.perf_counter() - began > 900:
                    raise SystemExit(f"this did not start: {' '.join(command)}")
                time.sleep(0.02)
            yield Running(url, psutil.Process(process.pid), time.perf_counter() - began)
        finally:
            process.terminate()


def _answers(url):
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@dataclass
class Timing:
    """What the requests of one run saw."""

    first_token: list = field(default_factory=list)
    gaps: list = field(default_factory=list)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0


async def ask(session, url, body, timing):
    """One request, streamed unless it says not. Returns the reply's text."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    if body.get("stream") is False:
        async with session.post(url + path, json=body) as response:
            timing.completion_tokens += (await response.json())["usage"]["completion_tokens"]
        return None
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    began, last, pieces, usage = time.perf_counter(), None, [], None
    async with session.post(url + path, json=body) as response:
        if response.status != 200:
            raise SystemExit(f"{url} answered {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk, now = json.loads(line[6:]), time.perf_counter()
            if "error" in chunk:
                raise SystemExit(f"{url} failed: {chunk['error']}")
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                delta = choice.get("delta") or {"content": choice.get("text")}
                if text := delta.get("content") or delta.get("reasoning_content"):
                    (timing.gaps if last else timing.first_token).append(now - (last or began))
                    pieces.append(text)
                    last = now
    timing.prompt_tokens += usage["prompt_tokens"]
    timing.completion_tokens += usage["completion_tokens"]
    return "".join(pieces)


def timed(url, conversations):
    """Runs coroutine functions at once. Each is given a function that sends one request."""
    import aiohttp

    async def run():
        timing = Timing()
        options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(**options) as session:
            began = time.perf_counter()
            await asyncio.gather(
                *(each(lambda b: ask(session, url, b, timing)) for each in conversations)
            )
            timing.seconds = time.perf_counter() - began
        return timing

    return asyncio.run(run())


def at_once(bodies):
    return [lambda send, body=body: send(body) for body in bodies]


def print_row(*cells, header=False):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")
