"""OpenAI's Chat Completions, as a server speaks it."""

from collections import defaultdict
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Event,
    Extra,
    Json,
    Reasoning,
    ReasoningSignature,
    Refusal,
    Text,
    TokenLogprob,
)
from lastword.core.fold import Choice, Result
from lastword.core.request import (
    Attachment,
    Message,
    Origin,
    Request,
    Thought,
    Tool,
    ToolCall,
    ToolChoice,
)
from lastword.protocols import openai, thinking
from lastword.protocols.codec import Codec, Count, Effort, convert, effort_fields, encode

Budget = Annotated[int, Meta(ge=-1)]


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Json | str | None = None

    def read(self) -> str | Attachment:
        if self.type in ("text", "refusal"):
            return self.text or self.refusal or ""
        url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        return Attachment(self.type, url if isinstance(url, str) else None)


class _CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class _Call(Struct):
    function: _CalledFunction
    id: str | None = None

    def read(self) -> ToolCall:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else encode(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text)


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part | str] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking_blocks: list[Json] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    prefix: bool | None = None

    def read(self) -> Message:
        content = self.content or self.refusal or []
        parts = [content] if isinstance(content, str) else content
        role, reasoning = self.role, self.reasoning_content or self.reasoning
        thoughts = tuple(thinking.read(block) for block in self.thinking_blocks or ())
        thoughts = thoughts or ((Thought(reasoning),) if reasoning else ())
        return Message(
            "system" if role == "developer" else "tool" if role == "function" else role,
            tuple(part if isinstance(part, str) else part.read() for part in parts),
            thoughts,
            tuple(call.read() for call in self.tool_calls or ()),
            self.tool_call_id or "",
            self.name,
        )


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list["_Named"]


class _Named(Struct):
    function: _Function | None = None
    allowed_tools: _Allowed | None = None


class ChatRequest(openai.Options, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[Json] | None = None
    tool_choice: ToolChoice | _Named | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Effort | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: Budget | None = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None


def read(body: Json) -> Request:
    wire = convert(body, ChatRequest)
    foreign = ["echo"] if wire.echo else []
    tools = []
    for index, declared in enumerate(wire.tools or ()):
        if declared.get("type") not in ("function", None):
            foreign.append(f"tools of type {declared['type']}")
            continue
        f = convert(declared.get("function"), _Function, f"tools[{index}].function")
        tools.append(Tool(f.name, f.description, f.parameters, bool(f.strict), declared))
    if wire.continue_final_message and wire.messages[-1].role != "assistant":
        message = "continue_final_message needs a last message from the assistant"
        raise RequestError(message, "continue_final_message")
    is_prefix = wire.messages[-1].role == "assistant" and wire.messages[-1].prefix
    budgets = (
        wire.thinking_token_budget,
        wire.reasoning_budget_tokens,
        wire.thinking_budget_tokens,
    )
    return wire.request(
        Origin("chat", body),
        foreign,
        messages=tuple(message.read() for message in wire.messages),
        prefill=bool(wire.continue_final_message or is_prefix),
        open_turn=wire.add_generation_prompt is not False,
        template_arguments=wire.chat_template_kwargs or {},
        tools=tuple(tools),
        parallel_calls=wire.parallel_tool_calls is not False,
        logprobs=wire.top_logprobs or (0 if wire.logprobs else None),
        **effort_fields(wire.reasoning_effort),
        show_reasoning=wire.include_reasoning is not False,
        thinking_budget=next((b for b in budgets if b is not None and b >= 0), None),
        **_tool_choice(wire.tool_choice),
    )


def _tool_choice(choice: ToolChoice | _Named | None) -> dict[str, Any]:
    if not isinstance(choice, _Named):
        return {"tool_choice": choice or ToolChoice.AUTO}
    if allowed := choice.allowed_tools:
        names = tuple(tool.function.name for tool in allowed.tools if tool.function)
        return {"tool_choice": ToolChoice(allowed.mode), "allowed_tools": names}
    if not choice.function:
        raise RequestError("tool_choice must name a function", "tool_choice")
    return {"tool_choice": ToolChoice.NAMED, "allowed_tools": (choice.function.name,)}


def logprobs_body(entries: list[TokenLogprob]) -> list[Json]:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}

    return [
        entry(e.token, e.logprob) | {"top_logprobs": [entry(*pair) for pair in e.top]}
        for e in entries
    ]


def call_body(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def message_body(message: Message) -> Json:
    """Its text, without any attachments."""
    body: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        body["tool_call_id"] = message.call_id
    if message.calls:
        body["tool_calls"] = [call_body(c.id, c.name, c.arguments) for c in message.calls]
    return body | _reasoning_body(message.reasoning) if message.reasoning else body


def _reasoning_body(text: str) -> Json:
    return {"reasoning_content": text, "reasoning": text}  # Clients are split between the names.


class _Thoughts:
    """Signed reasoning also goes out as `thinking_blocks`, which a client can send back."""

    def __init__(self) -> None:
        self.blocks: list[Json] = []
        self._unsigned: list[str] = []

    def add(self, event: Reasoning | ReasoningSignature) -> Json:
        if isinstance(event, Reasoning):
            self._unsigned.append(event.text)
            return _reasoning_body(event.text)
        thought = Thought("".join(self._unsigned), event.signature, event.redacted)
        self._unsigned.clear()
        self.blocks.append({"index": len(self.blocks), **thinking.block(thought)})
        return {"thinking_blocks": self.blocks[-1:]}


class Writer(openai.ChunkWriter):
    def __init__(self, request: Request) -> None:
        super().__init__(request, openai.envelope(request, "chatcmpl", "chat.completion.chunk"))
        self._thoughts: defaultdict[int, _Thoughts] = defaultdict(_Thoughts)

    def _empty(self) -> Json:
        return {"delta": {}}

    def _opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _body(self, event: Event) -> Json | None:
        delta: Json
        match event:
            case Text():
                delta = {"content": event.text}
            case Reasoning() | ReasoningSignature() if self._request.show_reasoning:
                delta = self._thoughts[event.choice].add(event)
            case CallStart():
                delta = {
                    "tool_calls": [{"index": event.index, **call_body(event.id, event.name, "")}]
                }
            case CallArguments():
                delta = {
                    "tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]
                }
            case Refusal():
                delta = {"refusal": event.text}
            case Extra(protocol=openai.FAMILY, place="message"):
                delta = event.fields
            case _:
                return None
        return {"delta": delta}

    def _logprobs_body(self, choice: int, entries: list[TokenLogprob]) -> Json:
        return {"content": logprobs_body(entries), "refusal": None}


def reply(request: Request, result: Result) -> Json:
    def body(choice: Choice) -> Json:
        content = choice.text or (None if choice.tool_calls or choice.refusal else "")
        message = openai.extras(choice, "message") | {"role": "assistant", "content": content}
        message["refusal"], thoughts = choice.refusal or None, _Thoughts()
        for event in choice.events:
            if isinstance(event, Reasoning | ReasoningSignature):
                thoughts.add(event)
        if thoughts.blocks and request.show_reasoning:
            message["thinking_blocks"] = thoughts.blocks
        if choice.reasoning and request.show_reasoning:
            message |= _reasoning_body(choice.reasoning)
        if choice.tool_calls:
            message["tool_calls"] = [
                call_body(c.id, c.name, c.arguments) for c in choice.tool_calls
            ]
        logprobs = {"content": logprobs_body(choice.logprobs), "refusal": None}
        return {"message": message, "logprobs": None if request.logprobs is None else logprobs}

    head = openai.envelope(request, "chatcmpl", "chat.completion")
    return openai.whole_reply(head, result, map(body, result.choices))


CODEC = Codec(read, Writer, reply, openai.error_body)
