"""A chat template, run in the Jinja sandbox with the settings and names that transformers gives.

Unlike there, it may append to a list, as templates written for llama.cpp do.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from lastword.core.errors import ModelError, RequestError
from lastword.core.events import Json


class _Inputs(NamedTuple):
    """The form in which a template must be given a conversation, if it is to show its text."""

    as_parts: bool
    """Content is a list of parts, as a vision model's template expects."""
    needs_tool_list: bool
    """It loops over `tools` even when there are none."""


_WAYS = [_Inputs(parts, tools) for parts in (False, True) for tools in (False, True)]
_USER = {"role": "user", "content": "zq_user"}
_ANSWER = {"role": "assistant", "content": "zq_answer"}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers. Here it is just its contents."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **more: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def _in_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` holds `bos_token`, `eos_token` and the like."""
        self.source = source
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source, {**special_tokens, "documents": None})
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template, line {error.lineno}: {error.message}") from error
        self._inputs = next(filter(self._shows_text, _WAYS), None)
        self._needs_reasoning = not self._tries([_USER, _ANSWER], self._inputs or _WAYS[0])

    def _tries(self, messages: list[Json], inputs: _Inputs) -> str:
        try:
            return self._render(copy.deepcopy(messages), (), inputs, False, {})
        except RequestError:
            return ""

    def _shows_text(self, inputs: _Inputs) -> bool:
        return _USER["content"] in self._tries([_USER], inputs)

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        *,
        open_turn: bool = False,
        arguments: Json | None = None,
    ) -> str:
        """The template may change the lists and objects that it is given."""
        if self._needs_reasoning:  # It refuses a past turn that has none.
            messages = [{"reasoning_content": ""} | message for message in messages]
        text = self._render(messages, tools, self._inputs or _WAYS[0], open_turn, arguments or {})
        said = (message["content"] for message in messages if message["role"] == "user")
        if not self._inputs and not all(each.strip() in text for each in said):
            raise RequestError("the model's chat template drops the user's text", "messages")
        return text

    def _render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        inputs: _Inputs,
        open_turn: bool,
        arguments: Json,
    ) -> str:
        fixed = {
            "messages": list(map(_in_parts, messages) if inputs.as_parts else messages),
            "tools": list(tools) or ([] if inputs.needs_tool_list else None),
            "add_generation_prompt": open_turn,
        }
        # Some templates read `available_tools` in preference to `tools`.
        if reserved := {*fixed, "available_tools"} & arguments.keys():
            message = f"chat_template_kwargs cannot set {min(reserved)}"
            raise RequestError(message, "chat_template_kwargs")
        try:
            return self._template.render(arguments, **fixed)
        except Exception as error:  # A template is a program, and can fail in any way.
            message = f"the model's chat template refused the request: {error}"
            raise RequestError(message, "messages") from error
