"""Tool calls, whole and cut."""

from typing import Any

from lastword.check.apis import Feature
from lastword.check.probes.probe import Probes, Rule
from lastword.check.probes.steps import completion_tokens, parse_json, require_finish
from lastword.check.replies import Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Mismatch, Skip, require_same

PROBES = Probes()
_QUESTION = "What is the weather in Kristiansand, Norway?"
_EXTRA_TOKENS = 80
"""A call's markup needs more room than the baseline's limit gives."""
_TOKENS_CUT_OFF = 9
"""This is more than the tokens that close a call, so the cut falls inside the arguments."""


async def _whole_call(subject: Subject) -> Reply:
    """A reply with a finished call. The call is forced only if the model makes none by itself."""
    limit = subject.limit + _EXTRA_TOKENS
    for tool_choice in ("auto", "required"):
        reply = await subject.ask_if_supported(_QUESTION, tool_choice=tool_choice, limit=limit)
        if reply.choice().calls and reply.choice().finish is not Finish.LIMIT:
            return reply
    raise Skip("the model made no call")


def _limit_inside_arguments(whole: Reply) -> int:
    return max(completion_tokens(whole) - _TOKENS_CUT_OFF, 1)


def _calls(reply: Reply) -> list[tuple[str, Any]]:
    """Each call's name and parsed arguments. Arguments that are not JSON are None."""
    return [(call.name, parse_json(call.arguments)) for call in reply.choice().calls.values()]


@PROBES.add(Rule.CONTRACT, Feature.CHAT)
async def call_reported(subject: Subject) -> None:
    """A finished call has the finish reason for one"""
    whole = await _whole_call(subject)
    require_finish(subject, whole.choice(), Finish.CALLS)


@PROBES.add(Rule.CONTRACT, Feature.CHAT)
async def call_streamed(subject: Subject) -> None:
    """A stream has the calls of the unstreamed reply"""
    unstreamed = await _whole_call(subject)
    streamed = await subject.ask_again(stream=True)
    require_same("the calls", _calls(unstreamed), _calls(streamed))


@PROBES.add(Rule.CONTRACT, Feature.CHAT)
async def call_cut_reported(subject: Subject) -> None:
    """A call that the limit cut is not reported as finished"""
    whole = await _whole_call(subject)
    for stream in (False, True):
        cut = await subject.ask_again(limit=_limit_inside_arguments(whole), stream=stream)
        if cut.choice().finish is not Finish.LIMIT and _calls(cut) == _calls(whole):
            raise Skip("the limit did not cut the call")
        require_finish(subject, cut.choice(), Finish.LIMIT)


@PROBES.add(Rule.STRICT, Feature.CHAT)
async def call_cut_unrepaired(subject: Subject) -> None:
    """Cut arguments are not closed to look whole"""
    whole = await _whole_call(subject)
    cut = await subject.ask_again(limit=_limit_inside_arguments(whole), stream=True)
    for (_, arguments), (_, whole_arguments) in zip(_calls(cut), _calls(whole), strict=False):
        was_repaired = arguments is not None and arguments != whole_arguments
        if was_repaired:
            raise Mismatch("the arguments", "not yet JSON", arguments)


@PROBES.add(Rule.STRICT, Feature.CHAT)
async def call_cut_no_markup(subject: Subject) -> None:
    """A cut call's markup does not show as text"""
    whole = await _whole_call(subject)
    limit_inside_opening = 3
    for limit in (limit_inside_opening, _limit_inside_arguments(whole)):
        text = (await subject.ask_again(limit=limit)).text.strip()
        require_same("the text", whole.text.strip()[: len(text)], text)


@PROBES.add(Rule.STRICT, Feature.CHAT, Feature.STOPS)
async def call_not_stopped(subject: Subject) -> None:
    """A stop does not break a call"""
    without_stop = await _whole_call(subject)
    with_stop = await subject.ask_again(stop=('"town',))
    require_same("the calls", _calls(without_stop), _calls(with_stop))
