"""A Messages request."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import (
    Constraint,
    Delivery,
    Envelope,
    Generation,
    Input,
    Message,
    Origin,
    Request,
    Tool,
    ToolChoice,
)
from lastword.protocols import foreign
from lastword.protocols.codec import Count, Effort, convert, encode, stops
from lastword.protocols.messages import blocks
from lastword.protocols.sampling import SamplingOptions, TokenLimit, token_limit

NAME = "messages"
_FOREIGN: foreign.Neutral = {
    **foreign.OTHER_SERVERS,
    **foreign.CHAT_ONLY,
    **dict.fromkeys(("mcp_servers", "container", "compaction", "thread", "fallbacks"), ()),
    "resumption": ({"type": "disabled"},),
}


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] | None = None


class _Tool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None

    @property
    def is_the_callers(self) -> bool:
        """If not, it is a tool that Anthropic's own servers define or run."""
        return self.type in (None, "custom")

    def read(self) -> Tool:
        description = self.description
        if self.input_examples:
            examples = f"Example inputs: {encode(self.input_examples).decode()}"
            description = f"{description}\n\n{examples}" if description else examples
        return Tool(self.name or "", description, self.input_schema, bool(self.strict))


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    format: _Format | None = None
    effort: Effort | None = None


class _ContextManagement(Struct):
    edits: list[Json] | None = None

    @property
    def changes_the_prompt(self) -> bool:
        """Past thinking is left to the model's template, which keeps it or not as it was trained."""
        kinds = (str(edit.get("type")) for edit in self.edits or ())
        return any(not kind.startswith("clear_thinking") for kind in kinds)


class _Request(SamplingOptions, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    max_tokens: TokenLimit | None = None
    system: str | list[Json] | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    chat_template_kwargs: Json | None = None
    context_management: _ContextManagement | None = None


_CHOICES = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}


def read(body: Json, *, counting: bool = False) -> Request:
    wire = convert(body, _Request)
    if wire.max_tokens is None and not counting:
        raise RequestError("max_tokens is required", "max_tokens")
    system = blocks.system_parts(wire.system)
    messages = [Message("system", system)] if system else []
    messages += [
        each for turn in wire.messages for each in blocks.messages(turn.role, turn.content)
    ]
    given = Input(
        messages=tuple(messages),
        tools=tuple(tool.read() for tool in wire.tools or () if tool.is_the_callers),
        template_arguments=wire.chat_template_kwargs or {},
        prefill=messages[-1].role == "assistant" and not messages[-1].calls,
    )
    envelope = Envelope(model=wire.model or "", origin=Origin(NAME, body))
    return Request(given, _generation(wire, body), Delivery(stream=bool(wire.stream)), envelope)


def _generation(wire: _Request, body: Json) -> Generation:
    server_tools = [f"tools of type {t.type}" for t in wire.tools or () if not t.is_the_callers]
    choice = wire.tool_choice or _ToolChoice("auto")
    config, think = wire.output_config or _OutputConfig(), wire.thinking or _Thinking("adaptive")
    format_ = config.format or wire.output_format
    return Generation(
        sampling=wire.sampling(),
        repetition_detection=wire.repetition_detection,
        max_tokens=token_limit("max_tokens", wire.max_tokens, is_required=True),
        stop=stops(wire.stop_sequences),
        constraint=Constraint("json", format_.schema, True, "output_config") if format_ else None,
        # A forced call may be to a server tool, which only a Messages upstream knows of.
        tool_choice=ToolChoice.AUTO if server_tools else ToolChoice(_CHOICES[choice.type]),
        allowed_tools=(choice.name or "",) if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        thinking={"enabled": True, "disabled": False}.get(think.type),
        thinking_budget=think.budget_tokens,
        reasoning_effort=config.effort,
        show_reasoning=think.display != "omitted",
        foreign=(*server_tools, *_foreign_fields(wire, body)),
    )


def _foreign_fields(wire: _Request, body: Json) -> Iterator[str]:
    yield from foreign.fields_set(body, _FOREIGN)
    if wire.context_management and wire.context_management.changes_the_prompt:
        yield "context_management"
    if any(blocks.asks_for_citations(turn.content) for turn in wire.messages):
        yield "citations"
