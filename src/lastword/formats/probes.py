"""What a template does, found by rendering sentinel conversations with it."""

import copy
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Tool, ToolCall
from lastword.formats.derivation import SAMPLE
from lastword.formats.template import Template

SWITCHES = ("enable_thinking", "thinking")
"""The names by which templates turn thinking on and off."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Those under which they look for a past message's reasoning."""

_KEY = {"type": "string", "description": "A key."}
_SCHEMA = {"type": "object", "properties": {"zq_k1": _KEY, "zq_k2": _KEY}, "required": ["zq_k1"]}
TOOLS = [Tool(call.name, "A tool.", _SCHEMA) for call in SAMPLE]
_SPARSE_TOOLS = [
    Tool("zq_tool"),
    Tool("zq_next", "", {"properties": {"zq_k1": {"type": "string"}}}),
]

ANSWER, THOUGHT = "zq_answer", "zq_thought"
USER = {"role": "user", "content": "zq_user"}
_SYSTEM = {"role": "system", "content": "zq_system"}
_ANSWER = {"role": "assistant", "content": ANSWER}
_VALUE = "zq_v1"


@dataclass(frozen=True)
class Habits:
    """What a template shows the model. The rest must be written into messages that it does show."""

    system: bool
    later_system: bool
    """A system message after the first message."""
    repeats: bool
    """Two messages in a row from the user, or from the assistant."""
    tools: bool
    sparse_tools: bool
    """A tool with no parameters, or with no descriptions."""
    calls: bool
    text_with_calls: bool
    text_follows_results: bool
    """It moves the text beside a call to after the call's result."""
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


class Prober:
    """Renders with one template. A conversation that it refuses gives no text."""

    def __init__(self, template: Template, tools: Sequence[Tool] = TOOLS) -> None:
        self.template = template
        self._tools = tools

    def render(
        self, messages: Sequence[Json], *, open_turn: bool = False, **arguments: object
    ) -> str:
        tools = [tool.declaration() for tool in self._tools]
        try:  # A template may change what it is given.
            return self.template.render(
                *copy.deepcopy((messages, tools)), open_turn=open_turn, arguments=arguments
            )
        except RequestError:
            return ""

    def after_user(self, messages: Sequence[Json], **options: bool) -> str:
        _, found, after = self.render(messages, **options).rpartition(USER["content"])
        return after if found else ""

    def assistant(self, text: str, thought: str, calls: Sequence[ToolCall], habits: Habits) -> Json:
        message = _ANSWER | dict.fromkeys(REASONING_KEYS if thought else (), thought)
        if not calls:
            return message
        return message | _calling(habits.arguments_as_text, text or habits.no_text, calls)

    def switched(self, messages: Sequence[Json], *, on: bool) -> str:
        return self.render(messages, open_turn=True, **dict.fromkeys(SWITCHES, on))

    @cached_property
    def has_switch(self) -> bool:
        untooled = Prober(self.template, ())
        return untooled.switched([USER], on=True) != untooled.switched([USER], on=False)

    def displaced_thinking(self) -> str:
        """An instruction to think that the template gives only if there is no system message."""
        on, off = (self.switched([USER], on=way) for way in (True, False))
        has_system = [self.switched([_SYSTEM, USER], on=way) for way in (True, False)]
        if has_system[0] != has_system[1]:
            return ""
        start = len(os.path.commonprefix([on, off]))  # noqa: RUF071
        end = len(os.path.commonprefix([on[start:][::-1], off[start:][::-1]]))  # noqa: RUF071
        added = on[start : len(on) - end].strip()
        return added if re.search(r"\w+ \w+ \w+", added) else ""

    def habits(self) -> Habits:
        def shows(*messages: Json, word: str = _VALUE) -> int:
            return self.render(messages).count(word)

        ways = [(as_text, no_text) for no_text in ("", None) for as_text in (False, True)]
        working = [way for way in ways if shows(USER, _calling(*way))]
        as_text, no_text = (working or ways)[0]
        with_text, call = _calling(as_text, ANSWER), SAMPLE[0]
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "name": call.name,
            "content": "zq_result",
        }
        caller = _calling(as_text, no_text) if working else _ANSWER
        long_id = _calling(as_text, no_text, [ToolCall("a_longer_id", call.name, call.arguments)])
        twice = self.render([USER, USER, _ANSWER, _ANSWER, USER])
        later = [(USER, _ANSWER, USER, _SYSTEM), (USER, _ANSWER, _SYSTEM, USER)]
        _, _, after_result = self.render([USER, with_text, result]).partition("zq_result")
        return Habits(
            system=bool(shows(_SYSTEM, USER, word="zq_system")),
            later_system=all(shows(*messages, word="zq_system") for messages in later)
            and shows(_SYSTEM, _SYSTEM, USER, word="zq_system") >= 2,
            repeats=twice.count("zq_user") >= 3 and twice.count(ANSWER) >= 2,
            tools=bool(shows(USER, word=call.name)),
            sparse_tools=bool(Prober(self.template, _SPARSE_TOOLS).render([USER])),
            calls=bool(working),
            text_with_calls=bool(shows(USER, with_text) and shows(USER, with_text, word=ANSWER)),
            text_follows_results=ANSWER in after_result,
            several_calls=shows(USER, _calling(as_text, no_text, SAMPLE)) >= 2,
            results=bool(shows(USER, caller, result, word="zq_result")),
            results_after_text=bool(shows(USER, _ANSWER, result, _ANSWER, word="zq_result")),
            arguments_as_text=as_text,
            no_text=no_text,
            short_ids=bool(working) and not shows(USER, long_id),
        )


def call_entry(call: ToolCall, *, as_text: bool) -> Json:
    function = {"name": call.name, "arguments": call.arguments if as_text else call.parsed()}
    return {"id": call.id, "type": "function", "function": function}


def _calling(as_text: bool, text: str | None, calls: Sequence[ToolCall] = SAMPLE[:1]) -> Json:
    listed = [call_entry(call, as_text=as_text) for call in calls]
    return {"role": "assistant", "content": text, "tool_calls": listed}
