"""Stop sequences."""

from lastword.check.probes.probe import (
    WORD,
    Probes,
    Rule,
    half_of,
    piece_of,
    require_cut,
    require_finish,
    tokens_of,
)
from lastword.check.replies import Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Refused, Skip, require, same

PROBES = Probes()
_SPAN = r"(?<= )\w\S* \S+ \w\w"
_NEVER = "§§"


async def _piece(subject: Subject, pattern: str = WORD) -> tuple[str, str]:
    """The uncut text before a piece of it, and that piece."""
    text = (await subject.ask()).text
    start, piece = piece_of(text, pattern)
    return text[:start], piece


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_cuts(subject: Subject) -> None:
    """The text ends where a stop starts"""
    await require_cut(subject, *await _piece(subject))


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_reported(subject: Subject) -> None:
    """A stop gives the API's finish reason for one"""
    reasons = (await _stopped(subject)).choice().reasons
    wanted = subject.api.stop_reason
    require(reasons == [wanted], "the finish reason", wanted, ", ".join(reasons))


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_named(subject: Subject) -> None:
    """Where the match is reported, it is the right one"""
    choice = (await _stopped(subject)).choice()
    if not choice.names_stop:
        raise Skip("the server has no field for the match")
    stop = subject.asked[-1].stop[0]
    require(choice.matched == stop, "the match", stop, choice.matched)


async def _stopped(subject: Subject) -> Reply:
    before, stop = await _piece(subject)
    reply = await subject.ask(stop=(stop,))
    if reply.text.removesuffix(stop).rstrip() != before.rstrip():
        raise Skip("the stop did not end this reply")
    return reply


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_inside_token(subject: Subject) -> None:
    """A stop can start and end inside a word"""
    await require_cut(subject, *await _piece(subject, r"(?<=\w\w)\w\w(?=\w)"))


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_across_tokens(subject: Subject) -> None:
    """A stop can span several words"""
    await require_cut(subject, *await _piece(subject, _SPAN))


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_in_stream(subject: Subject) -> None:
    """No part of a stop leaks into a stream"""
    await require_cut(subject, *await _piece(subject, _SPAN), stream=True)


@PROBES.add(Rule.STRICT, "stop")
async def stop_keeps_space(subject: Subject) -> None:
    """The space before a stop is kept"""
    before, _ = await _piece(subject)
    same("the text", before, (await _stopped(subject)).text[: len(before)])


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_at_start(subject: Subject) -> None:
    """A stream that is stopped at once still gets its finish"""
    start, stop = piece_of(text := (await subject.ask()).text, r"\S\S", after=0)
    reply = await require_cut(subject, text[:start], stop, stream=True)
    require_finish(subject, reply.choice(), Finish.STOP)


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_earliest(subject: Subject) -> None:
    """The first stop in the text wins, not the first in the list"""
    before, first = await _piece(subject)
    _, later = piece_of((await subject.ask()).text, WORD, len(before) + len(first))
    await require_cut(subject, before, later, first)


@PROBES.add(Rule.STRICT, "stop")
async def stop_overlap(subject: Subject) -> None:
    """Of two stops that overlap, the one that starts first wins"""
    text = (await subject.ask()).text
    start, outer = piece_of(text, r"(?<= )\w\S* \w\S+ \w\w")
    _, inner = piece_of(text, r"\w\w", start + 1)
    await require_cut(subject, text[:start], inner, outer)


@PROBES.add(Rule.STRICT, "stop")
async def stop_many(subject: Subject) -> None:
    """A long list of stops is enforced in full, or refused"""
    before, stop = await _piece(subject)
    try:
        await require_cut(subject, before, *(f"{_NEVER}{n}" for n in range(7)), stop)
    except Refused as refusal:
        if refusal.status not in (400, 422):
            raise


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_near_miss(subject: Subject) -> None:
    """Text that only begins like a stop is delivered"""
    text, (_, word) = (await subject.ask()).text, await _piece(subject)
    same("the text", text, (await subject.ask(stop=(word + _NEVER,), stream=True)).text)


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_held_at_end(subject: Subject) -> None:
    """Text held back for a stop is released at the end"""
    await _releases(subject, subject.limit)


@PROBES.add(Rule.CONTRACT, "stop")
async def stop_held_at_limit(subject: Subject) -> None:
    """Text held back for a stop is released at the limit"""
    await _releases(subject, half_of(await subject.ask()))


async def _releases(subject: Subject, limit: int) -> None:
    if not (text := (await subject.ask(limit=limit)).text):
        raise Skip("the reply has no text")
    reply = await subject.ask(limit=limit, stop=(text[-3:] + _NEVER,), stream=True)
    same("the text", text, reply.text)


@PROBES.add(Rule.STRICT, "stop")
async def stop_on_last_token(subject: Subject) -> None:
    """A stop on the last allowed token is no cut"""
    limit = half_of(await subject.ask())
    start, stop = piece_of(text := (await subject.ask(limit=limit)).text, r"\S.{4,9}\Z")
    reply = await require_cut(subject, text[:start], stop, limit=limit)
    require_finish(subject, reply.choice(), Finish.STOP)


@PROBES.add(Rule.STRICT, "stop")
async def usage_at_stop(subject: Subject) -> None:
    """Tokens after a stop are not counted"""
    whole, count = tokens_of(await subject.ask()), tokens_of(await _stopped(subject))
    if count >= whole:
        same("the count of tokens", f"fewer than {whole}", count)


@PROBES.add(Rule.CONTRACT, "n")
async def choices_stop(subject: Subject) -> None:
    """A stop applies to every choice"""
    if len((await require_cut(subject, *await _piece(subject), n=2)).choices) < 2:
        raise Skip("the server gives one choice only")
