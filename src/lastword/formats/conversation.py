"""A request's conversation as prompt text, so that all of it reaches the model, and as text."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Attachment, Message, Request, ToolCall
from lastword.core.schemas.descriptions import described_fields
from lastword.core.schemas.schema import schema_of
from lastword.core.syntax import Format, ReasoningSyntax
from lastword.formats import probes
from lastword.formats.template import Template

SEAM = f"zq{secrets.token_hex(12)}qz"
"""Put inside each marker that a user typed. The prompt is tokenized in the pieces between seams.

It is letters and digits, so that it comes unchanged through `tojson`, `repr` and `trim`.
"""
_CONTINUE = f"zq{secrets.token_hex(12)}qz"
_SAMPLE = 16
"""Descriptions that are looked for in the conversation, to tell whether it holds the schema."""
_TURN_START = 256
"""How far back to look for the assistant's turn, if no special token marks its start."""


class Rendered(NamedTuple):
    pieces: list[str]
    reasoning: ReasoningSyntax | None
    """None if the prompt leaves the model no way to reason."""
    starts_open: bool


class Conversations:
    def __init__(
        self,
        template: Template,
        added_tokens: Collection[str],
        special_tokens: Collection[str],
        chosen: Format | None = None,
        *,
        describes_schemas: bool = True,
    ) -> None:
        self._describes_schemas = describes_schemas
        self.template = template
        self._habits = probes.habits_of(template)
        record = chosen or probes.select_format(template, self._habits, added_tokens)
        if record.reasoning:
            record = replace(
                record, reasoning=probes.with_own_separators(record.reasoning, template)
            )
        self.format = record
        markers = probes.markers_of(record)
        written = set(probes.MARKER.findall(template.source))
        barred = {token for token in added_tokens if re.fullmatch(r"<[|｜].+[|｜]>", token)}
        controls = {
            *special_tokens,
            *barred,
            *markers,
            *written,
            "<tool_response>",
            "</tool_response>",
        }
        self._controls = re.compile(_any_of(control for control in controls if len(control) > 1))
        self._headers = {token for token in special_tokens if token in template.source} - markers

    def render(self, request: Request) -> Rendered:
        if request.tools and not self.format.calls:
            message = "no tool-call format is known for this model; name one with --format"
            raise RequestError(message, "tools")
        if request.prefill and request.messages[-1].calls:
            raise RequestError("a message with tool calls cannot be continued", "messages")
        tools = [self._as_text(tool.declaration()) for tool in request.offered_tools]
        messages = list(self._messages(request, tools))
        prefill = request.prefill and bool(request.messages[-1].text)
        if prefill:
            messages[-1]["content"] += _CONTINUE
        elif request.prefill:
            messages.pop()
        text = self.template.render(
            messages,
            tools if self._habits.tools else (),
            open_turn=not prefill and (request.open_turn or request.prefill),
            arguments=self._arguments(request),
        )
        if prefill:
            text, found, _ = text.rpartition(_CONTINUE)
            if not found:
                raise RequestError("the chat template drops the message to continue", "messages")
        reach = _TURN_START + (len(messages[-1]["content"]) if prefill else 0)
        return Rendered(text.split(SEAM), *self._reasoning_state(text[-reach:], prefill=prefill))

    def _reasoning_state(self, end: str, *, prefill: bool) -> tuple[ReasoningSyntax | None, bool]:
        if not (reasoning := self.format.reasoning):
            return None, False
        turn = end[max([0, *map(end.rfind, self._headers)]) :]
        opened, closed = turn.rfind(reasoning.opener), turn.rfind(reasoning.closer)
        if opened > closed:
            return reasoning, True
        return (None if prefill or closed >= 0 else reasoning), False

    def _arguments(self, request: Request) -> Json:
        arguments: Json = {}
        if request.thinking is not None:
            arguments = dict.fromkeys(("enable_thinking", "thinking"), request.thinking)
        if request.thinking is not False and (effort := request.reasoning_effort):
            arguments["reasoning_effort"] = effort if effort in self._habits.efforts else "high"
        return arguments | dict(self._as_text(request.template_arguments))

    def _as_text(self, value: Any) -> Any:
        """A copy in which no string can act as a marker."""
        if isinstance(value, str):
            return self._controls.sub(lambda start: start[0] + SEAM, value)
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return [self._as_text(item) for item in value] if isinstance(value, list) else value

    def _messages(self, request: Request, tools: list[Json]) -> Iterator[Json]:
        habits = self._habits
        names = {call.id: call.name for message in request.messages for call in message.calls}
        entries = [self._entry(message, names) for message in request.messages]
        if note := self._as_text(_schema_note(request) if self._describes_schemas else ""):
            if entries[0]["role"] == "system":
                entries[0]["content"] += f"\n\n{note}"
            else:
                entries.insert(0, {"role": "system", "content": note})
        if tools and not habits.tools:
            at = next((i for i, e in enumerate(entries) if e["role"] != "system"), len(entries))
            entries.insert(at, {"role": "system", "content": self._tool_guide(tools)})
        # An entry that takes another role joins its neighbours, since roles must often alternate.
        previous: Json | None = None
        joinable = shows_results = False
        for entry in entries:
            role = entry["role"]
            if role != "tool":
                shows_results = (
                    habits.results if "tool_calls" in entry else habits.results_after_text
                )
            leading = previous is None or previous["role"] == "system"
            moved = role == "system" and previous is not None and not habits.later_system
            if role == "tool" and not shows_results:
                text = f"<tool_response>\n{entry['content']}\n</tool_response>"
                entry, moved = {"role": "user", "content": text}, True
            elif role == "system" and (not habits.system or (moved and not leading)):
                entry["role"], moved = "user", True
            if previous and previous["role"] == entry["role"] and (moved or joinable):
                previous["content"] += "\n\n" + entry["content"]
                continue
            if previous:
                yield previous
            previous, joinable = entry, moved
        if previous:
            yield previous

    def _entry(self, message: Message, names: dict[str, str]) -> Json:
        for part in message.parts:
            if isinstance(part, Attachment):
                raise RequestError(f"this model reads only text, not {part.kind}", "messages")
        trusted = message.role in ("system", "assistant")
        entry = {
            "role": message.role,
            "content": message.text if trusted else self._as_text(message.text),
        }
        if name := message.name or names.get(message.call_id):
            entry["name"] = self._as_text(name)
        if message.role == "tool":
            entry["tool_call_id"] = self._call_id(message.call_id)
        if message.reasoning:
            entry |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
        return self._with_calls(entry, message) if message.calls else entry

    def _with_calls(self, entry: Json, message: Message) -> Json:
        habits = self._habits
        calls = [self._call(call) for call in message.calls]
        if (
            habits.calls
            and (habits.text_with_calls or not message.text)
            and (habits.several_calls or len(calls) == 1)
            and (habits.arguments_as_text or all(call.parsed() is not None for call in calls))
        ):
            listed = []
            for call in calls:
                arguments = call.arguments if habits.arguments_as_text else call.parsed()
                function = {"name": call.name, "arguments": arguments}
                listed.append({"id": call.id, "type": "function", "function": function})
            return entry | {"content": message.text or habits.no_text, "tool_calls": listed}
        if not self.format.calls:
            message_ = "no tool-call format is known to write past calls in; name one with --format"
            raise RequestError(message_, "messages")
        written = self.format.calls.write(calls)
        return entry | {"content": f"{message.text}\n{written}" if message.text else written}

    def _call(self, call: ToolCall) -> ToolCall:
        # Escapes are undone first, or `\u003c` could spell a marker after the check.
        parsed = call.parsed() if call.arguments.strip() else {}
        text = call.arguments if parsed is None else json.dumps(parsed, ensure_ascii=False)
        name, arguments = self._as_text([call.name, text])
        return ToolCall(self._call_id(call.id), name, arguments)

    def _call_id(self, call_id: str) -> str:
        if self._habits.short_ids and not re.fullmatch(r"[A-Za-z0-9]{9}", call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return str(self._as_text(call_id))

    def _tool_guide(self, declarations: list[Json]) -> str:
        """For a template that never shows tools."""
        assert self.format.calls
        listed = "\n".join(msgspec.json.encode(d["function"]).decode() for d in declarations)
        example = self.format.calls.write([ToolCall("", "TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"


def _schema_note(request: Request) -> str:
    """What the answer's schema says of its fields. Empty if the caller has already told the model."""
    if not (request.constraint and request.answers_in_json) or request.tool_choice.forced:
        return ""
    fields = described_fields(schema_of(request.constraint.source))
    said = "\n".join(message.text for message in request.messages)
    if all(text in said or json.dumps(text) in said for text in islice(fields.values(), _SAMPLE)):
        return ""
    opening = "Unless you call a tool, reply" if request.callable_tools else "Reply"
    whole = fields.pop("", None)
    lines = [f"{opening} with JSON. {whole}" if whole else f"{opening} with JSON."]
    if fields:
        lines[0] += "\nIts fields are:" if whole else " Its fields are:"
    return "\n".join([*lines, *(f"- {path}: {text}" for path, text in fields.items())])


def _any_of(controls: Iterator[str]) -> str:
    """A pattern for the first character of any of these, so that overlapping ones all match."""
    rests: dict[str, list[str]] = {}
    for control in sorted(controls):
        rests.setdefault(control[0], []).append(re.escape(control[1:]))
    return "|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
