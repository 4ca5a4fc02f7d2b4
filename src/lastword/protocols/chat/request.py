"""A Chat Completions request."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.events import (
    Json,
)
from lastword.core.request import (
    Attachment,
    Input,
    Message,
    Origin,
    Request,
    Thought,
    Tool,
    ToolCall,
    ToolChoice,
)
from lastword.protocols import openai, thinking
from lastword.protocols.chat.reply import call_body, reasoning_body
from lastword.protocols.codec import Count, Effort, convert, effort_fields, encode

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
    function_call: _CalledFunction | None = None
    tool_call_id: str | None = None
    name: str | None = None
    prefix: bool | None = None

    def read(self, index: int) -> Message:
        """A function's call has no id, so it gets one from its place. Its result comes next."""
        calls = self.tool_calls or []
        if self.function_call:
            calls = [_Call(self.function_call, f"call_{index}"), *calls]
        answered = f"call_{index - 1}" if self.role == "function" else ""
        content = self.content or self.refusal or []
        parts = [content] if isinstance(content, str) else content
        role, reasoning = self.role, self.reasoning_content or self.reasoning
        thoughts = tuple(thinking.read(block) for block in self.thinking_blocks or ())
        thoughts = thoughts or ((Thought(reasoning),) if reasoning else ())
        return Message(
            "system" if role == "developer" else "tool" if role == "function" else role,
            tuple(part if isinstance(part, str) else part.read() for part in parts),
            thoughts,
            tuple(call.read() for call in calls),
            self.tool_call_id or answered,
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
    functions: list[Json] | None = None
    function_call: Literal["auto", "none"] | _Function | None = None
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
    if wire.functions:
        _functions_as_tools(wire)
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
    given = Input(
        messages=tuple(message.read(index) for index, message in enumerate(wire.messages)),
        tools=tuple(tools),
        template_arguments=wire.chat_template_kwargs or {},
        prefill=bool(wire.continue_final_message or is_prefix),
        open_turn=wire.add_generation_prompt is not False,
    )
    request = wire.request(
        Origin("chat", body),
        given,
        foreign,
        parallel_calls=wire.parallel_tool_calls is not False,
        logprobs=wire.top_logprobs or (0 if wire.logprobs else None),
        **_reasoning(wire, body),
        **_tool_choice(wire.tool_choice),
    )
    return request.with_delivery(as_function_call=True) if wire.functions else request


def _functions_as_tools(wire: ChatRequest) -> None:
    if wire.tools:
        raise RequestError("give either tools or functions", "functions")
    wire.tools = [{"type": "function", "function": each} for each in wire.functions or ()]
    wire.parallel_tool_calls = False
    if isinstance(wire.function_call, _Function):
        wire.tool_choice = _Named(wire.function_call)
    elif wire.function_call:
        wire.tool_choice = ToolChoice(wire.function_call)


def _reasoning(wire: ChatRequest, body: Json) -> Json:
    """Other vendors' spellings count where ours are absent. Any other shape is an unknown field."""
    theirs: Json = {}
    for name in ("thinking", "reasoning"):
        if isinstance(body.get(name), dict):
            theirs |= body[name]
    effort = wire.reasoning_effort
    if not effort and theirs.get("effort") in get_args(Effort):
        effort = theirs["effort"]
    fields = effort_fields(effort)
    if not effort:
        by_type = {"enabled": True, "disabled": False}.get(str(theirs.get("type")))
        switches = body.get("enable_thinking"), theirs.get("enabled"), by_type
        fields["thinking"] = next((each for each in switches if isinstance(each, bool)), None)
    budgets = (
        wire.thinking_token_budget,
        wire.reasoning_budget_tokens,
        wire.thinking_budget_tokens,
        theirs.get("budget_tokens"),
        theirs.get("max_tokens"),
    )
    budget = next((each for each in budgets if isinstance(each, int) and each >= 0), None)
    is_hidden = wire.include_reasoning is False or theirs.get("exclude") is True
    return fields | {"thinking_budget": budget, "show_reasoning": not is_hidden}


def _tool_choice(choice: ToolChoice | _Named | None) -> dict[str, Any]:
    if not isinstance(choice, _Named):
        return {"tool_choice": choice or ToolChoice.AUTO}
    if allowed := choice.allowed_tools:
        names = tuple(tool.function.name for tool in allowed.tools if tool.function)
        return {"tool_choice": ToolChoice(allowed.mode), "allowed_tools": names}
    if not choice.function:
        raise RequestError("tool_choice must name a function", "tool_choice")
    return {"tool_choice": ToolChoice.NAMED, "allowed_tools": (choice.function.name,)}


def message_body(message: Message) -> Json:
    """The other direction, for upstreams and detectors: a message without its attachments."""
    body: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        body["tool_call_id"] = message.call_id
    if message.calls:
        body["tool_calls"] = [call_body(c.id, c.name, c.arguments) for c in message.calls]
    return body | reasoning_body(message.reasoning) if message.reasoning else body
