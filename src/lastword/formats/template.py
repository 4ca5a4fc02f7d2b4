"""A chat template, run in the Jinja sandbox with the settings and names that transformers gives."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lastword.core.errors import ModelError, RequestError
from lastword.core.events import Json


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


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` holds `bos_token`, `eos_token` and the like."""
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source, {**special_tokens, "documents": None})
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template, line {error.lineno}: {error.message}") from error

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        *,
        open_turn: bool = False,
        arguments: Json | None = None,
    ) -> str:
        fixed = {
            "messages": list(messages),
            "tools": list(tools) or None,
            "add_generation_prompt": open_turn,
        }
        # Some templates read `available_tools` in preference to `tools`.
        if reserved := {*fixed, "available_tools"} & (arguments or {}).keys():
            message = f"chat_template_kwargs cannot set {min(reserved)}"
            raise RequestError(message, "chat_template_kwargs")
        try:
            return self._template.render(arguments or {}, **fixed)
        except Exception as error:  # A template is a program, and can fail in any way.
            message = f"the model's chat template refused the request: {error}"
            raise RequestError(message, "messages") from error
