"""Stop sequences. Each is taken from the baseline's text, so the model is sure to write it."""

from lastword.check.apis import Feature
from lastword.check.probes.probe import Probes, Rule
from lastword.check.probes.steps import (
    WORD,
    completion_tokens,
    find_stop,
    halfway_limit,
    require_finish,
    require_stopped,
)
from lastword.check.replies import Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Mismatch, Refused, Skip, require, require_same

PROBES = Probes()
_INSIDE_A_WORD = r"(?<=\w\w)\w\w(?=\w)"
_ACROSS_WORDS = r"(?<= )\w\S* \S+ \w\w"
"""Two words and the start of a third, which no tokenizer makes into one token."""
_NEVER_WRITTEN = "§§"
"""A stop that ends in this is never completed, though its start may have to be held back."""


async def _choose_stop(subject: Subject, pattern: str = WORD) -> tuple[str, str]:
    """Choose a stop from the baseline, and return the text before it and the stop itself."""
    text = (await subject.ask()).text
    start, stop = find_stop(text, pattern)
    return text[:start], stop


async def _stopped_reply(subject: Subject) -> Reply:
    """A reply that a stop has ended, for the probes of what is reported about it."""
    before, stop = await _choose_stop(subject)
    reply = await subject.ask(stop=(stop,))
    if reply.text.removesuffix(stop).rstrip() != before.rstrip():
        raise Skip("the stop did not end this reply")
    return reply


async def _require_held_text_released(subject: Subject, limit: int) -> None:
    """Send a stop that starts with the reply's last characters, which the server must hold back."""
    text = (await subject.ask(limit=limit)).text
    if not text:
        raise Skip("the reply has no text")
    reply = await subject.ask(limit=limit, stop=(text[-3:] + _NEVER_WRITTEN,), stream=True)
    require_same("the text", text, reply.text)


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_cuts(subject: Subject) -> None:
    """The text ends where a stop starts"""
    before, stop = await _choose_stop(subject)
    await require_stopped(subject, before, stop)


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_reported(subject: Subject) -> None:
    """A stop gives the API's finish reason for one"""
    reasons = (await _stopped_reply(subject)).choice().finish_reasons
    expected = subject.api.stop_sequence_reason
    require(reasons == [expected], "the finish reason", expected, ", ".join(reasons))


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_named(subject: Subject) -> None:
    """Where the match is reported, it is the right one"""
    choice = (await _stopped_reply(subject)).choice()
    if not choice.reports_matched_stop:
        raise Skip("the server has no field for the match")
    stop = subject.requests[-1].stop[0]
    require(choice.matched_stop == stop, "the match", stop, choice.matched_stop)


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_inside_token(subject: Subject) -> None:
    """A stop can start and end inside a word"""
    before, stop = await _choose_stop(subject, _INSIDE_A_WORD)
    await require_stopped(subject, before, stop)


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_across_tokens(subject: Subject) -> None:
    """A stop can span several words"""
    before, stop = await _choose_stop(subject, _ACROSS_WORDS)
    await require_stopped(subject, before, stop)


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_in_stream(subject: Subject) -> None:
    """No part of a stop leaks into a stream"""
    before, stop = await _choose_stop(subject, _ACROSS_WORDS)
    await require_stopped(subject, before, stop, stream=True)


@PROBES.add(Rule.STRICT, Feature.STOPS)
async def stop_keeps_space(subject: Subject) -> None:
    """The space before a stop is kept"""
    before, _ = await _choose_stop(subject)
    reply = await _stopped_reply(subject)
    require_same("the text", before, reply.text[: len(before)])


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_at_start(subject: Subject) -> None:
    """A stream that is stopped at once still gets its finish"""
    text = (await subject.ask()).text
    start, stop = find_stop(text, r"\S\S", after=0)
    reply = await require_stopped(subject, text[:start], stop, stream=True)
    require_finish(subject, reply.choice(), Finish.STOP)


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_earliest(subject: Subject) -> None:
    """The first stop in the text wins, not the first in the list"""
    before, first = await _choose_stop(subject)
    text = (await subject.ask()).text
    _, later = find_stop(text, WORD, after=len(before) + len(first))
    await require_stopped(subject, before, later, first)


@PROBES.add(Rule.STRICT, Feature.STOPS)
async def stop_overlap(subject: Subject) -> None:
    """Of two stops that overlap, the one that starts first wins"""
    text = (await subject.ask()).text
    # The inner stop lies within the outer one, so it starts later and is completed sooner.
    start, outer = find_stop(text, r"(?<= )\w\S* \w\S+ \w\w")
    _, inner = find_stop(text, r"\w\w", after=start + 1)
    await require_stopped(subject, text[:start], inner, outer)


@PROBES.add(Rule.STRICT, Feature.STOPS)
async def stop_many(subject: Subject) -> None:
    """A long list of stops is enforced in full, or refused"""
    before, stop = await _choose_stop(subject)
    # The real stop comes last, where a server that keeps only the first few would drop it.
    decoys = [f"{_NEVER_WRITTEN}{number}" for number in range(7)]
    try:
        await require_stopped(subject, before, *decoys, stop)
    except Refused as refusal:
        if not refusal.is_bad_request:
            raise


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_near_miss(subject: Subject) -> None:
    """Text that only begins like a stop is delivered"""
    baseline = await subject.ask()
    _, word = await _choose_stop(subject)
    reply = await subject.ask(stop=(word + _NEVER_WRITTEN,), stream=True)
    require_same("the text", baseline.text, reply.text)


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_held_at_end(subject: Subject) -> None:
    """Text held back for a stop is released at the end"""
    await _require_held_text_released(subject, subject.limit)


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def stop_held_at_limit(subject: Subject) -> None:
    """Text held back for a stop is released at the limit"""
    await _require_held_text_released(subject, halfway_limit(await subject.ask()))


@PROBES.add(Rule.STRICT, Feature.STOPS)
async def stop_on_last_token(subject: Subject) -> None:
    """A stop on the last allowed token is no cut"""
    limit = halfway_limit(await subject.ask())
    text = (await subject.ask(limit=limit)).text
    # The stop is the end of the cut text, so the last allowed token completes it.
    start, stop = find_stop(text, r"\S.{4,9}\Z")
    reply = await require_stopped(subject, text[:start], stop, limit=limit)
    require_finish(subject, reply.choice(), Finish.STOP)


@PROBES.add(Rule.STRICT, Feature.STOPS)
async def usage_at_stop(subject: Subject) -> None:
    """Tokens after a stop are not counted"""
    baseline_count = completion_tokens(await subject.ask())
    count = completion_tokens(await _stopped_reply(subject))
    if count >= baseline_count:
        raise Mismatch("the count of tokens", f"fewer than {baseline_count}", count)


@PROBES.add(Rule.CONTRACT, Feature.CHOICES)
async def choices_stop(subject: Subject) -> None:
    """A stop applies to every choice"""
    before, stop = await _choose_stop(subject)
    reply = await require_stopped(subject, before, stop, n=2)
    if len(reply.choices) < 2:
        raise Skip("the server gives one choice only")
