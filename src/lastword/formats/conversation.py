"""A request's conversation as prompt text.

Two things always hold, whatever the chat template does:

- All of the conversation reaches the model. What the template would drop is written into a message
  that it does show; `messages.py` does that.
- A user's text stays text. Where it spells a special token or a marker, a *seam* is put after that
  spelling's first character. The prompt is split at the seams and each piece is tokenized alone, so
  `<|end|>` typed by a user becomes the tokens of `<` and of `|end|>`, and cannot end a turn.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Request
from lastword.core.schemas.descriptions import described_fields
from lastword.core.schemas.schema import schema_of
from lastword.core.syntax import MARKER, Format
from lastword.formats import probes
from lastword.formats.messages import RESULT_TAGS, TemplateMessages
from lastword.formats.template import Template

# Both are letters and digits, so that they come unchanged through `tojson`, `repr` and `trim`.
SEAM = f"zq{secrets.token_hex(12)}qz"
_CONTINUE_HERE = f"zq{secrets.token_hex(12)}qz"

_BARRED_TOKEN = re.compile(r"<[|｜].+[|｜]>")
"""An added token that is a control token by its looks, though it is not marked as special."""
_TURN_START = 256
"""How far back to look for the assistant's turn, if no special token marks its start."""
_SAMPLED_DESCRIPTIONS = 16
"""How many are looked for in the conversation, to tell whether it already holds the schema."""


class Rendered(NamedTuple):
    pieces: list[str]
    """The prompt, split at its seams."""
    may_reason: bool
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
        self.template = template
        self._habits = probes.habits_of(template)
        self.format = chosen or probes.select_format(template, self._habits, added_tokens)
        if self.format.reasoning:
            reasoning = probes.with_own_separators(self.format.reasoning, template)
            self.format = replace(self.format, reasoning=reasoning)
        controls = {
            *special_tokens,
            *filter(_BARRED_TOKEN.fullmatch, added_tokens),
            *self.format.markers,
            *MARKER.findall(template.source),
            *RESULT_TAGS,
        }
        self._control_starts = _first_characters(each for each in controls if len(each) > 1)
        in_template = {token for token in special_tokens if token in template.source}
        self._turn_headers = in_template - self.format.markers
        self._messages = TemplateMessages(self._habits, self.format.calls, self._as_text)
        self._describes_schemas = describes_schemas

    def render(self, request: Request) -> Rendered:
        given = request.input
        if given.tools and not self.format.calls:
            message = "no tool-call format is known for this model; name one with --format"
            raise RequestError(message, "tools")
        if given.prefill and given.messages[-1].calls:
            raise RequestError("a message with tool calls cannot be continued", "messages")
        tools = [self._as_text(tool.declaration()) for tool in request.offered_tools]
        note = self._as_text(_schema_note(request)) if self._describes_schemas else ""
        messages = self._messages.of(given.messages, tools, note)
        continues = bool(given.continued_text)
        if continues:
            messages[-1]["content"] += _CONTINUE_HERE
        elif given.prefill:  # An empty message to continue is just a new turn.
            messages.pop()
        text = self.template.render(
            messages,
            tools if self._habits.tools else (),
            open_turn=not continues and (given.open_turn or given.prefill),
            arguments=self._template_arguments(request),
        )
        last_turn = _TURN_START
        if continues:
            text, found, _ = text.rpartition(_CONTINUE_HERE)
            if not found:
                raise RequestError("the chat template drops the message to continue", "messages")
            last_turn += len(messages[-1]["content"])
        may_reason, starts_open = self._reasoning_state(text[-last_turn:], continues=continues)
        return Rendered(text.split(SEAM), may_reason, starts_open)

    def _reasoning_state(self, prompt_end: str, *, continues: bool) -> tuple[bool, bool]:
        """Whether the model may still reason, and whether the prompt has opened the block."""
        if not (reasoning := self.format.reasoning):
            return False, False
        turn = prompt_end[max([0, *map(prompt_end.rfind, self._turn_headers)]) :]
        opened_at, closed_at = turn.rfind(reasoning.opener), turn.rfind(reasoning.closer)
        if opened_at > closed_at:
            return True, True
        has_begun_answer = continues or closed_at >= 0
        return not has_begun_answer, False

    def _template_arguments(self, request: Request) -> Json:
        thinking, effort = request.generation.thinking, request.generation.reasoning_effort
        arguments: Json = {}
        if thinking is not None:
            arguments = dict.fromkeys(("enable_thinking", "thinking"), thinking)
        if effort and thinking is not False:
            arguments["reasoning_effort"] = effort if effort in self._habits.efforts else "high"
        return arguments | dict(self._as_text(dict(request.input.template_arguments)))

    def _as_text(self, value: Any) -> Any:
        """A copy of a JSON value in which no string can act as a marker."""
        if isinstance(value, str):
            return self._control_starts.sub(lambda start: start[0] + SEAM, value)
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return [self._as_text(item) for item in value] if isinstance(value, list) else value


def _schema_note(request: Request) -> str:
    """What the answer's schema says of its fields. Empty if the caller has already told the model."""
    constraint = request.generation.constraint
    if not (constraint and request.answers_in_json) or request.generation.tool_choice.forced:
        return ""
    fields = described_fields(schema_of(constraint.source))
    said = "\n".join(message.text for message in request.input.messages)
    sample = islice(fields.values(), _SAMPLED_DESCRIPTIONS)
    if all(text in said or json.dumps(text) in said for text in sample):
        return ""
    opening = "Unless you call a tool, reply" if request.callable_tools else "Reply"
    whole = fields.pop("", None)
    note = f"{opening} with JSON. {whole}" if whole else f"{opening} with JSON."
    if fields:
        note += "\nIts fields are:" if whole else " Its fields are:"
    return "\n".join([note, *(f"- {path}: {text}" for path, text in fields.items())])


def _first_characters(controls: Iterable[str]) -> re.Pattern[str]:
    """Matches only the first character of each of these, so that overlapping ones are all found."""
    rests: dict[str, list[str]] = {}
    for control in sorted(controls):
        rests.setdefault(control[0], []).append(re.escape(control[1:]))
    options = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
    return re.compile("|".join(options))
