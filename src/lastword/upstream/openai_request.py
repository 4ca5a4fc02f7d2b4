"""A request for a Chat or Completions upstream."""

import msgspec
from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Constraint, Message, Request, Tool, ToolChoice
from lastword.upstream import openai_messages, openai_thinking
from lastword.upstream.body import Body, Target
from lastword.upstream.fields import present, refuse, without
from lastword.upstream.servers import NEWER_LIMIT, OLDER_LIMIT, OTHER, Server

_OWN_PROTOCOLS = ("chat", "completions")
_SET_HERE = ("model", "stream", "stream_options", "stop", "include_stop_str_in_output")
_CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}


def path(request: Request) -> str:
    return "/completions" if request.input.prompts else "/chat/completions"


def key_headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


def headers(_: Request | None) -> dict[str, str]:
    return {}


def ask_for_stream(body: Body, request: Request, target: Target) -> None:
    body.fields["stream"] = True
    may_be_closed_early = request.text_stops and not target.server.applies_stops
    is_running = request.delivery.running_usage or (
        may_be_closed_early and target.server.has_running_usage
    )
    options = {"include_usage": True}
    if is_running and body.may_add("continuous_usage_stats"):
        options["continuous_usage_stats"] = True
    if body.may_add("include_usage"):
        body.add("stream_options", options)


def body(request: Request, target: Target) -> Body:
    server = target.server
    if request.envelope.origin.protocol in _OWN_PROTOCOLS:
        written = Body(_as_given(request, server), target)
        openai_thinking.respell(written, request, server)
    else:
        written = Body(_translated(request), target)
        openai_thinking.translate(written, request, server)
    _refuse_ignored(written.fields, server)
    _set_limit(written, request, server)
    if request.input.messages:
        openai_messages.respell_reasoning(written, server)
    if _leaves_stops_to_upstream(request, target):
        written.fields["stop"] = request.text_stops
    reads_markers = target.settings.format and request.input.messages
    added = server.always | (server.keep_markers if reads_markers else {})
    for name, value in (added | present(seed=target.seed)).items():
        written.add(name, value)
    return written


def continued(request: Request, text: str) -> Request:
    """The request whose reply is what follows the start of an answer."""
    given, origin = request.input, request.envelope.origin
    changes: Json
    if given.prompts:
        prompt = f"{given.prompts[0]}{text}"
        given, changes = replace(given, prompts=(prompt,)), {"prompt": prompt}
    else:
        kept = len(given.messages) - 1 if given.prefill else len(given.messages)
        text = given.continued_text + text
        messages = (*given.messages[:kept], Message("assistant", (text,)))
        given = replace(given, messages=messages, prefill=True)
        entries = [*origin.body.get("messages", ())[:kept], {"role": "assistant", "content": text}]
        changes = {"messages": entries, **_CONTINUING}
    if origin.protocol in _OWN_PROTOCOLS:
        request = request.with_envelope(origin=replace(origin, body={**origin.body, **changes}))
    return replace(request, input=given)


def _as_given(request: Request, server: Server) -> Json:
    generation, messages = request.generation, request.input.messages
    refuse((name for name in generation.foreign if name.startswith("tools")), "Chat")
    fields = without(request.envelope.origin.body, *_SET_HERE)
    if request.delivery.as_function_call and not server.reads_functions:
        fields = without(fields, "functions", "function_call") | _tool_fields(request)
        fields["messages"] = openai_messages.translated(messages)
    elif messages:
        fields["messages"] = openai_messages.as_given(fields["messages"], messages)
    has_bare_schema = (fields.get("response_format") or {}).get("schema")  # Few know that form.
    if generation.constraint and has_bare_schema:
        fields["response_format"] = _response_format(generation.constraint)
    if fields.get("min_tokens"):
        fields["min_tokens"] = generation.min_tokens
    return fields


def _refuse_ignored(fields: Json, server: Server) -> None:
    for name in server.ignores:
        is_set = fields.get(name) not in (None, 1) if name == "n" else fields.get(name)
        if is_set:
            raise RequestError(f"{name} is not supported by this model's upstream", name)


def _set_limit(written: Body, request: Request, server: Server) -> None:
    given = [name for name in (OLDER_LIMIT, NEWER_LIMIT) if written.fields.pop(name, None)]
    if (limit := request.generation.max_tokens) is None:
        return
    if request.input.prompts:
        written.fields[OLDER_LIMIT] = limit
        return
    wanted = dict.fromkeys([server.limit, *given] if server is OTHER else [server.limit])
    other = NEWER_LIMIT if server.limit == OLDER_LIMIT else OLDER_LIMIT
    names = [name for name in wanted if written.may_add(name)] or [other]
    written.fields |= dict.fromkeys(names, limit)


def _leaves_stops_to_upstream(request: Request, target: Target) -> bool:
    """Most may stop inside reasoning, lose the text that they held back, and not name the match."""
    if not request.text_stops:
        return False
    if target.server.applies_stops:
        return True
    # Only the upstream knows where the echo of a prompt of token ids ends.
    echoes_ids = request.generation.echo and not isinstance(request.input.prompts[0], str)
    return (echoes_ids or target.settings.forward_stops) and not request.generation.include_stop


def _translated(request: Request) -> Json:
    generation = request.generation
    refuse(generation.foreign, "Chat", request.envelope.origin.protocol)
    fields = present(
        messages=openai_messages.translated(request.input.messages),
        chat_template_kwargs=dict(request.input.template_arguments) or None,
        **msgspec.to_builtins(generation.sampling),
    )
    if request.input.prefill:
        fields |= _CONTINUING
    if generation.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": generation.logprobs}
    if generation.constraint:
        fields["response_format"] = _response_format(generation.constraint)
    return fields | _tool_fields(request)


def _response_format(constraint: Constraint) -> Json:
    named = {"name": "answer", "schema": constraint.source, "strict": constraint.strict}
    return {"type": "json_schema", "json_schema": named}


def _tool_fields(request: Request) -> Json:
    def declared(tool: Tool) -> Json:
        strict = {"strict": True} if tool.strict else {}
        return {"type": "function", "function": tool.declaration()["function"] | strict}

    if not (tools := request.callable_tools or request.input.tools):
        return {}
    fields: Json = {"tools": list(map(declared, tools))}
    if request.generation.tool_choice is ToolChoice.NAMED:
        fields["tool_choice"] = {"type": "function", "function": {"name": tools[0].name}}
    elif request.generation.tool_choice is not ToolChoice.AUTO:
        fields["tool_choice"] = request.generation.tool_choice.value
    return fields if request.generation.parallel_calls else fields | {"parallel_tool_calls": False}
