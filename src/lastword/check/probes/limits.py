"""The token limit, and the counts."""

from lastword.check.probes.probe import Probes, Rule, half_of, require_finish, tokens_of
from lastword.check.replies import Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Skip, require, same

PROBES = Probes()


async def _cut(subject: Subject) -> tuple[Reply, Reply, int]:
    limit = half_of(uncut := await subject.ask())
    return uncut, await subject.ask(limit=limit), limit


@PROBES.add(Rule.CONTRACT)
async def limit_reported(subject: Subject) -> None:
    """A reply that the limit cut says so"""
    uncut, cut, limit = await _cut(subject)
    if (cut.tokens or limit) != limit and not uncut.text[:-1].startswith(cut.text):
        raise Skip("the limit did not cut this reply")
    require_finish(subject, cut.choice(), Finish.LIMIT)


@PROBES.add(Rule.CONTRACT)
async def limit_respected(subject: Subject) -> None:
    """No more tokens come than the limit"""
    _, cut, limit = await _cut(subject)
    require(tokens_of(cut) <= limit, "the count of tokens", f"at most {limit}", cut.tokens)


@PROBES.add(Rule.CONTRACT)
async def limit_of_one(subject: Subject) -> None:
    """A stream of one token still gets its finish"""
    require_finish(subject, (await subject.ask(limit=1, stream=True)).choice(), Finish.LIMIT)


@PROBES.add(Rule.STRICT)
async def limit_only_cuts(subject: Subject) -> None:
    """A cut reply is the start of the uncut one"""
    uncut, cut, _ = await _cut(subject)
    text = cut.text.rstrip("\ufffd")
    same("the text", uncut.text[: len(text)], text)


@PROBES.add(Rule.CONTRACT)
async def natural_end(subject: Subject) -> None:
    """A reply that ends by itself is not called cut"""
    if tokens_of(uncut := await subject.ask()) >= subject.limit:
        raise Skip("the model did not end by itself")
    require_finish(subject, uncut.choice(), Finish.STOP)


@PROBES.add(Rule.STRICT)
async def end_on_last_token(subject: Subject) -> None:
    """An end on the last allowed token is no cut"""
    count = tokens_of(uncut := await subject.ask())
    if uncut.choice().finish is not Finish.STOP or count < 2:
        raise Skip("the model did not end by itself")
    if (await subject.ask(limit=count - 1)).text != uncut.text:
        raise Skip("the server does not count the end token")
    same("the text", uncut.text, (exact := await subject.ask(limit=count)).text)
    require_finish(subject, exact.choice(), Finish.STOP)


@PROBES.add(Rule.CONTRACT)
async def usage_adds_up(subject: Subject) -> None:
    """Both counts are there, and their total is right"""
    reply = await subject.ask()
    counts = reply.prompt_tokens or 0, tokens_of(reply)
    require(min(counts) > 0, "the input and output counts", "both above 0", counts)
    require(reply.total_tokens in (None, sum(counts)), "the total", sum(counts), reply.total_tokens)


@PROBES.add(Rule.STRICT)
async def usage_at_limit(subject: Subject) -> None:
    """A cut reply counts every token that it was allowed"""
    _, cut, limit = await _cut(subject)
    if cut.choice().finish is not Finish.LIMIT:
        raise Skip("the reply was not reported as cut")
    require(tokens_of(cut) >= limit, "the count of tokens", limit, cut.tokens)
