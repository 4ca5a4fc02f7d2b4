"""A request for a Messages upstream."""

import re

import msgspec

from lastword.core.events import Json
from lastword.core.request import Attachment, Message, Request, ToolChoice
from lastword.protocols import thinking
from lastword.protocols.messages.request import NAME
from lastword.settings import UpstreamSettings
from lastword.upstream.dialect import image_url, present, refuse, without

_CHOICES = {ToolChoice.REQUIRED: "any", ToolChoice.NAMED: "tool"}
_CARRIED = ("temperature", "top_p", "top_k")


def path(_: Request) -> str:
    return "/messages"


def headers(request: Request | None, key: str | None) -> dict[str, str]:
    own = (
        request.envelope.origin.headers
        if request and request.envelope.origin.protocol == NAME
        else {}
    )
    return {"anthropic-version": "2023-06-01", **own, **({"x-api-key": key} if key else {})}


def streaming(_: Request) -> Json:
    return {"stream": True}


def body(request: Request, settings: UpstreamSettings) -> Json:
    if request.envelope.origin.protocol == NAME:
        fields = without(request.envelope.origin.body, "model", "stream", "stop_sequences")
    else:
        fields = _translated(request, settings)
    # Anthropic refuses a stop that is only whitespace. Those are enforced here, like all others.
    if stops := [stop for stop in request.text_stops if stop.strip()]:
        fields["stop_sequences"] = stops
    return fields


def _translated(request: Request, settings: UpstreamSettings) -> Json:
    sampling = msgspec.to_builtins(request.generation.sampling)
    constraint = request.generation.constraint
    asked = {
        "prompt": request.input.prompts,
        "n": request.generation.n > 1,
        "logprobs": request.generation.logprobs is not None,
        "min_tokens": request.generation.min_tokens,
        "ignore_eos": request.generation.ignore_eos,
        "stop_token_ids": request.generation.stop_token_ids,
        "structured_outputs": constraint and constraint.kind != "json",
        **{name: value for name, value in sampling.items() if name not in _CARRIED},
        "seed": "seed" in sampling,
        "repetition_penalty": sampling.get("repetition_penalty", 1) != 1,
    }
    refuse(
        [*request.generation.foreign, *(name for name, value in asked.items() if value)], "Messages"
    )
    leading = next((i for i, m in enumerate(request.input.messages) if m.role != "system"), 0)
    effort = request.generation.reasoning_effort if request.generation.thinking else None
    config = present(
        format={"type": "json_schema", "schema": constraint.source} if constraint else None,
        effort="low" if effort == "minimal" else effort,
    )
    return present(
        system="\n\n".join(message.text for message in request.input.messages[:leading]) or None,
        messages=_turns(request.input.messages[leading:]),
        max_tokens=settings.default_max_tokens
        if request.generation.max_tokens is None
        else request.generation.max_tokens,
        thinking=_thinking(request),
        output_config=config or None,
        chat_template_kwargs=request.input.template_arguments or None,
        **{name: sampling.get(name) for name in _CARRIED},
        **_tool_fields(request),
    )


def _thinking(request: Request) -> Json | None:
    if request.generation.thinking is False or request.generation.thinking_budget == 0:
        return {"type": "disabled"}
    if request.generation.thinking_budget:
        return {"type": "enabled", "budget_tokens": request.generation.thinking_budget}
    return {"type": "adaptive"} if request.generation.thinking else None


def _tool_fields(request: Request) -> Json:
    if not (tools := request.callable_tools or request.input.tools):
        return {}
    choice = present(
        type=_CHOICES.get(request.generation.tool_choice, request.generation.tool_choice.value),
        name=tools[0].name if request.generation.tool_choice is ToolChoice.NAMED else None,
        disable_parallel_tool_use=True
        if request.callable_tools and not request.generation.parallel_calls
        else None,
    )
    declared = [
        present(
            name=tool.name,
            description=tool.description,
            input_schema={"type": "object", **(tool.parameters or {})},
            strict=tool.strict or None,
        )
        for tool in tools
    ]
    return {"tools": declared, "tool_choice": choice}


def _turns(messages: tuple[Message, ...]) -> list[Json]:
    """Results and later system text are the user's, and neighbours of one role are one turn."""
    turns: list[Json] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = [_block(part) for part in message.parts if part]
        if message.role == "tool":
            blocks = [
                {"type": "tool_result", "tool_use_id": _id(message.call_id), "content": blocks}
            ]
        blocks[:0] = [thinking.block(thought) for thought in message.thoughts if thought.signature]
        for call in message.calls:
            blocks.append(
                {
                    "type": "tool_use",
                    "id": _id(call.id),
                    "name": call.name,
                    "input": call.as_object(),
                }
            )
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _id(call_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id) or "call"


def _block(part: str | Attachment) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = image_url(part, "Messages")
    if inline := re.match(r"data:([^;,]+);base64,", url):
        source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
        return {"type": "image", "source": source}
    return {"type": "image", "source": {"type": "url", "url": url}}
