"""Streams through a gateway to two real replicas, once undisturbed and once with a replica killed.

Every reply must be the same both times. The model is small and does not reason, so its template
opens a reasoning block, and a thinking budget closes it.
"""

import argparse
import asyncio
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from openai import AsyncOpenAI

from benchmarks.harness import LASTWORD, print_row, started
from benchmarks.workloads import PERSON, SUBJECTS

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join(', ') }}\n{% endif %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
KINDS = {
    "Text": {},
    "Reasoning": {
        "extra_body": {"thinking_token_budget": 16, "enable_thinking": True, "min_tokens": 30}
    },
    "A schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON}}
    },
    "A call": {
        "tools": [{"type": "function", "function": {"name": "save", "parameters": PERSON}}],
        "tool_choice": "required",
    },
}


async def reply(client, number, seen):
    """All that must be equal, and whether the reply was resumed."""
    kind = list(KINDS)[number % len(KINDS)]
    question = f"{number}. Invent someone who studies {SUBJECTS[number % len(SUBJECTS)]}."
    stream = await client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": question}],
        seed=number,
        max_tokens=48,
        stream=True,
        stream_options={"include_usage": True},
        **KINDS[kind],
    )
    deltas, ending = [], None
    async for chunk in stream:
        for choice in chunk.model_dump()["choices"]:
            deltas.append(choice["delta"])
            ending = choice.get("ending") or ending
            seen["chunks"] += 1
    calls = [call["function"] for delta in deltas for call in delta["tool_calls"] or ()]
    texts = [
        "".join(part.get(key) or "" for part in parts)
        for parts, keys in ((deltas, ("content", "reasoning")), (calls, ("name", "arguments")))
        for key in keys
    ]
    was_resumed = ending.pop("resumed", False)
    usage = chunk.usage.prompt_tokens, chunk.usage.completion_tokens
    seen["with reasoning"] += bool(texts[1])
    return kind, (texts, ending, usage), was_resumed


async def run(gateway, victim, streams):
    async with AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="dummy", max_retries=0) as client:
        calm, disturbed = Counter(), Counter()
        before = await asyncio.gather(*(reply(client, n, calm) for n in range(streams)))
        running = asyncio.gather(*(reply(client, n, disturbed) for n in range(streams)))
        while disturbed["chunks"] < calm["chunks"] // 4:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        victim.process.kill()
        assert calm["with reasoning"]
        return before, await running


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=200)
    options = parser.parse_args()
    with ExitStack() as stack:
        template = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "template.jinja"
        template.write_text(TEMPLATE)
        flags = ["--chat-template", template, "--format", "hermes", "--threads", 1]
        command = [*LASTWORD, options.model, *flags, "--max-batch", 128]
        replicas = [stack.enter_context(started(command)) for _ in range(2)]
        upstreams = [word for each in replicas for word in ("--upstream", f"{each.url}/v1")]
        gateway = stack.enter_context(started([*LASTWORD, *upstreams]))
        before, after = asyncio.run(run(gateway, replicas[0], options.streams))
    counts = {kind: Counter() for kind in KINDS}
    for (kind, expected, _), (_, actual, was_resumed) in zip(before, after, strict=True):
        counts[kind].update(streams=1, resumed=was_resumed, equal=actual == expected)
    print_row("", "Streams", "Resumed", "Equal", header=True)
    for kind, count in counts.items():
        print_row(kind, count["streams"], count["resumed"], count["equal"])
    return all(count["equal"] == count["streams"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(not main())
