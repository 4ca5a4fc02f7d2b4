"""Load, abandoned requests and killed services: python -m benchmarks.soak

Every request that stays must get exactly one ending or one error, and nothing may be left behind.
"""

import asyncio
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import LASTWORD, free_port, print_row, started

PEER = [sys.executable, "-m", "benchmarks.peers"]
GATEWAY = """
[models.plain]
upstream = ["{0}/v1", "{1}/v1"]
rest_seconds = 1
[models.guarded]
upstream = ["{0}/v1", "{1}/v1"]
detectors = {{ output = ["remote"] }}
[detectors.remote]
kind = "remote"
url = "{2}"
action = "block"
concurrency = 64
[responses]
mib = 1
"""
ROUNDS = 5
LEVEL = 1.10
"""Memory after the last round, as a share of that after the second, at most."""


class Service:
    """A scripted upstream or detector, which can be killed and started again on its port."""

    def __init__(self, stack):
        self._stack, self._port = stack, free_port()
        self.start()

    def start(self):
        self.running = self._stack.enter_context(started(PEER, port=self._port))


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
        async with session.post(f"{url}/v1/{protocol}", json=body) as response:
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
                counts.update([await asyncio.wait_for(send(session, url, *request), 120)])
                continue
            counts["abandoned"] += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(send(session, url, *request), rng.random() * patience)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(width)))
    return counts


async def gauges(server):
    async with aiohttp.ClientSession() as session, session.get(f"{server.url}/metrics") as response:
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
        await asyncio.sleep(0.2)
        await asyncio.to_thread(service.start)


async def soak(name, server, one_round):
    before, counts, memory, began = await leftovers(server), Counter(), [], time.perf_counter()
    for _ in range(ROUNDS):
        counts += await one_round()
        memory.append(server.process.memory_info().rss / 1e6)
    seconds, after = time.perf_counter() - began, await leftovers(server)
    leaked = {key: after[key] - before[key] for key in after if after[key] > before[key]}
    cancelled = int((await gauges(server))["endings_total", "cancelled"])
    print_row(
        name,
        counts.total(),
        counts["ending"],
        counts["error"],
        f"{counts['abandoned']} ({cancelled})",
        counts["wrong"],
        ", ".join(f"{each:.0f}" for each in memory),
        leaked or "none",
        f"{seconds:.0f}",
    )
    return not counts["wrong"] and not leaked and memory[-1] <= LEVEL * memory[1]


async def gateway(stack, rng):
    services = [Service(stack) for _ in range(3)]
    config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "config.toml"
    config.write_text(GATEWAY.format(*(service.running.url for service in services)))
    server = stack.enter_context(started([*LASTWORD, "--config", config]))
    models = ["plain"] * 4 + ["guarded"]

    async def peak():
        while (await gauges(server))["open_requests", None] < 1000:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def one_round():
        long = [request_for(rng, models, [150], stream=True) for _ in range(1200)]
        short = [request_for(rng, models, [3, 12, 12, 20]) for _ in range(2800)]
        streams = asyncio.ensure_future(load(server.url, long, len(long), rng, 4))
        await asyncio.wait_for(peak(), 30)
        killing = asyncio.ensure_future(kill_in_turn([rng.choice(services[:2]), services[2]]))
        counts = await load(server.url, short, 100, rng, 0.02) + await streams
        await killing
        return counts

    return await soak("Gateway", server, one_round)


async def engine(stack, rng):
    """The KV cache is too small for the batch, so sequences are also preempted."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    server = stack.enter_context(
        started([*LASTWORD, model, "--kv-cache-mib", 32, "--max-batch", 24])
    )

    async def one_round():
        requests = [request_for(rng, [model], [1, 20, 80]) for _ in range(100)]
        return await load(server.url, requests, 40, rng, 0.6)

    return await soak("Engine", server, one_round)


async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    heads = "Requests", "One ending", "One error", "Abandoned (cancelled)", "Wrong"
    print_row("", *heads, "MB after each round", "Leaks", "Seconds", header=True)
    passed = True
    for part in (gateway, engine):
        with ExitStack() as stack:
            passed &= await part(stack, random.Random(0))
    return passed


if __name__ == "__main__":
    sys.exit(not uvloop.run(main()))
