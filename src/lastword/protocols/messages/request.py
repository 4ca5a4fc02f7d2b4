"""A Messages request."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import (
    Attachment,
    Constraint,
    Delivery,
    Envelope,
    Generation,
    Input,
    Message,
    Origin,
    Request,
    Role,
    Sampling,
    Tool,
    ToolCall,
    ToolChoice,
)
from lastword.protocols import thinking
from lastword.protocols.codec import (
    Count,
    Effort,
    Fraction,
    Temperature,
    TopK,
    convert,
    encode,
    stops,
)

NAME = "messages"
_BILLING = "x-anthropic-billing-header:"
"""Starts a system block that changes between conversations, and would spoil any shared prefix."""


class _Block(Struct):
    type: str
    text: str | None = None
    source: Json | str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] | None = None


class _Tool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    @property
    def is_the_callers(self) -> bool:
        """If not, it is a tool that Anthropic's own servers define or run."""
        return self.type in (None, "custom")

    def read(self) -> Tool:
        return Tool(self.name or "", self.description, self.input_schema, bool(self.strict))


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


class _Request(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    model: str | None = None
    max_tokens: Count | None = None
    system: str | list[Json] | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    temperature: Temperature | None = None
    top_p: Fraction | None = None
    top_k: TopK | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    chat_template_kwargs: Json | None = None
    mcp_servers: list[Any] | None = None


_CHOICES = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}


def read(body: Json, *, counting: bool = False) -> Request:
    wire = convert(body, _Request)
    if wire.max_tokens is None and not counting:
        raise RequestError("max_tokens is required", "max_tokens")
    system = system_parts(wire.system)
    messages = [Message("system", system)] if system else []
    messages += [each for message in wire.messages for each in _messages(message)]
    given = Input(
        messages=tuple(messages),
        tools=tuple(tool.read() for tool in wire.tools or () if tool.is_the_callers),
        template_arguments=wire.chat_template_kwargs or {},
        prefill=messages[-1].role == "assistant" and not messages[-1].calls,
    )
    envelope = Envelope(model=wire.model or "", origin=Origin(NAME, body))
    return Request(given, _generation(wire), Delivery(stream=bool(wire.stream)), envelope)


def system_parts(system: Any) -> tuple[str | Attachment, ...]:
    return tuple(p for p in _parts(system) if not (isinstance(p, str) and p.startswith(_BILLING)))


def has_own_content(blocks: list[Json]) -> bool:
    """Whether a turn is more than its tool results."""
    return not blocks or any(block.get("type") != "tool_result" for block in blocks)


def _generation(wire: _Request) -> Generation:
    server_tools = [f"tools of type {t.type}" for t in wire.tools or () if not t.is_the_callers]
    choice = wire.tool_choice or _ToolChoice("auto")
    config, think = wire.output_config or _OutputConfig(), wire.thinking or _Thinking("adaptive")
    format_ = config.format or wire.output_format
    return Generation(
        sampling=Sampling(wire.temperature, wire.top_k, wire.top_p),
        max_tokens=wire.max_tokens,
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
        foreign=(*server_tools, "mcp_servers") if wire.mcp_servers else tuple(server_tools),
    )


def _blocks(content: Any) -> list[_Block]:
    if isinstance(content, str):
        return [_Block("text", content)]
    return convert(content or [], list[_Block], "messages")


def _parts(content: Any) -> tuple[str | Attachment, ...]:
    return tuple(part for block in _blocks(content) for part in _block_parts(block))


def _block_parts(block: _Block) -> tuple[str | Attachment, ...]:
    source = block.source if isinstance(block.source, dict) else {}
    match block.type, source.get("type"):
        case "text", _:
            return (block.text,) if block.text else ()
        case "document", "text":
            return (str(source.get("data")),)
        case "image", "base64":
            return (
                Attachment("image", f"data:{source.get('media_type')};base64,{source.get('data')}"),
            )
        case "image", "url":
            return (Attachment("image", str(source.get("url"))),)
        case _:
            return (Attachment(block.type),)


def _messages(message: _Message) -> Iterator[Message]:
    """Tool results become messages of their own, ahead of the rest of the turn."""
    role: Role = message.role
    parts: list[str | Attachment] = []
    thoughts, calls = [], []
    for index, block in enumerate(_blocks(message.content)):
        if block.type == "tool_result":
            result = _parts(block.content)
            marked = ("Error:", *result) if block.is_error else result
            yield Message("tool", marked, call_id=block.tool_use_id or "")
        elif block.type == "tool_use":
            calls.append(
                ToolCall(block.id or "", block.name or "", encode(block.input or {}).decode())
            )
        elif block.type in ("thinking", "redacted_thinking") and isinstance(message.content, list):
            thoughts.append(thinking.read(message.content[index]))
        else:
            parts += _block_parts(block)
    if not isinstance(message.content, list) or has_own_content(message.content):
        yield Message(role, tuple(parts), tuple(thoughts), tuple(calls))
