"""Each API's spelling of an `Ask`, and a literal reading of its replies.

The gateway's readers are of no use here: they mend the very faults that a probe looks for.
"""

import json
from abc import ABC, abstractmethod
from typing import Any

from lastword.check.replies import SCHEMA, TOOL, Ask, Finish, Reply
from lastword.core.events import Json

DONE = "[DONE]"
_SWITCH = "chat_template_kwargs"
_ON, _OFF = ({_SWITCH: {"enable_thinking": on, "thinking": on}} for on in (True, False))


class Api(ABC):
    name: str
    path: str
    offers: frozenset[str]
    """Those of `stop`, `n` and `chat` that it has. The last covers schemas, tools and reasoning."""
    meanings: dict[str, Finish]
    stop_reason = "stop"
    """Its word for an ending by a stop sequence."""
    limit_names: tuple[str, ...] = ("max_tokens",)
    thinking_on: tuple[Json, ...] = ()
    thinking_off: tuple[Json, ...] = ()
    """Servers differ, so these are tried in turn."""
    key_header = "Authorization", "Bearer "
    headers: dict[str, str] = {}

    @abstractmethod
    def body(self, ask: Ask) -> Json: ...

    @abstractmethod
    def read(self, reply: Reply, event: Any) -> None:
        """Take in one event of a stream, or a whole body."""


class Completions(Api):
    name, path = "completions", "/completions"
    offers = frozenset({"stop", "n"})
    meanings = {"stop": Finish.STOP, "length": Finish.LIMIT, "tool_calls": Finish.CALLS}

    def body(self, ask: Ask) -> Json:
        return {"prompt": ask.prompt} | self._options(ask)

    def _options(self, ask: Ask) -> Json:
        return _truthy(
            stop=list(ask.stop),
            n=ask.n > 1 and ask.n,
            stream_options=ask.stream and {"include_usage": True},
        )

    def read(self, reply: Reply, event: Any) -> None:
        if event == DONE:
            reply.closed = True
            return
        if usage := event.get("usage"):
            reply.prompt_tokens, reply.tokens = usage["prompt_tokens"], usage["completion_tokens"]
            reply.total_tokens = usage.get("total_tokens")
        for part in event.get("choices") or ():
            choice = reply.choice(part.get("index") or 0)
            said = part.get("delta") or part.get("message") or {"content": part.get("text")}
            choice.add(said.get("content"), said.get("reasoning_content") or said.get("reasoning"))
            for place, call in enumerate(said.get("tool_calls") or ()):
                function = call.get("function") or {}
                key = call.get("index", place)
                choice.add_to_call(key, function.get("name"), function.get("arguments"))
            if reason := part.get("finish_reason"):
                choice.end(reason, self.meanings)
                for key in part.keys() & {"stop_reason", "matched_stop"}:
                    choice.names_stop, choice.matched = True, part[key]


class Chat(Completions):
    name, path = "chat", "/chat/completions"
    offers = frozenset({"stop", "n", "chat"})
    limit_names = ("max_tokens", "max_completion_tokens")
    thinking_on = _ON, {"reasoning_effort": "low"}
    thinking_off = _OFF, {"reasoning_effort": "none"}

    def body(self, ask: Ask) -> Json:
        schema = {"name": "place", "schema": SCHEMA, "strict": True}
        return self._options(ask) | _truthy(
            messages=[{"role": "user", "content": ask.prompt}],
            response_format=ask.schema and {"type": "json_schema", "json_schema": schema},
            tools=ask.tool and [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
            tool_choice=ask.tool,
        )


class Messages(Api):
    name, path = "messages", "/messages"
    offers = frozenset({"stop", "chat"})
    meanings = {
        "end_turn": Finish.STOP,
        "stop_sequence": Finish.STOP,
        "max_tokens": Finish.LIMIT,
        "tool_use": Finish.CALLS,
    }
    stop_reason = "stop_sequence"
    thinking_on = {"thinking": {"type": "adaptive"}}, _ON
    thinking_off = {"thinking": {"type": "disabled"}}, _OFF
    key_header = "x-api-key", ""
    headers = {"anthropic-version": "2023-06-01"}

    def body(self, ask: Ask) -> Json:
        return _truthy(
            messages=[{"role": "user", "content": ask.prompt}],
            stop_sequences=list(ask.stop),
            output_config=ask.schema and {"format": {"type": "json_schema", "schema": SCHEMA}},
            tools=ask.tool and [TOOL | {"input_schema": SCHEMA}],
            tool_choice=ask.tool and {"type": "auto" if ask.tool == "auto" else "any"},
        )

    def read(self, reply: Reply, event: Any) -> None:
        if event == DONE:
            return
        choice, event = reply.choice(), event.get("message") or event
        reply.closed |= event.get("type") == "message_stop"
        usage = event.get("usage") or {}
        if usage.get("input_tokens") is not None:
            names = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
            reply.prompt_tokens = sum(usage.get(name) or 0 for name in names)
        reply.tokens = usage.get("output_tokens", reply.tokens)
        own = event.get("content_block") or event.get("delta") or {}
        for index, block in [*enumerate(event.get("content") or ()), (event.get("index"), own)]:
            choice.add(block.get("text"), block.get("thinking"))
            if block.get("type") in ("tool_use", "input_json_delta"):
                whole = json.dumps(block["input"]) if block.get("input") else None
                choice.add_to_call(index, block.get("name"), whole or block.get("partial_json"))
        ending = own if event.get("type") == "message_delta" else event
        if reason := ending.get("stop_reason"):
            choice.end(reason, self.meanings)
            choice.names_stop, choice.matched = True, ending.get("stop_sequence")


class Responses(Api):
    name, path = "responses", "/responses"
    offers = frozenset({"chat"})
    meanings = {"completed": Finish.STOP, "incomplete": Finish.LIMIT}
    limit_names = ("max_output_tokens",)
    thinking_on = {"reasoning": {"effort": "low"}}, _ON
    thinking_off = {"reasoning": {"effort": "none"}}, _OFF

    def body(self, ask: Ask) -> Json:
        schema = {"type": "json_schema", "name": "place", "schema": SCHEMA, "strict": True}
        return {"input": ask.prompt, "store": False} | _truthy(
            text=ask.schema and {"format": schema},
            tools=ask.tool and [{"type": "function", "parameters": SCHEMA} | TOOL],
            tool_choice=ask.tool,
        )

    def read(self, reply: Reply, event: Any) -> None:
        if event == DONE:
            return
        choice = reply.choice()
        match event.get("type", "").removeprefix("response."):
            case "":
                for place, item in enumerate(event["output"]):
                    self._item(reply, place, item)
                self._end(reply, event)
            case "output_item.added" if event["item"]["type"] == "function_call":
                choice.add_to_call(len(choice.calls), event["item"]["name"], None)
            case "function_call_arguments.delta":
                choice.add_to_call(len(choice.calls) - 1, None, event["delta"])
            case "output_text.delta":
                choice.add(event["delta"])
            case "reasoning_text.delta" | "reasoning_summary_text.delta":
                choice.add(reasoning=event["delta"])
            case "completed" | "incomplete" | "failed":
                reply.closed = True
                self._end(reply, event["response"])

    def _item(self, reply: Reply, place: int, item: Json) -> None:
        parts = item.get("content") or item.get("summary") or ()
        text = "".join(part.get("text") or "" for part in parts)
        if item["type"] == "function_call":
            reply.choice().add_to_call(place, item["name"], item["arguments"])
        else:
            reply.choice().add(**{"reasoning" if item["type"] == "reasoning" else "text": text})

    def _end(self, reply: Reply, response: Json) -> None:
        choice, usage = reply.choice(), response.get("usage") or {}
        choice.end(response.get("status"), self.meanings)
        if choice.calls and choice.finish is Finish.STOP:
            choice.finish = Finish.CALLS
        reply.prompt_tokens, reply.tokens = usage.get("input_tokens"), usage.get("output_tokens")
        reply.total_tokens = usage.get("total_tokens")


def _truthy(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


APIS = {api.name: api for api in (Chat(), Completions(), Messages(), Responses())}
