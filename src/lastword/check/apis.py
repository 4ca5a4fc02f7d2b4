"""How each API spells a `ProbeRequest`, and a literal reading of its replies.

The gateway's readers cannot be used here, because they repair the faults that a probe looks for.
"""

import json
from abc import ABC, abstractmethod
from enum import Enum, auto
from itertools import cycle
from typing import Any

from lastword.check.replies import TOOL, TOOL_SCHEMA, Choice, Finish, ProbeRequest, Reply, Schema
from lastword.core.events import Json

DONE = "[DONE]"

# Chat templates differ in what they call this switch, so both names are sent.
_TEMPLATE_REASONING_ON = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
_TEMPLATE_REASONING_OFF = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}


class Feature(Enum):
    """Something that only some APIs have, and that a probe may need."""

    STOPS = auto()
    CHOICES = auto()
    """Several choices for one request, with `n`."""
    CHAT = auto()
    """A chat template, and with it schemas, tools and reasoning."""
    MAX_COMPLETION_TOKENS = auto()
    """A second name for the token limit, which has replaced `max_tokens`."""


class Api(ABC):
    name: str
    path: str
    features: frozenset[Feature]
    finishes: dict[str, Finish]
    """The meaning of each standard finish reason."""
    stop_sequence_reason = "stop"
    """The finish reason of a reply that a stop sequence ended."""
    limit_fields: tuple[str, ...] = ("max_tokens",)
    """The names of the token limit, in the order that they are tried."""
    reasoning_on: tuple[Json, ...] = ()
    """Request fields that may turn reasoning on. Servers differ, so they are tried in order."""
    reasoning_off: tuple[Json, ...] = ()
    key_header = "Authorization"
    key_prefix = "Bearer "
    headers: dict[str, str] = {}

    @abstractmethod
    def body(self, request: ProbeRequest) -> Json:
        """The fields that are the same for every server. `Subject` adds the rest."""

    @abstractmethod
    def read(self, reply: Reply, event: Any) -> None:
        """Add one event of a stream, or a whole unstreamed body, to the reply."""


class Completions(Api):
    name = "completions"
    path = "/completions"
    features = frozenset({Feature.STOPS, Feature.CHOICES})
    finishes = {"stop": Finish.STOP, "length": Finish.LIMIT, "tool_calls": Finish.CALLS}

    def body(self, request: ProbeRequest) -> Json:
        return {"prompt": request.prompt} | self._options(request)

    def _options(self, request: ProbeRequest) -> Json:
        options: Json = {}
        if request.stop:
            options["stop"] = list(request.stop)
        if request.n > 1:
            options["n"] = request.n
        if request.stream:
            options["stream_options"] = {"include_usage": True}
        return options

    def read(self, reply: Reply, event: Any) -> None:
        if event == DONE:
            reply.has_last_event = True
            return
        if usage := event.get("usage"):
            reply.prompt_tokens = usage["prompt_tokens"]
            reply.completion_tokens = usage["completion_tokens"]
            reply.total_tokens = usage.get("total_tokens")
        for part in event.get("choices") or ():
            self._read_choice(reply.choice(part.get("index") or 0), part)

    def _read_choice(self, choice: Choice, part: Json) -> None:
        message = part.get("delta") or part.get("message") or {"content": part.get("text")}
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        choice.add_text(message.get("content"), reasoning)
        for position, call in enumerate(message.get("tool_calls") or ()):
            function = call.get("function") or {}
            index = call.get("index", position)
            choice.add_to_call(index, function.get("name"), function.get("arguments"))
        if reason := part.get("finish_reason"):
            choice.add_finish(reason, self.finishes)
            # The API has no field for the matched stop, so servers have added their own.
            if "stop_reason" in part:
                choice.set_matched_stop(part["stop_reason"])
            elif "matched_stop" in part:
                choice.set_matched_stop(part["matched_stop"])


class Chat(Completions):
    name = "chat"
    path = "/chat/completions"
    features = frozenset(
        {Feature.STOPS, Feature.CHOICES, Feature.CHAT, Feature.MAX_COMPLETION_TOKENS}
    )
    limit_fields = ("max_tokens", "max_completion_tokens")
    reasoning_on = (_TEMPLATE_REASONING_ON, {"reasoning_effort": "low"})
    reasoning_off = (_TEMPLATE_REASONING_OFF, {"reasoning_effort": "none"})

    def body(self, request: ProbeRequest) -> Json:
        body = self._options(request)
        body["messages"] = _messages(request)
        if request.schema:
            schema = _named_schema(request.schema)
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if request.tool_choice:
            body["tools"] = [{"type": "function", "function": TOOL | {"parameters": TOOL_SCHEMA}}]
            body["tool_choice"] = request.tool_choice
        return body


class Messages(Api):
    name = "messages"
    path = "/messages"
    features = frozenset({Feature.STOPS, Feature.CHAT})
    finishes = {
        "end_turn": Finish.STOP,
        "stop_sequence": Finish.STOP,
        "max_tokens": Finish.LIMIT,
        "tool_use": Finish.CALLS,
    }
    stop_sequence_reason = "stop_sequence"
    reasoning_on = ({"thinking": {"type": "adaptive"}}, _TEMPLATE_REASONING_ON)
    reasoning_off = ({"thinking": {"type": "disabled"}}, _TEMPLATE_REASONING_OFF)
    key_header = "x-api-key"
    key_prefix = ""
    headers = {"anthropic-version": "2023-06-01"}

    def body(self, request: ProbeRequest) -> Json:
        body: Json = {"messages": _messages(request)}
        if request.stop:
            body["stop_sequences"] = list(request.stop)
        if request.schema:
            schema = request.schema.value
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if request.tool_choice:
            body["tools"] = [TOOL | {"input_schema": TOOL_SCHEMA}]
            body["tool_choice"] = {"type": "auto" if request.tool_choice == "auto" else "any"}
        return body

    def read(self, reply: Reply, event: Any) -> None:
        if event == DONE:
            return
        # `message_start` wraps a message that has the shape of an unstreamed body.
        event = event.get("message") or event
        if event.get("type") == "message_stop":
            reply.has_last_event = True
        self._read_usage(reply, event.get("usage") or {})

        choice = reply.choice()
        for index, block in enumerate(event.get("content") or ()):
            self._read_block(choice, index, block)
        streamed = event.get("content_block") or event.get("delta") or {}
        self._read_block(choice, event.get("index"), streamed)

        ending = streamed if event.get("type") == "message_delta" else event
        if reason := ending.get("stop_reason"):
            choice.add_finish(reason, self.finishes)
            choice.set_matched_stop(ending.get("stop_sequence"))

    def _read_usage(self, reply: Reply, usage: Json) -> None:
        if usage.get("input_tokens") is not None:
            # Unlike the other APIs, this one leaves cached tokens out of the input count.
            names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
            reply.prompt_tokens = sum(usage.get(name) or 0 for name in names)
        reply.completion_tokens = usage.get("output_tokens", reply.completion_tokens)

    def _read_block(self, choice: Choice, index: object, block: Json) -> None:
        choice.add_text(block.get("text"), block.get("thinking"))
        if block.get("type") in ("tool_use", "input_json_delta"):
            if block.get("input"):
                choice.add_to_call(index, block.get("name"), json.dumps(block["input"]))
            else:
                choice.add_to_call(index, block.get("name"), block.get("partial_json"))


class Responses(Api):
    name = "responses"
    path = "/responses"
    features = frozenset({Feature.CHAT})
    finishes = {"completed": Finish.STOP, "incomplete": Finish.LIMIT}
    limit_fields = ("max_output_tokens",)
    reasoning_on = ({"reasoning": {"effort": "low"}}, _TEMPLATE_REASONING_ON)
    reasoning_off = ({"reasoning": {"effort": "none"}}, _TEMPLATE_REASONING_OFF)

    def body(self, request: ProbeRequest) -> Json:
        prompt = _messages(request) if request.history else request.prompt
        body: Json = {"input": prompt, "store": False}
        if request.schema:
            body["text"] = {"format": {"type": "json_schema"} | _named_schema(request.schema)}
        if request.tool_choice:
            body["tools"] = [{"type": "function", "parameters": TOOL_SCHEMA} | TOOL]
            body["tool_choice"] = request.tool_choice
        return body

    def read(self, reply: Reply, event: Any) -> None:
        if event == DONE:
            return
        choice = reply.choice()
        match event.get("type", "").removeprefix("response."):
            case "":
                # Only an unstreamed body has no type.
                for index, item in enumerate(event["output"]):
                    self._read_item(choice, index, item)
                self._read_ending(reply, event)
            case "output_item.added" if event["item"]["type"] == "function_call":
                choice.add_to_call(len(choice.calls), event["item"]["name"], None)
            case "function_call_arguments.delta":
                choice.add_to_call(len(choice.calls) - 1, None, event["delta"])
            case "output_text.delta":
                choice.add_text(event["delta"])
            case "reasoning_text.delta" | "reasoning_summary_text.delta":
                choice.add_text(reasoning=event["delta"])
            case "completed" | "incomplete" | "failed":
                reply.has_last_event = True
                self._read_ending(reply, event["response"])

    def _read_item(self, choice: Choice, index: int, item: Json) -> None:
        parts = item.get("content") or item.get("summary") or ()
        text = "".join(part.get("text") or "" for part in parts)
        match item["type"]:
            case "function_call":
                choice.add_to_call(index, item["name"], item["arguments"])
            case "reasoning":
                choice.add_text(reasoning=text)
            case _:
                choice.add_text(text)

    def _read_ending(self, reply: Reply, response: Json) -> None:
        choice = reply.choice()
        choice.add_finish(response.get("status"), self.finishes)
        # This API says `completed` after a call too.
        if choice.calls and choice.finish is Finish.STOP:
            choice.finish = Finish.CALLS
        usage = response.get("usage") or {}
        reply.prompt_tokens = usage.get("input_tokens")
        reply.completion_tokens = usage.get("output_tokens")
        reply.total_tokens = usage.get("total_tokens")


def _messages(request: ProbeRequest) -> list[Json]:
    turns = zip(cycle(("user", "assistant")), (*request.history, request.prompt))
    return [{"role": role, "content": text} for role, text in turns]


def _named_schema(schema: Schema) -> Json:
    return {"name": schema.name.lower(), "schema": schema.value, "strict": True}


APIS = {api.name: api for api in (Chat(), Completions(), Messages(), Responses())}
