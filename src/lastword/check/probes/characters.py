"""Characters that take several tokens."""

import re

from lastword.check.apis import Feature
from lastword.check.probes.probe import Probes, Rule
from lastword.check.probes.steps import (
    completion_tokens,
    find_stop,
    require_stopped,
)
from lastword.check.replies import Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Skip, require, require_same

PROBES = Probes()
_RARE_EMOJI = "🦜 🦩 🪼"
_MULTIBYTE = "[\u0800-\ud7ff\ue000-\ufffc\U00010000-\U0010ffff]"
"""A character of three or four bytes in UTF-8, other than the replacement character."""
_LONE_SURROGATE = "[\ud800-\udfff]"
_REPLACEMENT = "\ufffd"
_MAX_LIMITS_TRIED = 12


def _prompt(subject: Subject) -> str:
    if Feature.CHAT in subject.api.features:
        return f"Repeat this exactly, and say nothing else: {_RARE_EMOJI}"
    return " ".join([_RARE_EMOJI] * 4)


async def _emoji_reply(subject: Subject) -> Reply:
    reply = await subject.ask(_prompt(subject))
    if not re.search(_MULTIBYTE, reply.text):
        raise Skip("the model wrote no character of several tokens")
    return reply


@PROBES.add(Rule.CONTRACT)
async def character_streamed(subject: Subject) -> None:
    """A stream keeps a character of several tokens whole"""
    unstreamed = (await _emoji_reply(subject)).text
    streamed = (await subject.ask(_prompt(subject), stream=True)).text
    require(not re.search(_LONE_SURROGATE, streamed), "the text", unstreamed, streamed)
    # The limit may have cut the last character, which is a matter for the next probe.
    require_same("the text", unstreamed.rstrip(_REPLACEMENT), streamed.rstrip(_REPLACEMENT))


@PROBES.add(Rule.STRICT)
async def character_cut(subject: Subject) -> None:
    """A limit inside a character gives the same text, streamed or not"""
    prompt = _prompt(subject)
    uncut = await _emoji_reply(subject)
    count = completion_tokens(uncut)
    # After reasoning, the characters are among the last tokens instead of the first.
    first_limit = max(count - 8, 1) if uncut.choice().reasoning else 1
    previous_text = None
    for limit in range(first_limit, min(first_limit + _MAX_LIMITS_TRIED, count - 1)):
        text = (await subject.ask(prompt, limit=limit)).text
        # A server either replaces a partial character or drops it, and then a token adds no text.
        was_replaced = text.endswith(_REPLACEMENT)
        multibyte_is_next = re.match(rf"\s*{_MULTIBYTE}", uncut.text[len(text) :])
        was_dropped = text == previous_text and multibyte_is_next
        if was_replaced or was_dropped:
            streamed = await subject.ask(prompt, limit=limit, stream=True)
            require_same("the text", text, streamed.text)
            return
        previous_text = text
    raise Skip("no limit fell inside a character")


@PROBES.add(Rule.CONTRACT, Feature.STOPS)
async def character_stop(subject: Subject) -> None:
    """A character of several tokens works as a stop"""
    text = (await _emoji_reply(subject)).text
    start, stop = find_stop(text, _MULTIBYTE, after=0)
    await require_stopped(subject, text[:start], stop, prompt=_prompt(subject), stream=True)
