"""Load, hang-ups, killed services, reloads and unloads: python -m benchmarks.soak [--rounds N]

Every request that stays must get exactly one ending or one error, and nothing may be left behind.
"""

import argparse
import asyncio
import json
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import LASTWORD, free_port, print_row, started

PEER = [sys.executable, "-m", "benchmarks.peers"]
GATEWAY = """
[models.plain]
upstream = ["{0}/v1", "{1}/v1"]
server = "lastword"  # Like it, the scripted replicas are deterministic.
rest_seconds = {variant}
[models.guarded]
upstream = ["{0}/v1", "{1}/v1"]
server = "lastword"  # Like it, the scripted replicas are deterministic.
detectors = {{ output = ["remote"] }}
[detectors.remote]
kind = "remote"
url = "{2}"
action = "block"
concurrency = 6{variant}
[responses]
mib = 1
[keys.soak]
key_env = "SOAK_KEY"
requests_per_minute = 1_000_000
tokens_per_minute = {variant}00_000_000
concurrent_requests = 2000
"""
ENGINE = """
[models.busy]
source = "{0}"
kv_cache_mib = 32
max_batch = 2{variant}
[models.idle]
source = "{0}"
kv_cache_mib = 32
idle_seconds = 0.2
"""
KEY = {"x-api-key": "soak"}
LEVEL = 1.10
"""Memory after the last round, as a share of that after the second, at most."""


class Service:
    """A scripted upstream or detector, which can be killed and started again on its port."""

    def __init__(self, stack):
        self._stack, self._port = stack, free_port()
        self.start()

    def start(self):
        self.running = self._stack.enter_context(started(PEER, port=self._port))


class Reloading:
    """A server whose config file goes through two variants and a broken one."""

    def __init__(self, stack, template, *values):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._config, self._log = folder / "config.toml", folder / "log"
        self._texts = cycle([*(template.format(*values, variant=n) for n in (1, 2)), "[broken"])
        self._config.write_text(next(self._texts))
        log = stack.enter_context(self._log.open("w"))
        command = [*LASTWORD, "--config", self._config]
        running = stack.enter_context(started(command, log=log, SOAK_KEY=KEY["x-api-key"]))
        self.url, self.process = running.url, running.process

    def logged(self, event):
        return self._log.read_text().count(f" {event}")

    async def reload_until(self, task, seconds):
        """Gives the task's result."""
        while not task.done():
            self._config.with_suffix(".new").write_text(next(self._texts))
            self._config.with_suffix(".new").replace(self._config)
            self.process.send_signal(signal.SIGHUP)
            await asyncio.wait([task], timeout=seconds)
        return task.result()


def request_for(rng, models, lengths, *, stream=None):
    protocol = rng.choice(["chat/completions", "messages", "responses"])
    text = f"Tell me about ferry {rng.randrange(50)}. " * rng.randint(1, 12)
    body = {"model": rng.choice(models), "stream": stream or rng.random() < 0.7}
    if protocol == "responses":
        return protocol, body | {"input": text, "max_output_tokens": rng.choice(lengths)}
    body |= {"messages": [{"role": "user", "content": text}], "max_tokens": rng.choice(lengths)}
    stops = ["tide was"] if rng.random() < 0.3 and not stream else ["never"]
    return protocol, body | {"stop_sequences" if protocol == "messages" else "stop": stops}


def outcomes_of(event):
    if event.get("error") or event.get("type") in ("error", "response.failed"):
        return ["error"]
    reasons = [choice["finish_reason"] for choice in event.get("choices", ())]
    reasons += [event.get("stop_reason"), event.get("type") == "message_delta"]
    reasons += [(event.get("response") or event).get("status") in ("completed", "incomplete")]
    return ["ending" for reason in reasons if reason]


async def send(session, url, protocol, body):
    try:
        async with session.post(f"{url}/v1/{protocol}", json=body, headers=KEY) as response:
            text = await response.text()
    except aiohttp.ClientError:
        return "wrong"
    if response.status == 500:
        return "wrong"
    streamed = response.content_type == "text/event-stream"
    events = (
        [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        if streamed
        else [text]
    )
    seen = [outcome for event in events for outcome in outcomes_of(json.loads(event))]
    return seen[0] if len(seen) == 1 else "wrong"


async def load(url, requests, width, rng, patience):
    """A tenth of the clients hang up, at some time within `patience` seconds."""
    counts, waiting = Counter(), iter(requests)

    async def client(session):
        for request in waiting:
            if rng.random() >= 0.1:
                outcome = await asyncio.wait_for(send(session, url, *request), 120)
                counts[outcome] += 1
                counts["guarded", outcome] += request[1]["model"] == "guarded"
                continue
            counts["abandoned"] += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(send(session, url, *request), rng.random() * patience)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(width)))
    return counts


async def gauges(server):
    url = f"{server.url}/metrics"
    async with aiohttp.ClientSession() as session, session.get(url, headers=KEY) as response:
        families = text_string_to_metric_families(await response.text())
    values = Counter()
    for sample in (sample for family in families for sample in family.samples):
        values[
            sample.name.removeprefix("lastword_"),
            sample.labels.get("state") or sample.labels.get("cause"),
        ] += sample.value
    return values


async def leftovers(server):
    """Once idle connections to upstreams have expired."""
    await asyncio.sleep(9)
    values = await gauges(server)
    return {
        "tasks": int(values["tasks", None]),
        "sockets": sum(c.status != "LISTEN" for c in server.process.net_connections()),
        "requests": int(values["open_requests", None] + values["engine_requests", "waiting"]),
        "KV blocks": int(values["kv_blocks", "used"]),
    }


async def kill_in_turn(services):
    for service in services:
        await asyncio.sleep(0.7)
        service.running.process.kill()
        await asyncio.sleep(2)  # A gateway under this load would not notice a shorter absence.
        await asyncio.to_thread(service.start)


async def soak(name, server, one_round, rounds, seconds_between_reloads):
    before, counts, memory, began = await leftovers(server), Counter(), [], time.perf_counter()
    for _ in range(rounds):
        running = asyncio.ensure_future(one_round())
        counts += await server.reload_until(running, seconds_between_reloads)
        await asyncio.sleep(3)  # For the last reload and unload.
        memory.append(server.process.memory_info().rss / 1e6)
    seconds, after = time.perf_counter() - began, await leftovers(server)
    leaked = {key: after[key] - before[key] for key in after if after[key] > before[key]}
    cancelled = int((await gauges(server))["endings_total", "cancelled"])
    print_row(
        name,
        sum(counts[key] for key in ("ending", "error", "abandoned", "wrong")),
        counts["ending"],
        f"{counts['error']} ({counts['error'] - counts['guarded', 'error']})",
        f"{counts['abandoned']} ({cancelled})",
        counts["wrong"],
        f"{server.logged('reloaded')} ({server.logged('reload failed')})",
        server.logged("model unloaded"),
        ", ".join(f"{each:.0f}" for each in memory),
        leaked or "none",
        f"{seconds:.0f}",
    )
    is_level = memory[-1] <= LEVEL * memory[1]
    return not counts["wrong"] and not leaked and is_level and server.logged("reloaded") > 0


async def gateway(stack, rng, rounds):
    services = [Service(stack) for _ in range(3)]
    server = Reloading(stack, GATEWAY, *(service.running.url for service in services))
    models = ["plain"] * 4 + ["guarded"]

    async def peak(streams):
        """On a busy machine, the first streams end before the last have opened."""
        while not streams.done() and (await gauges(server))["open_requests", None] < 1000:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return not streams.done()

    async def one_round():
        long = [request_for(rng, models, [150], stream=True) for _ in range(1200)]
        short = [request_for(rng, models, [3, 12, 12, 20]) for _ in range(2800)]
        streams = asyncio.ensure_future(load(server.url, long, len(long), rng, 4))
        if not await peak(streams):
            print("Under 1,000 streams were open at once in this round.", file=sys.stderr)
        killing = asyncio.ensure_future(kill_in_turn([rng.choice(services[:2]), services[2]]))
        counts = await load(server.url, short, 100, rng, 0.02) + await streams
        await killing
        return counts

    return await soak("Gateway", server, one_round, rounds, 0.25)


async def engine(stack, rng, rounds):
    """The KV cache is too small for the batch, so sequences are also preempted.

    Each reload replaces the busy model, and the other is unloaded between its requests.
    """
    server = Reloading(stack, ENGINE, "HuggingFaceTB/SmolLM2-135M-Instruct")

    async def one_round():
        requests = [request_for(rng, ["busy"], [1, 20, 80]) for _ in range(100)]
        busy, counts = asyncio.ensure_future(load(server.url, requests, 40, rng, 0.6)), Counter()
        while not busy.done():
            counts += await load(server.url, [request_for(rng, ["idle"], [5])], 1, rng, 0.3)
            await asyncio.sleep(rng.choice([0.2, 0.6]))
        return counts + await busy

    return await soak("Engine", server, one_round, rounds, 2)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(2, 1001), metavar="N")
    rounds = parser.parse_args().rounds
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    heads = (
        "Requests",
        "One ending",
        "One error (with no detector)",
        "Abandoned (cancelled)",
        "Wrong",
    )
    heads += "Reloads (refused)", "Unloads"
    print_row("", *heads, "MB after each round", "Leaks", "Seconds", header=True)
    passed = True
    for part in (gateway, engine):
        with ExitStack() as stack:
            passed &= await part(stack, random.Random(0), rounds)
    return passed


if __name__ == "__main__":
    sys.exit(not uvloop.run(main()))
