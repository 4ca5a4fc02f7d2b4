"""A Responses request."""

import base64
from collections.abc import Iterator, Mapping
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import (
    Attachment,
    Delivery,
    Envelope,
    Generation,
    Input,
    Message,
    Origin,
    Request,
    Thought,
    Tool,
    ToolCall,
    ToolChoice,
)
from lastword.protocols import foreign, openai
from lastword.protocols.codec import Count, Effort, convert, effort_fields, encode
from lastword.protocols.responses import builtin_tools
from lastword.protocols.sampling import SamplingOptions, TokenLimit, token_limit

_FOREIGN: foreign.Neutral = {
    **foreign.OTHER_SERVERS,
    **foreign.CHAT_ONLY,
    **dict.fromkeys(("max_tokens", "context_management"), ()),
}
_WITH_TOOLS = ("additional_tools", "tool_search_output")
"""Items whose tools are offered beside the request's own."""
_OUR_PREFIX = "lastword1:"
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
"""A custom tool takes raw text. Models know only JSON calls, so it is offered as one string."""


class _Part(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None

    def read(self) -> str | Attachment:
        text = self.refusal or self.text
        return Attachment(self.type or "", self.image_url) if text is None else text


class _Item(Struct):
    type: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None


class _Tool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: "list[_Tool] | None" = None
    mode: Literal["auto", "required"] | None = None


class _Format(openai.NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class _Request(SamplingOptions, kw_only=True):
    input: str | list[_Item] | None = None
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    top_logprobs: Count | None = None
    include: list[str] | None = None
    stream: bool | None = None
    store: bool | None = None
    background: bool | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    chat_template_kwargs: Json | None = None


class Offered(NamedTuple):
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    name: str
    namespace: str | None
    custom: bool
    has_grammar: bool


def offered_tools(body: Mapping[str, Any]) -> list[Offered]:
    """Hosted tools, such as web search, are not offered: some clients list them by default."""

    def walk(tools: list[_Tool] | None, namespace: str | None) -> Iterator[Offered]:
        for wire in tools or ():
            name = wire.name or ""
            tool = Tool(
                _flat(namespace, name), wire.description, wire.parameters, bool(wire.strict)
            )
            if wire.type == "namespace":
                yield from walk(wire.tools, name)
            elif wire.type == "function":
                yield Offered(tool, name, namespace, custom=False, has_grammar=False)
            elif wire.type == "custom":
                text = wire.description or ""
                if grammar := (wire.format or {}).get("definition"):
                    text += f"\n\nThe input must match this grammar:\n{grammar}"
                tool = Tool(tool.name, text, _CUSTOM_SCHEMA, strict=True, freeform=True)
                yield Offered(tool, name, namespace, custom=True, has_grammar=bool(grammar))

    offered = list(walk(convert(body.get("tools") or [], list[_Tool], "tools"), None))
    items = body["input"] if isinstance(body.get("input"), list) else ()
    listed = (item.get("tools") or [] for item in items if item.get("type") in _WITH_TOOLS)
    added = (each for tools in listed for each in walk(convert(tools, list[_Tool], "input"), None))
    declared = {each.tool.name for each in offered}
    latest = {each.tool.name: each for each in added if each.tool.name not in declared}
    return [*offered, *latest.values()]


def _flat(namespace: str | None, name: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name or ""


def read(body: Json) -> Request:
    wire = convert(body, _Request)
    for name in ("conversation", "prompt"):
        if body.get(name):
            raise RequestError(f"{name} is not supported", name)
    if wire.background and wire.store is False:
        raise RequestError("a background response is stored, so store cannot be false", "store")
    messages = _turns([each for its_own in _item_messages(wire, body) for each in its_own])
    if not messages:
        raise RequestError("input is empty", "input")
    format_ = wire.text and wire.text.format
    constraint = None
    if format_ and format_.type != "text":
        constraint = openai.schema_constraint(format_.type, format_, "text")
    scored = wire.top_logprobs or "message.output_text.logprobs" in (wire.include or ())
    given = Input(
        messages=tuple(messages),
        tools=tuple(offered.tool for offered in offered_tools(body)),
        template_arguments=wire.chat_template_kwargs or {},
    )
    generation = Generation(
        parallel_calls=wire.parallel_tool_calls is not False,
        constraint=constraint,
        sampling=wire.sampling(),
        repetition_detection=wire.repetition_detection,
        max_tokens=token_limit("max_output_tokens", wire.max_output_tokens),
        foreign=tuple(foreign.fields_set(body, _FOREIGN)),
        logprobs=(wire.top_logprobs or 0) if scored else None,
        **effort_fields(wire.reasoning.effort if wire.reasoning else None),
        **_tool_choice(wire.tool_choice),
    )
    envelope = Envelope(model=wire.model or "", origin=Origin("responses", body))
    delivery = Delivery(stream=bool(wire.stream), background=bool(wire.background))
    return Request(given, generation, delivery, envelope)


def _tool_choice(choice: str | _Tool | None) -> Json:
    if not isinstance(choice, _Tool):
        return {"tool_choice": ToolChoice(choice or "auto")}
    if choice.type == "allowed_tools":
        names = tuple(tool.name or "" for tool in choice.tools or ())
        return {"tool_choice": ToolChoice(choice.mode or "auto"), "allowed_tools": names}
    return {"tool_choice": ToolChoice.NAMED, "allowed_tools": (choice.name or choice.type,)}


def _parts(content: str | list[_Part] | None) -> tuple[str | Attachment, ...]:
    return (content,) if isinstance(content, str) else tuple(part.read() for part in content or ())


def _message(item: _Item) -> Message:
    name, call_id = _flat(item.namespace, item.name), item.call_id or ""
    match item.type:
        case "message" | None if item.role:
            return Message(
                "system" if item.role == "developer" else item.role, _parts(item.content)
            )
        case "reasoning":
            shown = Message("assistant", _parts(item.content or item.summary)).text
            return Message(
                "assistant", thoughts=(decrypted(item.encrypted_content) or Thought(shown),)
            )
        case "function_call" | "custom_tool_call":
            given = item.arguments if item.type == "function_call" else {"input": item.input}
            arguments = given if isinstance(given, str) else encode(given or {}).decode()
            return Message("assistant", calls=(ToolCall(call_id, name, arguments),))
        case "function_call_output" | "custom_tool_call_output":
            output = (
                item.output
                if isinstance(item.output, str)
                else convert(item.output or [], list[_Part], "input")
            )
            return Message("tool", _parts(output), call_id=call_id)
        case "computer_call_output":
            return Message("tool", (convert(item.output, _Part, "input").read(),), call_id=call_id)
        case _:
            raise RequestError(
                f"input holds an item of type {item.type!r}, which is not supported", "input"
            )


def is_shown_as_json(kind: str | None) -> bool:
    """Whether the model reads every field of such an item. A screenshot is an image instead."""
    return builtin_tools.is_builtin(kind) and kind != "computer_call_output"


def _item_messages(wire: _Request, body: Mapping[str, Any]) -> list[list[Message]]:
    """Those of the instructions, if there are any, and then those of each item."""
    found = [[Message("system", (wire.instructions,))]] if wire.instructions else []
    if isinstance(wire.input, str):
        return [*found, [Message("user", (wire.input,))]]
    for index, item in enumerate(wire.input or ()):
        if is_shown_as_json(item.type):
            found.append(builtin_tools.messages(body["input"][index]))
        else:
            found.append([] if item.type == "additional_tools" else [_message(item)])
    return found


def _numbers(items: list[Message]) -> list[int]:
    """The items of one assistant turn are one message, and so are the leading system ones."""
    numbers = [0] if items else []
    for before, item in pairwise(items):
        is_leading_system = item.role == "system" and numbers[-1] == 0
        joins = before.role == item.role and (item.role == "assistant" or is_leading_system)
        numbers.append(numbers[-1] if joins else numbers[-1] + 1)
    return numbers


def message_numbers(body: Mapping[str, Any]) -> list[int]:
    """The last message that the instructions, and then each item, become part of."""
    by_item = _item_messages(convert(body, _Request), body)
    numbers = _numbers([each for its_own in by_item for each in its_own])
    return [numbers[max(end - 1, 0)] for end in accumulate(map(len, by_item))]


def _turns(items: list[Message]) -> list[Message]:
    turns = []
    for _, group in groupby(zip(_numbers(items), items, strict=True), lambda pair: pair[0]):
        run = [item for _, item in group]
        parts = tuple(part for item in run for part in item.parts)
        thoughts = tuple(thought for item in run for thought in item.thoughts)
        calls = tuple(call for item in run for call in item.calls)
        turns.append(Message(run[0].role, parts, thoughts, calls, run[0].call_id))
    return turns


def encrypted_content(thought: Thought) -> str:
    """For clients that keep the history. It is opaque, not secret."""
    return _OUR_PREFIX + base64.b64encode(encode(thought)).decode()


def decrypted(content: str | None) -> Thought | None:
    if not content or not content.startswith(_OUR_PREFIX):
        return None
    try:
        return msgspec.json.decode(
            base64.b64decode(content.removeprefix(_OUR_PREFIX)), type=Thought
        )
    except (ValueError, msgspec.DecodeError):
        raise RequestError("a reasoning item's encrypted_content is damaged", "input") from None
