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
from itertools import islice
from typing import Any, NamedTuple

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Request
from lastword.core.schemas.descriptions import described_fields
from lastword.core.schemas.schema import schema_of
from lastword.core.syntax import MARKER, Format
from lastword.formats.detection import Detector
from lastword.formats.efforts import Efforts
from lastword.formats.messages import RESULT_TAGS, TemplateMessages, completed
from lastword.formats.probes import SWITCHES, Prober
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


class _Variant:
    """One template, and what it does with or without tools. Either can change its habits."""

    def __init__(self, prober: Prober) -> None:
        self.template = prober.template
        self.habits = prober.habits()
        self.efforts = Efforts(prober)
        self.displaced_thinking = prober.displaced_thinking()


class Conversations:
    def __init__(
        self,
        template: Template,
        added_tokens: Collection[str],
        special_tokens: Collection[str],
        chosen: Format | None = None,
        *,
        tool_template: Template | None = None,
        end_tokens: Collection[str] = (),
        describes_schemas: bool = True,
    ) -> None:
        """`tool_template` is for conversations with tools, if the model has one for them."""
        self.template = template
        prober = Prober(tool_template or template)
        self.sources = template.source, prober.template.source
        self._plain, self._with_tools = _Variant(Prober(template, ())), _Variant(prober)
        detector = Detector(prober, self._with_tools.habits, added_tokens, end_tokens)
        format_ = detector.fitted(chosen) if chosen else detector.format()
        self._head = detector.head
        self.format = format_.with_tokens(added_tokens)
        self.would_leak_reasoning = not self.format.reasoning and detector.shows_reasoning()
        """The model can think, but in markup that is not known. So it is not allowed to."""
        source, reasoning = "".join(self.sources), self.format.reasoning
        controls = {
            *special_tokens,
            *filter(_BARRED_TOKEN.fullmatch, added_tokens),
            *self.format.markers,
            *((reasoning.opener, reasoning.closer) if reasoning else ()),
            *MARKER.findall(source),
            *RESULT_TAGS,
        }
        self._control_starts = _first_characters(each for each in controls if len(each) > 1)
        in_template = {token for token in special_tokens if token in source}
        self._turn_headers = in_template - self.format.markers
        self._describes_schemas = describes_schemas

    def render(self, request: Request) -> Rendered:
        given = request.input
        self._check(request)
        uses_tools = request.offered_tools or any(message.calls for message in given.messages)
        variant = self._with_tools if uses_tools else self._plain
        tools = [self._as_text(tool.declaration()) for tool in request.offered_tools]
        if not variant.habits.sparse_tools:
            tools = list(map(completed, tools))
        arguments = self._template_arguments(request, variant)
        note = self._system_note(request, variant, arguments)
        messages = TemplateMessages(variant.habits, self.format, self._as_text).of(
            given.messages, tools, note
        )
        continues = bool(given.continued_text)
        last_turn = _TURN_START
        if continues:
            messages[-1]["content"] += _CONTINUE_HERE
            last_turn += len(messages[-1]["content"])
        elif given.prefill and not messages[-1]["content"]:  # That is just a new turn.
            messages.pop()
        text = variant.template.render(
            messages,
            tools if variant.habits.tools else (),
            open_turn=not continues and (given.open_turn or given.prefill),
            arguments=arguments,
        )
        if continues:
            text, found, _ = text.rpartition(_CONTINUE_HERE)
            if not found:
                raise RequestError("the chat template drops the message to continue", "messages")
        may_reason, starts_open = self._reasoning_state(text[-last_turn:], continues=continues)
        return Rendered(text.split(SEAM), may_reason, starts_open)

    def _check(self, request: Request) -> None:
        given = request.input
        if given.tools and not self.format.calls:
            message = "no tool-call format is known for this model; name one with --format"
            raise RequestError(message, "tools")
        if given.prefill and given.messages[-1].calls:
            raise RequestError("a message with tool calls cannot be continued", "messages")
        switches = (request.generation.thinking, *map(given.template_arguments.get, SWITCHES))
        if self.would_leak_reasoning and any(switches):
            message = (
                "this model's reasoning cannot be told from its answer, so it may not think;"
                " name its format with --format"
            )
            raise RequestError(message, "reasoning_effort")

    def _reasoning_state(self, prompt_end: str, *, continues: bool) -> tuple[bool, bool]:
        """Whether the model may still reason, and whether the prompt has opened the block."""
        if not (reasoning := self.format.reasoning):
            return False, False
        if channels := self.format.channels:
            has_begun_answer = continues or prompt_end.endswith(channels.answer_headers)
            return not has_begun_answer, prompt_end.endswith(reasoning.opener)
        turn = prompt_end[max([0, *map(prompt_end.rfind, self._turn_headers)]) :]
        # Where every message ends as reasoning does, only an empty block shows that it is closed.
        closed = reasoning.opener + reasoning.closer if reasoning.closer in self._head else ""
        has_begun_answer = continues or (
            turn.endswith(closed) if closed else reasoning.closer in turn
        )
        if not reasoning.opener:
            return not has_begun_answer, not has_begun_answer
        if turn.rfind(reasoning.opener) > turn.rfind(reasoning.closer):
            return True, True
        wrapper = self.format.wrapper
        is_in_wrapper = wrapper is not None and turn.endswith(wrapper.opener)
        return not (has_begun_answer or is_in_wrapper), False

    def _template_arguments(self, request: Request, variant: _Variant) -> Json:
        generation = request.generation
        thinking = False if self.would_leak_reasoning else generation.thinking
        arguments = variant.efforts.arguments(thinking, generation.reasoning_effort)
        return arguments | dict(self._as_text(dict(request.input.template_arguments)))

    def _system_note(self, request: Request, variant: _Variant, arguments: Json) -> str:
        """What to add to the system message."""
        note = self._as_text(_schema_note(request)) if self._describes_schemas else ""
        has_system = bool(note) or request.input.messages[0].role == "system"
        must_ask_to_think = has_system and any(map(arguments.get, SWITCHES))
        thinking = variant.displaced_thinking if must_ask_to_think else ""
        return "\n\n".join(filter(None, (thinking, note)))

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
