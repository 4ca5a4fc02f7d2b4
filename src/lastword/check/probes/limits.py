"""The token limit, and the token counts."""

from lastword.check.apis import Feature
from lastword.check.probes.probe import Probes, Rule
from lastword.check.probes.steps import completion_tokens, halfway_limit, require_finish
from lastword.check.replies import Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Skip, require, require_same

PROBES = Probes()


async def _cut_halfway(subject: Subject) -> tuple[Reply, int]:
    """The reply under a limit of half the baseline's length, and that limit."""
    limit = halfway_limit(await subject.ask())
    return await subject.ask(limit=limit), limit


@PROBES.add(Rule.CONTRACT)
async def limit_reported(subject: Subject) -> None:
    """A reply that the limit cut says so"""
    baseline = await subject.ask()
    cut, limit = await _cut_halfway(subject)
    used_the_limit = (cut.completion_tokens or limit) == limit
    is_shorter_prefix = baseline.text[:-1].startswith(cut.text)
    if not (used_the_limit or is_shorter_prefix):
        raise Skip("the limit did not cut this reply")
    require_finish(subject, cut.choice(), Finish.LIMIT)


@PROBES.add(Rule.CONTRACT)
async def limit_respected(subject: Subject) -> None:
    """No more tokens come than the limit"""
    cut, limit = await _cut_halfway(subject)
    count = completion_tokens(cut)
    require(count <= limit, "the count of tokens", f"at most {limit}", count)


@PROBES.add(Rule.CONTRACT, Feature.MAX_COMPLETION_TOKENS)
async def limit_newer_name(subject: Subject) -> None:
    """`max_completion_tokens` is a limit too"""
    baseline = await subject.ask()
    # A server that ignores the field has no limit at all, so only the model's own end would keep
    # the reply within the budget.
    if completion_tokens(baseline) >= subject.limit:
        raise Skip("the model did not end by itself")
    limit = halfway_limit(baseline)
    count = completion_tokens(await subject.ask(limit=limit, limit_field="max_completion_tokens"))
    require(count <= limit, "the count of tokens", f"at most {limit}", count)


@PROBES.add(Rule.CONTRACT)
async def limit_of_one(subject: Subject) -> None:
    """A stream of one token still gets its finish"""
    halfway_limit(await subject.ask())  # Skips a model that ends at once.
    reply = await subject.ask(limit=1, stream=True)
    require_finish(subject, reply.choice(), Finish.LIMIT)


@PROBES.add(Rule.STRICT)
async def limit_only_cuts(subject: Subject) -> None:
    """A cut reply is the start of the uncut one"""
    baseline = await subject.ask()
    cut, _ = await _cut_halfway(subject)
    # A limit inside a character leaves a replacement character, which the baseline lacks.
    text = cut.text.rstrip("\ufffd")
    require_same("the text", baseline.text[: len(text)], text)


@PROBES.add(Rule.CONTRACT)
async def natural_end(subject: Subject) -> None:
    """A reply that ends by itself is not called cut"""
    baseline = await subject.ask()
    if completion_tokens(baseline) >= subject.limit:
        raise Skip("the model did not end by itself")
    require_finish(subject, baseline.choice(), Finish.STOP)


@PROBES.add(Rule.STRICT)
async def end_on_last_token(subject: Subject) -> None:
    """An end on the last allowed token is no cut"""
    baseline = await subject.ask()
    count = completion_tokens(baseline)
    if baseline.choice().finish is not Finish.STOP or count < 2:
        raise Skip("the model did not end by itself")
    one_short = await subject.ask(limit=count - 1)
    if one_short.text != baseline.text:
        raise Skip("the server does not count the end token")
    exact = await subject.ask(limit=count)
    require_same("the text", baseline.text, exact.text)
    require_finish(subject, exact.choice(), Finish.STOP)


@PROBES.add(Rule.CONTRACT)
async def usage_adds_up(subject: Subject) -> None:
    """Both counts are there, and their total is right"""
    reply = await subject.ask()
    counts = (reply.prompt_tokens or 0, completion_tokens(reply))
    require(min(counts) > 0, "the input and output counts", "both above 0", counts)
    if reply.total_tokens is not None:
        require(reply.total_tokens == sum(counts), "the total", sum(counts), reply.total_tokens)


@PROBES.add(Rule.STRICT)
async def usage_at_limit(subject: Subject) -> None:
    """A cut reply counts every token that it was allowed"""
    cut, limit = await _cut_halfway(subject)
    if cut.choice().finish is not Finish.LIMIT:
        raise Skip("the reply was not reported as cut")
    count = completion_tokens(cut)
    require(count >= limit, "the count of tokens", limit, count)
