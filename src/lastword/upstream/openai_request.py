"""A request for a Chat or Completions upstream."""

from itertools import pairwise

import msgspec

from lastword.core.events import Json
from lastword.core.request import Attachment, Constraint, Message, Request, Tool, ToolChoice
from lastword.protocols.chat.reply import call_body
from lastword.protocols.chat.request import message_body
from lastword.settings import UpstreamSettings
from lastword.upstream.dialect import image_url, present, refuse, without


def path(request: Request) -> str:
    return "/completions" if request.input.prompts else "/chat/completions"


def headers(_: Request | None, key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def streaming(request: Request) -> Json:
    running = {"continuous_usage_stats": True} if request.delivery.running_usage else {}
    return {"stream": True, "stream_options": {"include_usage": True, **running}}


def body(request: Request, settings: UpstreamSettings) -> Json:
    if request.envelope.origin.protocol in ("chat", "completions"):
        own = ("model", "stream", "stream_options", "stop", "include_stop_str_in_output")
        refuse((name for name in request.generation.foreign if name.startswith("tools")), "Chat")
        fields = without(request.envelope.origin.body, *own)
        if request.input.messages:
            fields["messages"] = list(
                map(_with_whole_calls, fields["messages"], request.input.messages)
            )
        if request.generation.constraint and (fields.get("response_format") or {}).get("schema"):
            fields["response_format"] = _response_format(
                request.generation.constraint
            )  # Few know that form.
    else:
        fields = _translated(request)
    # An upstream may stop inside reasoning, lose the text that it held back, and need not name the
    # match. But only it knows where the echo of a prompt of token ids ends.
    blind = request.generation.echo and not all(
        isinstance(prompt, str) for prompt in request.input.prompts
    )
    if (
        request.text_stops
        and (blind or settings.forward_stops)
        and not request.generation.include_stop
    ):
        fields["stop"] = request.text_stops
    return fields


def _with_whole_calls(entry: Json, message: Message) -> Json:
    if all(call.parsed() is not None for call in message.calls):
        return entry
    calls = [
        call_body(c.id, c.name, msgspec.json.encode(c.as_object()).decode()) for c in message.calls
    ]
    return entry | {"tool_calls": calls}


def _entries(messages: tuple[Message, ...]) -> list[Json]:
    """Many templates refuse or drop a system turn that comes late, so it becomes the user's."""
    entries = [_with_whole_calls(_entry(message), message) for message in messages]
    for before, entry in pairwise(entries):
        if entry["role"] == "system" and before["role"] != "system":
            entry["role"] = "user"
    return _images_after_results(entries)


def _translated(request: Request) -> Json:
    refuse(request.generation.foreign, "Chat")
    arguments = present(
        enable_thinking=request.generation.thinking
        if not request.generation.reasoning_effort or request.generation.thinking is False
        else None
    )
    fields = present(
        messages=_entries(request.input.messages),
        max_tokens=request.generation.max_tokens,
        reasoning_effort=request.generation.reasoning_effort,
        thinking_token_budget=request.generation.thinking_budget,
        chat_template_kwargs={**arguments, **request.input.template_arguments} or None,
        **msgspec.to_builtins(request.generation.sampling),
    )
    if request.input.prefill:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if request.generation.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": request.generation.logprobs}
    if request.generation.constraint:
        fields["response_format"] = _response_format(request.generation.constraint)
    if request.input.tools:
        fields |= _tool_fields(request)
    return fields


def _response_format(constraint: Constraint) -> Json:
    named = {"name": "answer", "schema": constraint.source, "strict": constraint.strict}
    return {"type": "json_schema", "json_schema": named}


def _tool_fields(request: Request) -> Json:
    def declared(tool: Tool) -> Json:
        strict = {"strict": True} if tool.strict else {}
        return {"type": "function", "function": tool.declaration()["function"] | strict}

    tools = request.callable_tools or request.input.tools
    fields: Json = {"tools": list(map(declared, tools))}
    if request.generation.tool_choice is ToolChoice.NAMED:
        fields["tool_choice"] = {"type": "function", "function": {"name": tools[0].name}}
    elif request.generation.tool_choice is not ToolChoice.AUTO:
        fields["tool_choice"] = request.generation.tool_choice.value
    return fields if request.generation.parallel_calls else fields | {"parallel_tool_calls": False}


def _entry(message: Message) -> Json:
    def part(item: str | Attachment) -> Json:
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "image_url", "image_url": {"url": image_url(item, "Chat")}}

    images = [part(item) for item in message.parts if isinstance(item, Attachment)]
    if message.role == "tool":
        return message_body(message) | {"images": images}
    return message_body(message) | ({"content": list(map(part, message.parts))} if images else {})


def _images_after_results(entries: list[Json]) -> list[Json]:
    """A tool message cannot hold an image, so a user message brings them after the last result."""
    placed, waiting = [], []
    for entry, following in zip(entries, [*entries[1:], {}], strict=True):
        waiting += entry.pop("images", ())
        placed.append(entry)
        if waiting and following.get("role") != "tool":
            placed.append({"role": "user", "content": waiting})
            waiting = []
    return placed
