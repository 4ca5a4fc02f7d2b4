"""Characters that take several tokens."""

import re

from lastword.check.probes.probe import Probes, Rule, piece_of, require_cut, tokens_of
from lastword.check.replies import Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Skip, require, same

PROBES = Probes()
_RARE = "🦜 🦩 🪼"
_WIDE = "[\u0800-\ud7ff\ue000-\ufffc\U00010000-\U0010ffff]"


def _prompt(subject: Subject) -> str:
    chat = "chat" in subject.api.offers
    return f"Repeat this exactly, and say nothing else: {_RARE}" if chat else " ".join([_RARE] * 4)


async def _uncut(subject: Subject) -> Reply:
    reply = await subject.ask(_prompt(subject))
    if not re.search(_WIDE, reply.text):
        raise Skip("the model wrote no character of several tokens")
    return reply


@PROBES.add(Rule.CONTRACT)
async def character_streamed(subject: Subject) -> None:
    """A stream keeps a character of several tokens whole"""
    text = (await _uncut(subject)).text
    streamed = (await subject.ask(_prompt(subject), stream=True)).text
    require(not re.search("[\ud800-\udfff]", streamed), "the text", text, streamed)
    same("the text", text.rstrip("\ufffd"), streamed.rstrip("\ufffd"))


@PROBES.add(Rule.STRICT)
async def character_cut(subject: Subject) -> None:
    """A limit inside a character gives the same text, streamed or not"""
    prompt, last = _prompt(subject), None
    most = tokens_of(uncut := await _uncut(subject))
    first = max(most - 8, 1) if uncut.choice().reasoning else 1
    for limit in range(first, min(first + 12, most - 1)):
        text = (await subject.ask(prompt, limit=limit)).text
        if text.endswith("\ufffd") or (
            text == last and re.match(rf"\s*{_WIDE}", uncut.text[len(text) :])
        ):
            same("the text", text, (await subject.ask(prompt, limit=limit, stream=True)).text)
            return
        last = text
    raise Skip("no limit fell inside a character")


@PROBES.add(Rule.CONTRACT, "stop")
async def character_stop(subject: Subject) -> None:
    """A character of several tokens works as a stop"""
    start, stop = piece_of(text := (await _uncut(subject)).text, _WIDE, after=0)
    await require_cut(subject, text[:start], stop, prompt=_prompt(subject), stream=True)
