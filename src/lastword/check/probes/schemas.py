"""Structured output: answers under a JSON schema."""

from lastword.check.apis import Feature
from lastword.check.probes.probe import Probes, Rule
from lastword.check.probes.steps import halfway_limit, is_blank_or_json, parse_json, require_finish
from lastword.check.replies import SCHEMA, Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Skip, require, require_same

PROBES = Probes()
_QUESTION = "Which town is the capital of Norway? Give the town and the country."


def _fits_schema(text: str) -> bool:
    value = parse_json(text)
    return isinstance(value, dict) and value.keys() == set(SCHEMA["required"])


async def _structured_reply(subject: Subject) -> Reply:
    reply = await subject.ask_if_supported(_QUESTION, schema=True)
    if not _fits_schema(reply.text):
        raise Skip("no answer came that fits the schema")
    return reply


@PROBES.add(Rule.STRICT, Feature.CHAT)
async def schema_followed(subject: Subject) -> None:
    """A schema is enforced, or refused"""
    reply = await subject.ask_if_supported(_QUESTION, schema=True)
    if reply.choice().finish is Finish.LIMIT and is_blank_or_json(reply.text):
        raise Skip("the answer did not fit the limit")
    require(_fits_schema(reply.text), "the answer", "JSON with a town and a country", reply.text)


@PROBES.add(Rule.CONTRACT, Feature.CHAT)
async def schema_cut(subject: Subject) -> None:
    """JSON that the limit cut is reported as cut"""
    limit = halfway_limit(await _structured_reply(subject))
    cut = await subject.ask(_QUESTION, schema=True, limit=limit)
    require_finish(subject, cut.choice(), Finish.LIMIT)


@PROBES.add(Rule.STRICT, Feature.CHAT, Feature.STOPS)
async def schema_not_stopped(subject: Subject) -> None:
    """A stop does not break JSON under a schema"""
    without_stop = await _structured_reply(subject)
    with_stop = await subject.ask(_QUESTION, schema=True, stop=("country",))
    require_same("the answer", without_stop.text, with_stop.text)
