"""A Chat Completions reply."""

from collections import defaultdict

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
    Request,
    Thought,
)
from lastword.protocols import openai, thinking


def logprobs_body(entries: list[TokenLogprob]) -> list[Json]:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}

    return [
        entry(e.token, e.logprob) | {"top_logprobs": [entry(*pair) for pair in e.top]}
        for e in entries
    ]


def call_body(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reasoning_body(text: str) -> Json:
    return {"reasoning_content": text, "reasoning": text}  # Clients are split between the names.


class _Thoughts:
    """Signed reasoning also goes out as `thinking_blocks`, which a client can send back."""

    def __init__(self) -> None:
        self.blocks: list[Json] = []
        self._unsigned: list[str] = []

    def add(self, event: Reasoning | ReasoningSignature) -> Json:
        if isinstance(event, Reasoning):
            self._unsigned.append(event.text)
            return reasoning_body(event.text)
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
            case Reasoning() | ReasoningSignature() if self._request.generation.show_reasoning:
                delta = self._thoughts[event.choice].add(event)
            case CallStart():
                delta = self._call(event.index, call_body(event.id, event.name, ""))
            case CallArguments():
                delta = self._call(event.index, {"function": {"arguments": event.text}})
            case Extra(protocol=openai.FAMILY, place="call", call_index=int(index)):
                delta = self._call(index, event.fields | {"function": {"arguments": ""}})
            case Refusal():
                delta = {"refusal": event.text}
            case Extra(protocol=openai.FAMILY, place="message"):
                delta = event.fields
            case _:
                return None
        return {"delta": delta}

    def _call(self, index: int, fields: Json) -> Json:
        if not self._request.delivery.as_function_call:
            return {"tool_calls": [{"index": index, **fields}]}
        # That form holds one call. Any more come as tool calls, so that they are not lost.
        if index:
            return {"tool_calls": [{"index": index - 1, **fields}]}
        return {"function_call": fields.get("function", {})}

    def _logprobs_body(self, choice: int, entries: list[TokenLogprob]) -> Json:
        return {"content": logprobs_body(entries), "refusal": None}


def whole_reply(request: Request, result: Result) -> Json:
    def body(choice: Choice) -> Json:
        content = choice.text or (None if choice.tool_calls or choice.refusal else "")
        message = openai.extras(choice, "message") | {"role": "assistant", "content": content}
        message["refusal"], thoughts = choice.refusal or None, _Thoughts()
        for event in choice.events:
            if isinstance(event, Reasoning | ReasoningSignature):
                thoughts.add(event)
        if thoughts.blocks and request.generation.show_reasoning:
            message["thinking_blocks"] = thoughts.blocks
        if choice.reasoning and request.generation.show_reasoning:
            message |= reasoning_body(choice.reasoning)
        calls = [
            openai.extras(choice, "call", index) | call_body(call.id, call.name, call.arguments)
            for index, call in enumerate(choice.tool_calls)
        ]
        if calls and request.delivery.as_function_call:
            message["function_call"] = calls.pop(0)["function"]
        if calls:
            message["tool_calls"] = calls
        logprobs = {"content": logprobs_body(choice.logprobs), "refusal": None}
        return {
            "message": message,
            "logprobs": None if request.generation.logprobs is None else logprobs,
        }

    head = openai.envelope(request, "chatcmpl", "chat.completion")
    return openai.whole_reply(request, head, result, map(body, result.choices))
