"""Tool calls, whole and cut."""

from typing import Any

from lastword.check.probes.probe import Probes, Rule, require_finish, tokens_of
from lastword.check.probes.reasoning import parsed
from lastword.check.replies import Choice, Finish, Reply
from lastword.check.subject import Subject
from lastword.check.verdicts import Mismatch, Skip, same

PROBES = Probes()
_QUESTION = "What is the weather in Kristiansand, Norway?"


async def _called(subject: Subject, **options: Any) -> tuple[Reply, Reply]:
    """A reply with a whole call, and that to a request with more options."""
    for tool in ("auto", "required"):
        asked = {"tool": tool, "limit": subject.limit + 80}
        whole = await subject.try_extension(_QUESTION, **asked)
        if whole.choice().calls and whole.choice().finish is not Finish.LIMIT:
            return whole, await subject.ask(_QUESTION, **asked | options)
    raise Skip("the model made no call")


def _inside_arguments(whole: Reply) -> int:
    """A limit that cuts them: a call has fewer closing tokens than this leaves out."""
    return max(tokens_of(whole) - 9, 1)


async def _cut(subject: Subject, **options: Any) -> tuple[Choice, Choice]:
    whole, _ = await _called(subject)
    _, cut = await _called(subject, limit=_inside_arguments(whole), **options)
    return whole.choice(), cut.choice()


def _calls(choice: Choice) -> list[tuple[str, Any]]:
    return [(call.name, parsed(call.arguments)) for call in choice.calls.values()]


@PROBES.add(Rule.CONTRACT, "chat")
async def call_reported(subject: Subject) -> None:
    """A finished call has the finish reason for one"""
    require_finish(subject, (await _called(subject))[0].choice(), Finish.CALLS)


@PROBES.add(Rule.CONTRACT, "chat")
async def call_streamed(subject: Subject) -> None:
    """A stream has the calls of the unstreamed reply"""
    same("the calls", *(_calls(each.choice()) for each in await _called(subject, stream=True)))


@PROBES.add(Rule.CONTRACT, "chat")
async def call_cut_reported(subject: Subject) -> None:
    """A call that the limit cut is not reported as finished"""
    for stream in (False, True):
        whole, cut = await _cut(subject, stream=stream)
        if cut.finish is not Finish.LIMIT and _calls(cut) == _calls(whole):
            raise Skip("the limit did not cut the call")
        require_finish(subject, cut, Finish.LIMIT)


@PROBES.add(Rule.STRICT, "chat")
async def call_cut_unrepaired(subject: Subject) -> None:
    """Cut arguments are not closed to look whole"""
    whole, cut = await _cut(subject, stream=True)
    for (_, value), (_, full) in zip(_calls(cut), _calls(whole), strict=False):
        if value not in (None, full):
            raise Mismatch("the arguments", "not yet JSON", value)


@PROBES.add(Rule.STRICT, "chat")
async def call_cut_no_markup(subject: Subject) -> None:
    """A cut call's markup does not show as text"""
    whole, _ = await _called(subject)
    for limit in (3, _inside_arguments(whole)):
        text = (await _called(subject, limit=limit))[1].text.strip()
        same("the text", whole.text.strip()[: len(text)], text)


@PROBES.add(Rule.STRICT, "chat", "stop")
async def call_not_stopped(subject: Subject) -> None:
    """A stop does not break a call"""
    whole, stopped = await _called(subject, stop=('"town',))
    same("the calls", _calls(whole.choice()), _calls(stopped.choice()))
