"""For any cutting and any order of detector replies, the same reply, and nothing flagged in it."""

import asyncio
import json
import random
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Detection,
    End,
    Ending,
    Reasoning,
    Text,
    Usage,
)
from lastword.core.fold import Fold
from lastword.guard.catalog import Catalog
from lastword.guard.detector import Detector
from lastword.guard.guard import Guard
from lastword.protocols import chat
from lastword.protocols.detections import with_detectors
from lastword.settings import Policy
from tests.support.detectors import Replay, spans
from tests.support.serving import HI
from tests.support.turns import cut

CARD = "4111111111111111"
FLAGGED = {
    "words": "mango",
    "pii": CARD,
    "regex": "K-12",
    "sentence": "kiwi",
    "short": "plum",
    "whole": "lime",
}
TEXTS = st.lists(
    st.sampled_from([*FLAGGED.values(), "a", "é🌵", "end.", "\n", '"', "kiwi mango"]), max_size=6
)
TEXTS = TEXTS.map(lambda words: "".join(f" {word} " for word in words))
ACTIONS = st.dictionaries(
    st.sampled_from(list(FLAGGED)),
    st.sampled_from(["report", "redact", "redact", "block"]),
    min_size=1,
)
BASE = Catalog(
    {
        "words": {"kind": "words", "words": ["mango"]},
        "regex": {"kind": "regex", "pattern": r"K-\d\d"},
    }
)


def guarded(events, actions, rng):
    def slow(pattern):
        async def judge(texts, _):
            for _ in range(rng.randrange(12)):
                await asyncio.sleep(0)
            return [
                [
                    Detection("x", "y", 1, s["start"], s["end"], s["text"])
                    for s in spans(text, pattern)
                ]
                for text in texts
            ]

        return judge

    base = Detector(id="", action="report", threshold=0.5, chunker="sentence")
    BASE.detectors["sentence"] = replace(base, id="sentence", judge=slow("kiwi( m)?"))
    BASE.detectors["short"] = replace(base, id="short", judge=slow("plum"), max_chunk=24)
    BASE.detectors["whole"] = replace(base, id="whole", judge=slow("lime"), chunker="whole")
    asked = {name: {"action": action} for name, action in actions.items()}
    request = with_detectors(chat.read({"messages": HI, "detectors": {"output": asked}}))
    batches = [*([event] for event in events), [End(0, Ending(Cause.END_OF_TURN)), Usage(1, 1)]]

    async def run():
        fold, writer, wire = Fold(1), chat.Writer(request), b""
        async for batch in Guard(request, chat.CODEC, Replay(batches), BASE, Policy()).generate():
            fold.add(batch)
            wire += writer.write(batch)
        return fold.result(), wire.decode()

    return asyncio.run(run())


@settings(max_examples=1200)
@given(TEXTS, TEXTS, TEXTS, TEXTS, ACTIONS, st.integers(0, 999))
def test_streamed_equals_whole_and_nothing_hidden_is_on_the_wire(
    reasoning, before, value, after, actions, seed
):
    arguments = json.dumps({"k": [value, int(CARD)] if seed % 2 else value}).replace(
        "mango", "\\u006dango"
    )
    whole = [
        Reasoning(0, reasoning),
        Text(0, before),
        CallStart(0, 0, "id", "f"),
        CallArguments(0, 0, arguments),
        Text(0, after),
    ]
    rng = random.Random(seed)
    pieces = []
    for event in whole:
        texts = (
            cut(event.text, rng.sample(range(400), rng.randrange(20)))
            if hasattr(event, "text")
            else None
        )
        pieces += (
            [event] if texts is None else [replace_text(event, text) for text in texts if text]
        )

    def gist(result):
        found = sorted(
            (d.field or "", d.start, d.detector_id, d.end, d.text) for d in result.detections
        )
        order = [type(event) for event in result.events if hasattr(event, "text")]
        order = [
            kind for kind, last in zip(order, [None, *order], strict=False) if kind is not last
        ]
        return result.reasoning, result.text, result.tool_calls, result.ending.cause, found, order

    result, wire = guarded(pieces, actions, rng)
    assert gist(result) == gist(
        guarded([e for e in whole if getattr(e, "text", 1)], actions, rng)[0]
    )
    shown = (
        wire
        + result.reasoning
        + result.text
        + "".join(call.arguments for call in result.tool_calls)
    )
    everything = reasoning + before + after + json.dumps(json.loads(arguments))
    for name, action in actions.items():
        assert action == "report" or FLAGGED[name] not in shown.replace("\\u006d", "m")
    blocks = any(
        action == "block" and FLAGGED[name] in everything for name, action in actions.items()
    )
    assert (result.ending.cause is Cause.GUARDRAIL) == blocks
    if not blocks:
        assert result.tool_calls[0].parsed() is not None
    if set(actions.values()) == {"report"}:
        assert (result.reasoning, result.text, result.tool_calls[0].arguments) == (
            reasoning,
            before + after,
            arguments,
        )


def replace_text(event, text):
    import msgspec

    return msgspec.structs.replace(event, text=text)
