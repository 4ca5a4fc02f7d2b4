"""A stream, compared with the same reply unstreamed."""

from lastword.check.apis import Feature
from lastword.check.probes.probe import Probes, Rule
from lastword.check.probes.steps import completion_tokens, halfway_limit
from lastword.check.subject import Subject
from lastword.check.verdicts import Skip, require, require_same

PROBES = Probes()


@PROBES.add(Rule.CONTRACT)
async def stream_text(subject: Subject) -> None:
    """A stream has the text of the unstreamed reply"""
    unstreamed = await subject.ask()
    streamed = await subject.ask(stream=True)
    require_same("the text", unstreamed.text, streamed.text)


@PROBES.add(Rule.CONTRACT)
async def stream_finish(subject: Subject) -> None:
    """A cut stream has the finish of the unstreamed reply"""
    limit = halfway_limit(await subject.ask())
    unstreamed = (await subject.ask(limit=limit)).choice()
    streamed = (await subject.ask(limit=limit, stream=True)).choice()
    require_same("the finish reason", unstreamed.finish_reasons[-1:], streamed.finish_reasons[-1:])


@PROBES.add(Rule.CONTRACT)
async def stream_one_finish(subject: Subject) -> None:
    """A stream has one finish, and no text after it"""
    choice = (await subject.ask(stream=True)).choice()
    reasons = choice.finish_reasons
    require(len(reasons) == 1, "the finish reasons", "exactly one", reasons)
    require(not choice.has_text_after_finish, "what follows the finish", "no text", "more text")


@PROBES.add(Rule.CONTRACT)
async def stream_closed(subject: Subject) -> None:
    """A stream ends with its API's last event"""
    reply = await subject.ask(stream=True)
    require(reply.has_last_event, "the last event", "sent", "missing")


@PROBES.add(Rule.CONTRACT)
async def stream_usage(subject: Subject) -> None:
    """A stream has the counts of the unstreamed reply"""
    unstreamed = await subject.ask()
    streamed = await subject.ask(stream=True)
    if unstreamed.text != streamed.text:
        raise Skip("the two replies differ")
    expected = (unstreamed.prompt_tokens, completion_tokens(unstreamed))
    actual = (streamed.prompt_tokens, completion_tokens(streamed))
    require_same("the input and output counts", expected, actual)


@PROBES.add(Rule.CONTRACT, Feature.CHOICES)
async def choices_finish(subject: Subject) -> None:
    """Each of two streamed choices has its own finish"""
    limit = halfway_limit(await subject.ask())
    unstreamed = await subject.ask(limit=limit, n=2)
    if len(unstreamed.choices) < 2:
        raise Skip("the server gives one choice only")
    reply = await subject.ask(limit=limit, n=2, stream=True)
    counts = {index: len(choice.finish_reasons) for index, choice in reply.choices.items()}
    require(counts == {0: 1, 1: 1}, "the finishes of each choice", {0: 1, 1: 1}, counts)
