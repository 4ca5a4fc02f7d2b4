"""Reasoning. A small limit ends these replies before their answer, which keeps them cheap."""

from lastword.check.apis import Feature
from lastword.check.probes.probe import Probes, Rule
from lastword.check.probes.steps import WORD, find_stop, is_blank_or_json, require_finish
from lastword.check.replies import Choice, Finish, Schema
from lastword.check.subject import Subject
from lastword.check.verdicts import Mismatch, Skip, require, require_same

PROBES = Probes()
_QUESTION = "In which town and country is the longest river's mouth? Think it through first."
_LIMIT = 24


async def _reasoned(subject: Subject) -> Choice:
    """A choice that begins with reasoning."""
    return (await subject.ask_with_reasoning(_QUESTION, _LIMIT)).choice()


@PROBES.add(Rule.CONTRACT, Feature.CHAT)
async def reasoning_cut(subject: Subject) -> None:
    """A limit inside the reasoning is reported as a cut"""
    choice = await _reasoned(subject)
    # Text that only repeats the reasoning is a leak, and not an answer.
    has_answer = choice.text and choice.text.strip() != choice.reasoning.strip()
    if has_answer:
        raise Skip("the model finished reasoning within the limit")
    require_finish(subject, choice, Finish.LIMIT)
    require(not choice.text, "the answer", "", choice.text)


@PROBES.add(Rule.STRICT, Feature.CHAT)
async def reasoning_streamed(subject: Subject) -> None:
    """A stream splits reasoning from answer as the unstreamed reply does"""
    unstreamed = await _reasoned(subject)
    streamed = (await subject.ask_again(stream=True)).choice()
    expected = (unstreamed.reasoning, unstreamed.text)
    require_same("the reasoning and the answer", expected, (streamed.reasoning, streamed.text))


@PROBES.add(Rule.STRICT, Feature.CHAT, Feature.STOPS)
async def reasoning_not_stopped(subject: Subject) -> None:
    """A stop does not fire inside the reasoning"""
    without_stop = await _reasoned(subject)
    _, stop = find_stop(without_stop.reasoning, WORD)
    with_stop = (await subject.ask_again(stop=(stop,))).choice()
    require_same("the reasoning", without_stop.reasoning, with_stop.reasoning)


@PROBES.add(Rule.STRICT, Feature.CHAT)
async def reasoning_not_bound(subject: Subject) -> None:
    """A schema leaves the model free to reason first"""
    await _reasoned(subject)
    reasoning = (await subject.ask_again(schema=Schema.PLACE)).choice().reasoning
    if is_blank_or_json(reasoning):
        raise Mismatch("the reasoning", "free text", reasoning)
