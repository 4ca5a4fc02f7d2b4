"""A request for a Messages upstream."""

import re

import msgspec

from lastword.core.events import Json
from lastword.core.request import Attachment, Message, Origin, Request, Tool, ToolChoice
from lastword.protocols import thinking
from lastword.protocols.codec import encode
from lastword.protocols.messages.request import NAME
from lastword.upstream.body import Body, Target
from lastword.upstream.closed_schemas import closed
from lastword.upstream.fields import image_url, present, refuse, without
from lastword.upstream.signatures import is_packed

_CHOICES = {ToolChoice.REQUIRED: "any", ToolChoice.NAMED: "tool"}
_ASK_FOR_JSON = "Answer with JSON alone, with no code fence. It must match this JSON Schema:"
_CARRIED = ("temperature", "top_p", "top_k")


def path(_: Request) -> str:
    return "/messages"


def key_headers(key: str) -> dict[str, str]:
    return {"x-api-key": key}


def headers(request: Request | None) -> dict[str, str]:
    origin = request.envelope.origin if request else Origin()
    return {
        "anthropic-version": "2023-06-01",
        **(origin.headers if origin.protocol == NAME else {}),
    }


def ask_for_stream(body: Body, _: Request, __: Target) -> None:
    body.fields["stream"] = True


def body(request: Request, target: Target) -> Body:
    if request.envelope.origin.protocol == NAME:
        fields = without(request.envelope.origin.body, "model", "stream", "stop_sequences")
    else:
        fields = _translated(request, target)
    # Anthropic refuses a stop that is only whitespace. Those are enforced here, like all others.
    if stops := [stop for stop in request.text_stops if stop.strip()]:
        fields["stop_sequences"] = stops
    return Body(fields, target)


def _translated(request: Request, target: Target) -> Json:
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
    refuse(request.generation.foreign, "Messages", request.envelope.origin.protocol)
    refuse((name for name, value in asked.items() if value), "Messages")
    generation, messages = request.generation, request.input.messages
    leading = next((i for i, message in enumerate(messages) if message.role != "system"), 0)
    system = [message.text for message in messages[:leading]]
    schema = _accepted(constraint.source, target) if constraint else None
    if constraint and schema is None:
        system.append(f"{_ASK_FOR_JSON}\n{encode(constraint.source).decode()}")
    effort = generation.reasoning_effort if generation.thinking else None
    config = present(
        format=None if schema is None else {"type": "json_schema", "schema": schema},
        effort="low" if effort == "minimal" else effort,
    )
    limit = generation.max_tokens
    return present(
        system="\n\n".join(system) or None,
        messages=_turns(messages[leading:]),
        max_tokens=target.settings.default_max_tokens if limit is None else limit,
        thinking=_thinking(request),
        output_config=config or None,
        chat_template_kwargs=request.input.template_arguments or None,
        **{name: sampling.get(name) for name in _CARRIED},
        **_tool_fields(request, target),
    )


def _accepted(schema: Json, target: Target) -> Json | None:
    """The schema in a form that the upstream can enforce, if there is one."""
    return schema if target.server.reads_any_schema else closed(schema)


def _thinking(request: Request) -> Json | None:
    if request.generation.thinking is False or request.generation.thinking_budget == 0:
        return {"type": "disabled"}
    if request.generation.thinking_budget:
        return {"type": "enabled", "budget_tokens": request.generation.thinking_budget}
    return {"type": "adaptive"} if request.generation.thinking else None


def _tool_fields(request: Request, target: Target) -> Json:
    if not (tools := request.callable_tools or request.input.tools):
        return {}
    choice = present(
        type=_CHOICES.get(request.generation.tool_choice, request.generation.tool_choice.value),
        name=tools[0].name if request.generation.tool_choice is ToolChoice.NAMED else None,
        disable_parallel_tool_use=True
        if request.callable_tools and not request.generation.parallel_calls
        else None,
    )
    return {"tools": [_declared(tool, target) for tool in tools], "tool_choice": choice}


def _declared(tool: Tool, target: Target) -> Json:
    schema = {"type": "object", **(tool.parameters or {})}
    enforced = _accepted(schema, target) if tool.strict else None
    return present(
        name=tool.name,
        description=tool.description,
        input_schema=enforced or schema,
        strict=True if enforced else None,
    )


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
        signed = (each for each in message.thoughts if each.signature and not is_packed(each))
        blocks[:0] = map(thinking.block, signed)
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
