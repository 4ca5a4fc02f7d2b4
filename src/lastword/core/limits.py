"""What a request may ask for. Anything past a limit is refused, never trimmed."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.request import Request

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_Size = Annotated[int, Meta(ge=1)]


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    body_bytes: _Size = 32 << 20
    body_brackets: _Size = 250_000
    body_commas: _Size = 4_000_000
    body_depth: _Size = 200
    stops: _Size = 64
    stop_length: _Size = 1024
    n: _Size = 128
    prompts: _Size = 256
    top_logprobs: _Size = 20
    schema_bytes: _Size = 1 << 20
    schema_depth: _Size = 64
    waiting_requests: _Size = 1024
    open_requests: _Size = 4096
    request_memory_bytes: _Size = 1 << 30
    client_seconds: Annotated[float, Meta(gt=0)] = 75
    upstream_event_bytes: _Size = 16 << 20

    def check(self, request: Request) -> None:
        """Raise a `RequestError` that names the field, if no backend should see the request."""
        _within("stop", len(request.stop), self.stops, "sequences")
        _within("stop", max(map(len, request.stop), default=0), self.stop_length, "characters")
        _within("n", request.n, self.n, "choices")
        _within("prompt", len(request.prompts), self.prompts, "prompts")
        _within("logprobs", request.logprobs or 0, self.top_logprobs, "alternatives")
        if request.max_tokens is not None and request.min_tokens > request.max_tokens:
            raise RequestError("min_tokens is greater than max_tokens", "min_tokens")
        if request.constraint:
            self._check_schema(request.constraint.param, request.constraint.source)
        if request.template_arguments:
            within_depth("chat_template_kwargs", request.template_arguments, self.schema_depth)
        for tool in request.tools:
            if not TOOL_NAME.fullmatch(tool.name):
                message = "a tool's name needs 1 to 128 letters, digits or characters of _-.:/"
                raise RequestError(f"{message}, unlike {tool.name[:140]!r}", "tools")
            self._check_schema("tools", tool.parameters)
        if len({tool.name for tool in request.tools}) < len(request.tools):
            raise RequestError("two tools have the same name", "tools")
        if request.tool_choice.forced and not request.callable_tools:
            wanted = repr(request.allowed_tools[0]) if request.allowed_tools else "a call"
            raise RequestError(f"tool_choice asks for {wanted}, but tools lacks it", "tool_choice")

    def _check_schema(self, param: str, schema: Any) -> None:
        _within(param, len(msgspec.json.encode(schema)), self.schema_bytes, "bytes")
        within_depth(param, schema, self.schema_depth)


def _within(param: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise RequestError(f"{param} has {size} {unit}; the limit is {limit}", param)


def within_depth(param: str, value: Any, limit: int) -> None:
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        if depth > limit:
            raise RequestError(f"{param} is nested deeper than the limit of {limit} levels", param)
        level = [
            child for item in level for child in (item.values() if isinstance(item, dict) else item)
        ]
