"""What a template does, found by rendering sentinel conversations with it."""

import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.markup import Markup
from lastword.core.request import Tool, ToolCall
from lastword.core.spans import SpanKind
from lastword.core.splitter import Splitter
from lastword.core.states import Malformed
from lastword.core.syntax import MARKER, CallSyntax, Format, ReasoningSyntax
from lastword.formats.records import FORMATS, THINK
from lastword.formats.template import Template

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = Tool("zq_tool", "A tool.", _SCHEMA)
_CALL = ToolCall("abcdefghi", _TOOL.name, '{"key": "zq_value"}')
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_SYSTEM = {"role": "system", "content": "zq_system"}
_USER = {"role": "user", "content": "zq_user"}
_ANSWER = {"role": "assistant", "content": "zq_answer"}


@dataclass(frozen=True)
class Habits:
    """What a template shows the model. The rest must be written into messages that it does show."""

    system: bool
    later_system: bool
    """A system message after the first message."""
    tools: bool
    calls: bool
    text_with_calls: bool
    several_calls: bool
    results: bool
    results_after_text: bool
    """A tool result after a message whose calls had to be written as text."""
    arguments_as_text: bool
    """It wants arguments as JSON text, not as an object."""
    no_text: str | None
    """The content that it expects beside calls when there is none."""
    short_ids: bool
    """It refuses a call id that is not nine letters and digits."""
    efforts: set[str]


def _render(
    template: Template, messages: Sequence[Json], *, open_turn: bool = False, **arguments: object
) -> str:
    try:
        return template.render(
            messages, [_TOOL.declaration()], open_turn=open_turn, arguments=arguments
        )
    except RequestError:
        return ""


def _calling(as_text: bool, text: str | None, count: int = 1, call_id: str = _CALL.id) -> Json:
    function = {"name": _CALL.name, "arguments": _CALL.arguments if as_text else _CALL.parsed()}
    call = {"id": call_id, "type": "function", "function": function}
    return {"role": "assistant", "content": text, "tool_calls": [call] * count}


def habits_of(template: Template) -> Habits:
    def shows(*messages: Json, word: str = "zq_value") -> int:
        return _render(template, messages).count(word)

    ways = [(as_text, no_text) for no_text in ("", None) for as_text in (False, True)]
    working = [way for way in ways if shows(_USER, _calling(*way))]
    as_text, no_text = (working or ways)[0]
    with_text = _calling(as_text, "zq_answer")
    result = {"role": "tool", "tool_call_id": _CALL.id, "name": _CALL.name, "content": "zq_result"}
    caller = _calling(as_text, no_text) if working else _ANSWER
    return Habits(
        system=bool(shows(_SYSTEM, _USER, word="zq_system")),
        later_system=bool(shows(_USER, _ANSWER, _USER, _SYSTEM, word="zq_system")),
        tools=bool(shows(_USER, word=_TOOL.name)),
        calls=bool(working),
        text_with_calls=bool(shows(_USER, with_text) and shows(_USER, with_text, word="zq_answer")),
        several_calls=shows(_USER, _calling(as_text, no_text, count=2)) >= 2,
        results=bool(shows(_USER, caller, result, word="zq_result")),
        results_after_text=bool(shows(_USER, _ANSWER, result, _ANSWER, word="zq_result")),
        arguments_as_text=as_text,
        no_text=no_text,
        short_ids=bool(working) and not shows(_USER, _calling(as_text, no_text, 1, "a_longer_id")),
        efforts={e for e in _EFFORTS if _render(template, [_USER], reasoning_effort=e)},
    )


def select_format(template: Template, habits: Habits, tokens: Collection[str]) -> Format:
    """`tokens` are the spellings of the tokenizer's added tokens."""
    record = _format_of_calls(template, habits) or Format("none", THINK, None)
    reasoning = record.reasoning
    if reasoning and reasoning.closer not in template.source and reasoning.closer not in tokens:
        return replace(record, reasoning=None)
    return record


def _format_of_calls(template: Template, habits: Habits) -> Format | None:
    candidates = [(record, record.calls) for record in FORMATS.values() if record.calls]
    if habits.calls:
        prompt = _render(template, [_USER], open_turn=True)
        whole = _render(template, [_USER, _calling(habits.arguments_as_text, habits.no_text)])
        turn = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
        readers = [pair for pair in candidates if _reads_back(pair[1], turn, whole)]
        exact = [record for record, calls in readers if calls.write([_CALL]) in whole]
        return next(iter(exact or [record for record, _ in readers]), None)

    def words(calls: CallSyntax) -> list[str]:
        return re.findall(rf"{MARKER.pattern}|<\w+=|\w+", "".join(calls.literals))

    mentioned = [
        (len(set(words(calls))), record)
        for record, calls in candidates
        if all(word in template.source for word in words(calls))
    ]
    return max(mentioned, key=lambda pair: pair[0])[1] if mentioned else None


def _reads_back(syntax: CallSyntax, turn: str, whole: str) -> bool:
    splitter = Splitter(Markup(calls=syntax, tools=[_TOOL]))
    # The turn may start within an opener whose first characters the prompt happens to share.
    pieces = splitter.push(turn if syntax.bare else whole.rpartition("zq_user")[2])
    arguments = "".join(piece.text for piece in pieces if piece.kind is SpanKind.ARGUMENTS)
    return not isinstance(splitter.state, Malformed) and arguments == json.dumps(_CALL.parsed())


def with_own_separators(reasoning: ReasoningSyntax, template: Template) -> ReasoningSyntax:
    """The closing sequence as this template writes it, where it writes one."""
    thought = {**_ANSWER, "reasoning_content": "zq_thought", "thinking": "zq_thought"}
    closer = re.escape(reasoning.closer)
    if found := re.search(rf"zq_thought(\n*{closer}\n*)zq_", _render(template, [_USER, thought])):
        return replace(reasoning, closing=found[1])
    try:
        off = template.render([_USER], open_turn=True, arguments={"enable_thinking": False})
    except RequestError:
        return reasoning
    found = re.search(rf"\n?{closer}\n*$", off)
    return replace(reasoning, closing=found[0]) if found else reasoning
