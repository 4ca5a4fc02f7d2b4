"""What the engine is timed on. Each run gets fresh text, so only intended prefixes are shared."""

import inspect
import json
import random
import re
import shutil
import textwrap
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

from benchmarks.harness import at_once

PROSE = re.sub(r"\s+", " ", " ".join(topics.values()))
"""Python's own reference manual."""
SUBJECTS = [
    "tides",
    "printing",
    "bread",
    "glaciers",
    "chess",
    "railways",
    "bees",
    "money",
    "sleep",
    "maps",
    "glass",
    "rivers",
]
PERSON = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string", "maxLength": 40},
        "age_in_years": {"type": "integer", "minimum": 0, "maximum": 120},
        "home_city": {"type": "string", "maxLength": 40},
        "occupation": {"type": "string", "maxLength": 40},
        "is_subscriber": {"type": "boolean"},
    },
    "additionalProperties": False,
}
PERSON["required"] = list(PERSON["properties"])


class Workload(NamedTuple):
    name: str
    streams: int
    make: Callable[[random.Random], list]
    target: float = 1.0
    """The least ratio of wall times beside llama-server."""


def prose(rng, tokens):
    start = rng.randrange(len(PROSE) - 40_000)
    return f"Note {rng.randrange(10**6)}. {PROSE[start : start + int(tokens * 4.1)]}"


def chat(rng, text, tokens, **more):
    messages = [{"role": "user", "content": text}]
    options = {"temperature": 0.8, "seed": rng.randrange(2**31), "ignore_eos": True}
    return {"messages": messages, "max_tokens": tokens, **options, **more}


def essay(rng):
    return f"Write a long essay on the history of {rng.choice(SUBJECTS)}."


def chats(streams, prompt_tokens, tokens=128, **more):
    def text(rng):
        return (
            f"{prose(rng, prompt_tokens - 50)}\n\nNow forget that. {essay(rng)}"
            if prompt_tokens
            else essay(rng)
        )

    return lambda rng: at_once([chat(rng, text(rng), tokens, **more) for _ in range(streams)])


def extraction(rng, constrained=True):
    system = (
        f"{prose(rng, 620)}\n\nGive the user's record as JSON, by this schema: {json.dumps(PERSON)}"
    )
    bodies = []
    for name, city, job in [
        ("Ada Moss", "Leeds", "pilot"),
        ("Ben Ito", "Osaka", "baker"),
        ("Cara Diaz", "Lima", "nurse"),
        ("Dev Rao", "Pune", "judge"),
    ]:
        record = f"{name}, {rng.randrange(20, 80)}, works as a {job} in {city}, and subscribes."
        messages = [{"role": "system", "content": system}, {"role": "user", "content": record}]
        named = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
        bodies.append(
            {"messages": messages, "temperature": 0, "max_tokens": 128, "response_format": named}
        )
    return at_once(bodies)


def agent_loop(rng):
    async def converse(send):
        messages = [{"role": "system", "content": prose(rng, 500)}]
        for _ in range(6):
            messages.append(
                {"role": "user", "content": f"The tool returned: {prose(rng, 120)}\nWhat next?"}
            )
            reply = await send(chat(rng, "", 32) | {"messages": messages})
            messages.append({"role": "assistant", "content": reply})

    return [converse]


def code_edit(rng):
    function = rng.choice([textwrap.indent, shutil.copymode, shutil.copyfileobj, textwrap.shorten])
    text = f"Edit {rng.randrange(10**6)}. Rename this function to `renamed`, and show all of it:"
    text += f"\n\n```python\n{inspect.getsource(function)}```"
    return at_once([chat(rng, text, 128, temperature=0)])


TARGETS = [
    Workload("One chat, 128 out", 1, chats(1, 0), 2),
    Workload("16 chats, 250 in and 128 out", 16, chats(16, 250), 4.5),
    Workload("A prompt of 2,000 tokens, 16 out", 1, chats(1, 2000, 16), 4.5),
    Workload("JSON extraction, 4 at once", 4, extraction, 8),
]
WIDE = [
    Workload("4 chats", 4, chats(4, 250)),
    Workload("64 chats, 100 in and 32 out", 64, chats(64, 100, 32)),
    Workload("A prompt of 7,500 tokens, 16 out", 1, chats(1, 7300, 16)),
    Workload("An agent loop of 6 turns", 1, agent_loop),
    Workload("A code edit", 1, code_edit),
    Workload("Top-p 0.9", 1, chats(1, 0, top_p=0.9, top_k=0)),
    Workload("Logprobs, top 5", 1, chats(1, 0, logprobs=True, top_logprobs=5)),
]
BRIEF = [
    Workload("One chat, 64 out", 1, chats(1, 0, 64)),
    Workload("4 chats, 150 in and 32 out", 4, chats(4, 150, 32)),
]
FOUR_BIT = [
    Workload("One chat, 96 out", 1, chats(1, 0, 96), 1.25),
    Workload("8 chats, 48 out", 8, chats(8, 0, 48), 2.5),
    Workload("A prompt of 500 tokens, 4 out", 1, chats(1, 500, 4), 2),
]
SUITES = {"4-bit": FOUR_BIT, "targets": TARGETS, "wide": WIDE, "brief": BRIEF}
