"""Writing the grammar of an answer, or of calls in a model's own format."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Constraint, Tool
from lastword.core.schemas import alternatives, listed_values, value_types
from lastword.core.syntax import CallSyntax, Tags
from lastword.engine import schemas

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")


class GrammarWriter:
    """Each method returns a Lark expression, and adds the rules that it refers to."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.unenforced: set[str] = set()
        self._marker_ids = marker_ids
        self._markers = re.compile(f"({'|'.join(map(re.escape, marker_ids)) or '(?!)'})")
        self._rules: dict[str, str] = {}
        self._parts: dict[str, Json] = {}

    def grammar(self, start: str) -> str:
        rules = [f"start: {start}", *self._rules.values()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *self._parts.values()]})

    def answer(self, constraint: Constraint) -> str:
        match constraint.kind:
            case "json":
                return self._json(constraint.source)
            case "regex":
                return f"/{regex_to_lark(constraint.source)}/"
            case "choice":
                return _either([_quoted(choice) for choice in constraint.source])
            case "grammar":
                try:
                    return self._part("lark_grammar", any_to_lark(constraint.source))
                except Exception as error:  # The GBNF reader raises plain exceptions.
                    message = f"the grammar is neither Lark nor GBNF: {error}"
                    raise RequestError(message, constraint.param) from error

    def calls(
        self, syntax: CallSyntax, tools: Sequence[Tool], *, forced: bool, several: bool
    ) -> str:
        """A whole run of calls."""
        call = self._call(syntax, tools, forced=forced)
        run = f"{self._text(syntax.start + syntax.before_name)} {call}"
        if several:
            run += f" ({self._text(syntax.between + syntax.before_name)} {call})*"
        if several and syntax.between.startswith("\n") and not syntax.closer:
            return f'{run} "\\n"?'  # Some models end the line before they end the turn.
        return f"{run} {self._text(syntax.closer)}"

    def rest_of_calls(self, syntax: CallSyntax, tools: Sequence[Tool], *, several: bool) -> str:
        """From the name of a call that the model began by itself, to where it is free again."""
        call = self._call(syntax, tools, forced=False)
        more = f"({self._text(syntax.between + syntax.before_name)} {call})*"
        return f"{call} {more if several and syntax.closer else ''} {self._text(syntax.closer)}"

    def _call(self, syntax: CallSyntax, tools: Sequence[Tool], *, forced: bool) -> str:
        options = []
        for tool in tools:
            schema = (tool.parameters or _NO_ARGUMENTS) if forced or tool.strict else None
            if isinstance(syntax.body, Tags):
                arguments = self._tagged(syntax.body, schema)
            else:
                arguments = self._json(_ANY_OBJECT | (schema or {}))
            options.append(f"{self._text(tool.name + syntax.after_name)} {arguments}")
        return self._rule(f"{_either(options)} {self._text(syntax.after_arguments)}")

    def _tagged(self, tags: Tags, schema: Json | None) -> str:
        if schema is None:
            key = f"{self._text(tags.before_key)} /[^<>\\n]+/ {self._text(tags.before_value)}"
            return f"({key} {self._raw(tags)})*"
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        self.unenforced.update(schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"})
        parts = []
        for name, value in properties.items():
            key = self._text(tags.before_key + name + tags.before_value)
            parts.append(
                f"({key} {self._value(tags, value, schema)})" + "?" * (name not in required)
            )
        return " ".join(parts)

    def _value(self, tags: Tags, schema: Any, root: Json) -> str:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        options = []
        for option in alternatives(schema, root) or [{}]:
            types = value_types(option, root)
            if listed := listed_values(option):
                words = (v if isinstance(v, str) else json.dumps(v) for v in listed)
                options += [self._text(word + tags.after_value) for word in words]
            elif "string" in types or not types:
                self.unenforced.update(option.keys() & _STRING_RULES)
                options.append(self._raw(tags))
            else:
                options.append(f"{self._json(definitions | option)} {self._text(tags.after_value)}")
        return _either(options)

    def _raw(self, tags: Tags) -> str:
        """Any text, up to the first closing tag."""
        closer = tags.after_value.strip("\n")
        rest = tags.after_value.partition(closer)[2]
        if closer in self._marker_ids:
            return f"/(?s:.*)/ {self._text(closer + rest)}"
        return f"{self._rule(f'/(?s:.*)/ {_quoted(closer)}', lazy=True)} {self._text(rest)}"

    def _text(self, text: str) -> str:
        """A literal, in which a marker that is a token must be that token."""
        parts = filter(None, self._markers.split(text))
        ids = self._marker_ids
        return " ".join(f"<[{ids[part]}]>" if part in ids else _quoted(part) for part in parts)

    def _json(self, schema: Any) -> str:
        return self._part("json_schema", schemas.prepare(schema, self.unenforced))

    def _part(self, kind: str, source: Any) -> str:
        part = {"name": f"part{len(self._parts)}", kind: source}
        return f"@{self._parts.setdefault(json.dumps(source), part)['name']}"

    def _rule(self, expression: str, *, lazy: bool = False) -> str:
        name = f"rule{len(self._rules)}"
        head = f"{name}[lazy]" if lazy else name
        return re.split(r"\W", self._rules.setdefault(expression, f"{head}: {expression}"))[0]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"
