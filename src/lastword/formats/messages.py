"""A conversation as the list of messages that one chat template shows in full.

Templates drop what they do not expect: a late system message, a tool result, text beside a call.
`Habits` says what this one shows. The rest is written as text into a message of a role that it does
show, and since roles must often alternate, such a message is joined to neighbours of that role.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Attachment, Message, ToolCall
from lastword.core.syntax import CallSyntax
from lastword.formats.probes import Habits

RESULT_TAGS = ("<tool_response>", "</tool_response>")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class _Placed(NamedTuple):
    entry: Json
    was_moved: bool
    """It is not where, or not what, the caller sent. So it may be joined to its neighbours."""


class TemplateMessages:
    def __init__(
        self, habits: Habits, syntax: CallSyntax | None, as_text: Callable[[Any], Any]
    ) -> None:
        """`as_text` copies a JSON value so that no string in it can act as a marker."""
        self._habits = habits
        self._syntax = syntax
        self._as_text = as_text

    def of(self, messages: Sequence[Message], tools: list[Json], system_note: str) -> list[Json]:
        names = {call.id: call.name for message in messages for call in message.calls}
        entries = [self._entry(message, names) for message in messages]
        if system_note and entries[0]["role"] == "system":
            entries[0]["content"] += f"\n\n{system_note}"
        elif system_note:
            entries.insert(0, {"role": "system", "content": system_note})
        if tools and not self._habits.tools:
            others = (index for index, entry in enumerate(entries) if entry["role"] != "system")
            guide = {"role": "system", "content": self._tool_guide(tools)}
            entries.insert(next(others, len(entries)), guide)
        return self._arranged(entries)

    def _arranged(self, entries: list[Json]) -> list[Json]:
        habits = self._habits
        arranged: list[_Placed] = []
        shows_results = False
        for entry in entries:
            if entry["role"] != "tool":
                shows_results = (
                    habits.results if "tool_calls" in entry else habits.results_after_text
                )
            last = arranged[-1] if arranged else None
            placed = self._placed(entry, last and last.entry["role"], shows_results=shows_results)
            has_same_role = last and last.entry["role"] == placed.entry["role"]
            if last and has_same_role and (placed.was_moved or last.was_moved):
                last.entry["content"] += "\n\n" + placed.entry["content"]
            else:
                arranged.append(placed)
        return [placed.entry for placed in arranged]

    def _placed(self, entry: Json, role_before: str | None, *, shows_results: bool) -> _Placed:
        """The entry under a role in which the template will show it."""
        if entry["role"] == "tool" and not shows_results:
            text = "\n".join([RESULT_TAGS[0], entry["content"], RESULT_TAGS[1]])
            return _Placed({"role": "user", "content": text}, was_moved=True)
        if entry["role"] != "system":
            return _Placed(entry, was_moved=False)
        would_be_dropped = role_before is not None and not self._habits.later_system
        if not self._habits.system or (would_be_dropped and role_before != "system"):
            return _Placed(entry | {"role": "user"}, was_moved=True)
        return _Placed(entry, was_moved=would_be_dropped)

    def _entry(self, message: Message, call_names: Mapping[str, str]) -> Json:
        if attachment := next((p for p in message.parts if isinstance(p, Attachment)), None):
            raise RequestError(f"this model reads only text, not {attachment.kind}", "messages")
        may_hold_markers = message.role in ("system", "assistant")
        content = message.text if may_hold_markers else self._as_text(message.text)
        entry = {"role": message.role, "content": content}
        if name := message.name or call_names.get(message.call_id):
            entry["name"] = self._as_text(name)
        if message.role == "tool":
            entry["tool_call_id"] = self._call_id(message.call_id)
        if message.reasoning:
            entry |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
        return self._with_calls(entry, message) if message.calls else entry

    def _with_calls(self, entry: Json, message: Message) -> Json:
        calls = [self._call(call) for call in message.calls]
        if self._template_shows(calls, has_text=bool(message.text)):
            listed = [self._call_entry(call) for call in calls]
            return entry | {"content": message.text or self._habits.no_text, "tool_calls": listed}
        if not self._syntax:
            problem = "no tool-call format is known to write past calls in; name one with --format"
            raise RequestError(problem, "messages")
        written = self._syntax.write(calls)
        return entry | {"content": f"{message.text}\n{written}" if message.text else written}

    def _template_shows(self, calls: list[ToolCall], *, has_text: bool) -> bool:
        habits = self._habits
        keeps_text = habits.text_with_calls or not has_text
        keeps_all = habits.several_calls or len(calls) == 1
        takes_arguments = habits.arguments_as_text or all(c.parsed() is not None for c in calls)
        return habits.calls and keeps_text and keeps_all and takes_arguments

    def _call_entry(self, call: ToolCall) -> Json:
        arguments = call.arguments if self._habits.arguments_as_text else call.parsed()
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _call(self, call: ToolCall) -> ToolCall:
        # Escapes are undone first, or `\u003c` could spell a marker after the check.
        parsed = call.parsed() if call.arguments.strip() else {}
        text = call.arguments if parsed is None else json.dumps(parsed, ensure_ascii=False)
        return ToolCall(self._call_id(call.id), self._as_text(call.name), self._as_text(text))

    def _call_id(self, call_id: str) -> str:
        if self._habits.short_ids and not _SHORT_ID.fullmatch(call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return str(self._as_text(call_id))

    def _tool_guide(self, declarations: list[Json]) -> str:
        """For a template that never shows tools."""
        assert self._syntax
        listed = "\n".join(msgspec.json.encode(each["function"]).decode() for each in declarations)
        example = self._syntax.write([ToolCall("", "TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"
