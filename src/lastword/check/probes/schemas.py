"""Structured output: answers under a JSON schema."""

import re
from typing import Any, NamedTuple

from lastword.check.apis import Feature
from lastword.check.endpoint import BUDGET_SPENT
from lastword.check.probes.probe import Probes, Rule
from lastword.check.probes.steps import halfway_limit, is_blank_or_json, parse_json, require_finish
from lastword.check.replies import Finish, Reply, Schema
from lastword.check.subject import Subject
from lastword.check.verdicts import Mismatch, Skip, require, require_same

PROBES = Probes()
_QUESTION = "Which town is the capital of Norway? Give the town and the country."


class _Sample(NamedTuple):
    """Valid JSON for the model to copy, with a spelling that some grammars do not allow."""

    schema: Schema
    instruction: str
    text: str
    spelling: str
    corruption: str
    """A pattern for what is left when a grammar masks the spelling's next character."""


_SAMPLES = (
    # A grammar that has `\u` escapes only for control characters forces one, as in `Krak\u00027`.
    # Models tend to write a well-known name without its escapes, so this one is mostly escapes.
    _Sample(
        Schema.PLACE,
        instruction=r"Repeat this JSON exactly, keeping its \u escapes, and say nothing else:",
        text=r'{"town": "\u0141\u00f3d\u017a", "country": "Poland"}',
        spelling=r"\u0",
        corruption=r"\\u00[01]|\\[bfnrt]",
    ),
    # A grammar that has no exponents for a bounded number keeps the 3 alone, as in `3.0`.
    _Sample(
        Schema.RATE,
        instruction="Repeat this JSON exactly, and say nothing else:",
        text='{"rate": 3e-5}',
        spelling="3e-5",
        corruption=r":\s*3(?![\d.]*[eE])",
    ),
)


def _fits_schema(text: str) -> bool:
    value = parse_json(text)
    return isinstance(value, dict) and value.keys() == set(Schema.PLACE.value["required"])


async def _structured_reply(subject: Subject) -> Reply:
    reply = await subject.ask_if_supported(_QUESTION, schema=Schema.PLACE)
    if not _fits_schema(reply.text):
        raise Skip("no answer came that fits the schema")
    return reply


@PROBES.add(Rule.STRICT, Feature.CHAT)
async def schema_followed(subject: Subject) -> None:
    """A schema is enforced, or refused"""
    reply = await subject.ask_if_supported(_QUESTION, schema=Schema.PLACE)
    if reply.choice().finish is Finish.LIMIT and is_blank_or_json(reply.text):
        raise Skip("the answer did not fit the limit")
    require(_fits_schema(reply.text), "the answer", "JSON with a town and a country", reply.text)


@PROBES.add(Rule.CONTRACT, Feature.CHAT)
async def schema_cut(subject: Subject) -> None:
    """JSON that the limit cut is reported as cut"""
    limit = halfway_limit(await _structured_reply(subject))
    cut = await subject.ask(_QUESTION, schema=Schema.PLACE, limit=limit)
    require_finish(subject, cut.choice(), Finish.LIMIT)


@PROBES.add(Rule.STRICT, Feature.CHAT, Feature.STOPS)
async def schema_not_stopped(subject: Subject) -> None:
    """A stop does not break JSON under a schema"""
    without_stop = await _structured_reply(subject)
    with_stop = await subject.ask(_QUESTION, schema=Schema.PLACE, stop=("country",))
    require_same("the answer", without_stop.text, with_stop.text)


@PROBES.add(Rule.STRICT, Feature.CHAT)
async def schema_keeps_values(subject: Subject) -> None:
    """A schema does not corrupt an escape or an exponent"""
    # Each sample has its own requests, so a server that refuses bounds is still judged on escapes.
    skips = []
    for sample in _SAMPLES:
        try:
            await _require_sample_kept(subject, sample)
        except Skip as skip:
            if str(skip) == BUDGET_SPENT:
                raise
            skips.append(skip)
    if len(skips) == len(_SAMPLES):
        raise skips[0]


async def _require_sample_kept(subject: Subject, sample: _Sample) -> None:
    """Blame the grammar only for its typical damage, to a value that is copied right without it.

    Any other difference could be the model's, since some servers add the schema to the prompt.
    """
    prompt = f"{sample.instruction} {sample.text}"
    value = parse_json(sample.text)
    unconstrained = (await subject.ask(prompt)).text
    if _object_in(unconstrained) != value:
        raise Skip("the model did not copy the JSON, even without a schema")
    constrained = (await subject.ask_if_supported(prompt, schema=sample.schema)).text
    if _object_in(constrained) != value:
        if re.search(sample.corruption, constrained):
            raise Mismatch("the answer", sample.text, constrained)
        raise Skip("the answer changed under the schema, in a way that could be the model's doing")
    if sample.spelling not in unconstrained and sample.spelling not in constrained:
        raise Skip("the model wrote no escape or exponent")


def _object_in(text: str) -> Any:
    """The JSON object in a reply, which may have a code fence or words around it."""
    match = re.search(r"\{.*\}", text, re.DOTALL)
    return parse_json(match[0]) if match else None
