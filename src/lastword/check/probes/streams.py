"""A stream beside the same reply unstreamed."""

from lastword.check.probes.probe import Probes, Rule, half_of, tokens_of
from lastword.check.subject import Subject
from lastword.check.verdicts import Skip, require, same

PROBES = Probes()


@PROBES.add(Rule.CONTRACT)
async def stream_text(subject: Subject) -> None:
    """A stream has the text of the unstreamed reply"""
    same("the text", (await subject.ask()).text, (await subject.ask(stream=True)).text)


@PROBES.add(Rule.CONTRACT)
async def stream_finish(subject: Subject) -> None:
    """A cut stream has the finish of the unstreamed reply"""
    limit = half_of(await subject.ask())
    whole, streamed = [(await subject.ask(limit=limit, stream=s)).choice() for s in (False, True)]
    same("the finish reason", whole.reasons[-1:], streamed.reasons[-1:])


@PROBES.add(Rule.CONTRACT)
async def stream_one_finish(subject: Subject) -> None:
    """A stream has one finish, and no text after it"""
    choice = (await subject.ask(stream=True)).choice()
    require(len(choice.reasons) == 1, "the finish reasons", "exactly one", choice.reasons)
    require(not choice.late, "what follows the finish", "no text", "more text")


@PROBES.add(Rule.CONTRACT)
async def stream_closed(subject: Subject) -> None:
    """A stream ends with its API's last event"""
    require((await subject.ask(stream=True)).closed, "the last event", "sent", "missing")


@PROBES.add(Rule.CONTRACT)
async def stream_usage(subject: Subject) -> None:
    """A stream has the counts of the unstreamed reply"""
    whole, streamed = await subject.ask(), await subject.ask(stream=True)
    if whole.text != streamed.text:
        raise Skip("the two replies differ")
    counts = [(each.prompt_tokens, tokens_of(each)) for each in (whole, streamed)]
    same("the input and output counts", *counts)


@PROBES.add(Rule.CONTRACT, "n")
async def choices_finish(subject: Subject) -> None:
    """Each of two streamed choices has its own finish"""
    limit = half_of(await subject.ask())
    if len((await subject.ask(limit=limit, n=2)).choices) < 2:
        raise Skip("the server gives one choice only")
    reply = await subject.ask(limit=limit, n=2, stream=True)
    counts = {index: len(choice.reasons) for index, choice in reply.choices.items()}
    require(counts == {0: 1, 1: 1}, "the finishes of each choice", {0: 1, 1: 1}, counts)
