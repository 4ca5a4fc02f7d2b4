"""What a request may ask for. Anything past a limit is refused, never trimmed."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.request import Request

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
Size = Annotated[int, Meta(ge=1)]


class RequestLimits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Those that hold wherever a request comes from. `server.limits.Limits` adds HTTP's."""

    stops: Size = 64
    stop_length: Size = 1024
    n: Size = 128
    prompts: Size = 256
    texts: Size = 2048
    top_logprobs: Size = 20
    schema_bytes: Size = 1 << 20
    schema_depth: Size = 64
    waiting_requests: Size = 1024

    def check(self, request: Request) -> None:
        """Raise a `RequestError` that names the field, if no model should see the request."""
        given, generation = request.input, request.generation
        _within("stop", len(generation.stop), self.stops, "sequences")
        _within("stop", max(map(len, generation.stop), default=0), self.stop_length, "characters")
        _within("n", generation.n, self.n, "choices")
        if request.task:
            _within(given.texts_param, len(given.prompts), self.texts, "texts")
        else:
            _within("prompt", len(given.prompts), self.prompts, "prompts")
        _within("logprobs", generation.logprobs or 0, self.top_logprobs, "alternatives")
        if generation.max_tokens is not None and generation.min_tokens > generation.max_tokens:
            raise RequestError("min_tokens is greater than max_tokens", "min_tokens")
        if generation.constraint:
            self._check_schema(generation.constraint.param, generation.constraint.source)
        if given.template_arguments:
            within_depth("chat_template_kwargs", given.template_arguments, self.schema_depth)
        self._check_tools(request)

    def _check_tools(self, request: Request) -> None:
        tools, allowed = request.input.tools, request.generation.allowed_tools
        for tool in tools:
            if not TOOL_NAME.fullmatch(tool.name):
                message = "a tool's name needs 1 to 128 letters, digits or characters of _-.:/"
                raise RequestError(f"{message}, unlike {tool.name[:140]!r}", "tools")
            self._check_schema("tools", tool.parameters)
        if len({tool.name for tool in tools}) < len(tools):
            raise RequestError("two tools have the same name", "tools")
        if request.generation.tool_choice.forced and not request.callable_tools:
            wanted = repr(allowed[0]) if allowed else "a call"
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
