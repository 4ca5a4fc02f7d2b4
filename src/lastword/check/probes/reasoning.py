"""Reasoning and schemas. A small limit ends these replies early, which keeps them cheap."""

import json
from typing import Any

from lastword.check.probes.probe import WORD, Probes, Rule, half_of, piece_of, require_finish
from lastword.check.replies import SCHEMA, Choice, Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Skip, require, same

PROBES = Probes()
_RIDDLE = "In which town and country is the longest river's mouth? Think it through first."
_PLACE = "Which town is the capital of Norway? Give the town and the country."
_LIMIT = 24


async def _thinking(subject: Subject, **options: Any) -> tuple[Choice, Choice]:
    """The model's reasoning, and that for a request with more options."""
    free = await subject.thought(_RIDDLE, _LIMIT)
    other = await subject.ask(_RIDDLE, limit=_LIMIT, thinking=True, **options)
    return free.choice(), other.choice()


@PROBES.add(Rule.CONTRACT, "chat")
async def reasoning_cut(subject: Subject) -> None:
    """A limit inside the reasoning is reported as a cut"""
    choice, _ = await _thinking(subject)
    if choice.text and choice.text.strip() != choice.reasoning.strip():
        raise Skip("the model finished reasoning within the limit")
    require_finish(subject, choice, Finish.LIMIT)
    require(not choice.text, "the answer", "", choice.text)


@PROBES.add(Rule.STRICT, "chat")
async def reasoning_streamed(subject: Subject) -> None:
    """A stream splits reasoning from answer as the unstreamed reply does"""
    pair = await _thinking(subject, stream=True)
    same("the reasoning and the answer", *((each.reasoning, each.text) for each in pair))


@PROBES.add(Rule.STRICT, "chat", "stop")
async def reasoning_not_stopped(subject: Subject) -> None:
    """A stop does not fire inside the reasoning"""
    free, _ = await _thinking(subject)
    _, stop = piece_of(free.reasoning, WORD)
    same("the reasoning", *(each.reasoning for each in await _thinking(subject, stop=(stop,))))


@PROBES.add(Rule.STRICT, "chat")
async def reasoning_not_bound(subject: Subject) -> None:
    """A schema leaves the model free to reason first"""
    _, bound = await _thinking(subject, schema=True)
    if bound.reasoning.lstrip()[:1] in ("", "{"):
        same("the reasoning", "free text", bound.reasoning)


def parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _fits(text: str) -> bool:
    value = parsed(text)
    return isinstance(value, dict) and value.keys() == {*SCHEMA["required"]}


async def _answer(subject: Subject) -> Reply:
    if not _fits((reply := await subject.try_extension(_PLACE, schema=True)).text):
        raise Skip("no answer came that fits the schema")
    return reply


@PROBES.add(Rule.STRICT, "chat")
async def schema_followed(subject: Subject) -> None:
    """A schema is enforced, or refused"""
    reply = await subject.try_extension(_PLACE, schema=True)
    if reply.choice().finish is Finish.LIMIT and reply.text.lstrip()[:1] in ("", "{"):
        raise Skip("the answer did not fit the limit")
    require(_fits(reply.text), "the answer", "JSON with a town and a country", reply.text)


@PROBES.add(Rule.CONTRACT, "chat")
async def schema_cut(subject: Subject) -> None:
    """JSON that the limit cut is reported as cut"""
    limit = half_of(await _answer(subject))
    require_finish(
        subject, (await subject.ask(_PLACE, schema=True, limit=limit)).choice(), Finish.LIMIT
    )


@PROBES.add(Rule.STRICT, "chat", "stop")
async def schema_not_stopped(subject: Subject) -> None:
    """A stop does not break JSON under a schema"""
    text = (await _answer(subject)).text
    same("the answer", text, (await subject.ask(_PLACE, schema=True, stop=("country",))).text)
