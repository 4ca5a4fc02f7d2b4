"""A conversation as the list of messages that one chat template shows in full.

Templates drop what they do not expect: a late system message, a tool result, text beside a call.
`Habits` says what this one shows. The rest is written as text into a message of a role that it does
show, and since roles must often alternate, such a message is joined to neighbours of that role.
"""

import hashlib
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.events import Json, Notice
from lastword.core.request import Attachment, Message, ToolCall
from lastword.core.syntax import Format
from lastword.formats.probes import REASONING_KEYS, Habits, call_entry

RESULT_TAGS = ("<tool_response>", "</tool_response>")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class _Placed(NamedTuple):
    entry: Json
    was_moved: bool
    """It is not where, or not what, the caller sent. So it may be joined to its neighbours."""


class TemplateMessages:
    def __init__(self, habits: Habits, format_: Format, as_text: Callable[[Any], Any]) -> None:
        """`as_text` copies a JSON value so that no string in it can act as a marker."""
        self._habits = habits
        self._format = format_
        self._as_text = as_text

    def of(self, messages: Sequence[Message], tools: list[Json], system_note: str) -> list[Json]:
        messages = _with_distinct_call_ids(messages)
        if self._format.channels or self._habits.text_follows_results:
            messages = _with_text_apart(messages)
        if self._format.channels and not self._habits.several_calls:
            messages = _one_call_at_a_time(messages)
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
            if last and self._must_join(last, placed):
                last.entry["content"] += "\n\n" + placed.entry["content"]
            else:
                arranged.append(placed)
        return [placed.entry for placed in arranged]

    def _must_join(self, first: _Placed, second: _Placed) -> bool:
        role = first.entry["role"]
        is_plain = "tool_calls" not in first.entry | second.entry and role != "tool"
        is_refused = is_plain and role != "system" and not self._habits.repeats
        return role == second.entry["role"] and (first.was_moved or second.was_moved or is_refused)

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
        text = "\n".join(_readable(part, message.role) for part in message.parts)
        content = text if message.role in ("system", "assistant") else self._as_text(text)
        entry = {"role": message.role, "content": content}
        tool_name = call_names.get(message.call_id) if message.role == "tool" else None
        if name := message.name or tool_name:
            entry["name"] = self._as_text(name)
        if message.role == "tool":
            entry["tool_call_id"] = self._call_id(message.call_id)
        if message.reasoning:
            entry |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        return self._with_calls(entry, message) if message.calls else entry

    def _with_calls(self, entry: Json, message: Message) -> Json:
        calls = [self._call(call) for call in message.calls]
        if self._template_shows(calls, has_text=bool(message.text)):
            listed = [call_entry(call, as_text=self._habits.arguments_as_text) for call in calls]
            return entry | {"content": message.text or self._habits.no_text, "tool_calls": listed}
        if not self._format.calls:
            problem = "no tool-call format is known to write past calls in; name one with --format"
            raise RequestError(problem, "messages")
        written = self._format.write_calls(calls)
        return entry | {"content": f"{message.text}\n{written}" if message.text else written}

    def _template_shows(self, calls: list[ToolCall], *, has_text: bool) -> bool:
        habits = self._habits
        keeps_text = habits.text_with_calls or not has_text
        keeps_all = habits.several_calls or len(calls) == 1
        takes_arguments = habits.arguments_as_text or all(c.parsed() is not None for c in calls)
        return habits.calls and keeps_text and keeps_all and takes_arguments

    def _call(self, call: ToolCall) -> ToolCall:
        # Escapes are undone first, or `\u003c` could spell a marker after the check.
        parsed = call.parsed() if call.arguments.strip() else {}
        if self._format.channels:  # A cut call could only be written as a message to the user.
            parsed = call.as_object()
        text = call.arguments if parsed is None else json.dumps(parsed, ensure_ascii=False)
        return ToolCall(self._call_id(call.id), self._as_text(call.name), self._as_text(text))

    def _call_id(self, call_id: str) -> str:
        if self._habits.short_ids and not _SHORT_ID.fullmatch(call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return str(self._as_text(call_id))

    def _tool_guide(self, declarations: list[Json]) -> str:
        """For a template that never shows tools."""
        listed = "\n".join(msgspec.json.encode(each["function"]).decode() for each in declarations)
        example = self._format.write_calls([ToolCall("", "TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"


def completed(declaration: Json) -> Json:
    """A tool's declaration with every key that a template may count on."""
    function = declaration["function"]
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            name: each | {"description": each.get("description") or ""}
            if isinstance(each, dict)
            else each
            for name, each in properties.items()
        }
    filled = {"description": function.get("description") or "", "parameters": parameters}
    return declaration | {"function": function | filled}


def notices(messages: Sequence[Message]) -> list[Notice]:
    """What the reply must say about the parts of tool results that the model was not shown."""
    results = (message for message in messages if message.role == "tool")
    count = sum(isinstance(part, Attachment) for message in results for part in message.parts)
    said = f"This model reads only text. Parts of tool results that became a note: {count}."
    return [Notice("UNREADABLE_TOOL_RESULT", said)] if count else []


def _readable(part: str | Attachment, role: str) -> str:
    """An agent cannot take back a tool's result, so a refusal would leave its conversation stuck."""
    if isinstance(part, str):
        return part
    if role != "tool":
        raise RequestError(f"this model reads only text, not {part.kind}", "messages")
    # The kind is the caller's own word, which no guard has read, so it stays out of the prompt.
    return f"[{'Image' if 'image' in part.kind else 'Attachment'} left out: this model reads only text]"


def _with_distinct_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Some servers number calls from 0 in every turn, or give no ids, and a result goes by its id.

    Results answer the latest calls that have their id, in order.
    """
    uses: Counter[str] = Counter()
    unanswered: dict[str, deque[str]] = {}
    distinct = []
    for message in messages:
        if message.calls:
            unanswered |= {call.id: deque() for call in message.calls}
            calls = []
            for call in message.calls:
                uses[call.id] += 1
                own_id = call.id if uses[call.id] == 1 else f"{call.id}_{uses[call.id]}"
                unanswered[call.id].append(own_id)
                calls.append(replace(call, id=own_id))
            distinct.append(replace(message, calls=tuple(calls)))
        elif message.role == "tool" and (ids := unanswered.get(message.call_id)):
            distinct.append(replace(message, call_id=ids.popleft() if len(ids) > 1 else ids[0]))
        else:
            distinct.append(message)
    return distinct


def _with_text_apart(messages: Sequence[Message]) -> list[Message]:
    """The text beside some calls becomes a message of its own, before them."""
    apart = []
    for message in messages:
        if message.calls and message.text:
            apart += [Message(message.role, message.parts), replace(message, parts=())]
        else:
            apart.append(message)
    return apart


def _one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """Each call becomes a message of its own, which its result follows."""
    exchanges: list[list[Message]] = []
    by_call: dict[str, list[Message]] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in by_call:
            by_call[message.call_id].append(message)
            continue
        by_call = {}
        if not message.calls:
            exchanges.append([message])
        for index, call in enumerate(message.calls):
            thoughts = () if index else message.thoughts
            by_call[call.id] = [replace(message, calls=(call,), thoughts=thoughts)]
            exchanges.append(by_call[call.id])
    return [message for exchange in exchanges for message in exchange]
