"""The output items of a response. Each is announced fully formed, grows, and is closed."""

import contextlib
from collections.abc import Callable
from typing import Any

from lastword.core import arguments
from lastword.core.cursor import Cursor, Parser
from lastword.core.events import CallStart, Json, ReasoningSignature
from lastword.core.request import Thought
from lastword.core.scanning import MalformedError
from lastword.protocols.responses.request import Offered, encrypted_content

Send = Callable[..., None]
"""Takes an event's type, after `response.`, and its fields."""


class Item:
    """`body` is the item as it stands."""

    def __init__(self, send: Send, index: int, body: Json) -> None:
        self.body = {**body, "status": "in_progress"}
        self._send = send
        self._index = index
        self._pieces: list[str] = []
        send("output_item.added", output_index=index, item=self.body)

    def grow(self, text: str) -> None:
        self._pieces.append(text)

    def close(self, status: str) -> None:
        self.body |= {"status": status, **self._finish("".join(self._pieces))}
        self._send("output_item.done", output_index=self._index, item=self.body)

    def _finish(self, text: str) -> Json:
        raise NotImplementedError

    def _event(self, kind: str, **fields: Any) -> None:
        self._send(kind, item_id=self.body["id"], output_index=self._index, **fields)


class _WithPart(Item):
    """An item whose content is one part, of type `kind`, with its text under `key`."""

    kind: str
    key = "text"

    def __init__(self, send: Send, index: int, body: Json) -> None:
        super().__init__(send, index, {**body, "content": []})
        self._event("content_part.added", content_index=0, part=self._part(""))

    def grow(self, text: str, **fields: Any) -> None:
        super().grow(text)
        self._event(f"{self.kind}.delta", content_index=0, delta=text, **fields)

    def _part(self, text: str) -> Json:
        return {"type": self.kind, self.key: text}

    def _finish(self, text: str) -> Json:
        part = self._part(text)
        done = {key: part[key] for key in (self.key, "logprobs") if key in part}
        self._event(f"{self.kind}.done", content_index=0, **done)
        self._event("content_part.done", content_index=0, part=part)
        return {"content": [part]}


class TextItem(_WithPart):
    kind = "output_text"

    def __init__(self, send: Send, index: int, identity: str) -> None:
        self.logprobs: list[Json] = []
        super().__init__(
            send, index, {"type": "message", "id": f"msg_{identity}", "role": "assistant"}
        )

    def _part(self, text: str) -> Json:
        return super()._part(text) | {"annotations": [], "logprobs": self.logprobs}


class RefusalItem(_WithPart):
    kind = key = "refusal"

    def __init__(self, send: Send, index: int, identity: str) -> None:
        super().__init__(
            send, index, {"type": "message", "id": f"msg_{identity}", "role": "assistant"}
        )


class ReasoningItem(_WithPart):
    kind = "reasoning_text"

    def __init__(self, send: Send, index: int, identity: str) -> None:
        self.signature = ReasoningSignature(0, "")
        super().__init__(send, index, {"type": "reasoning", "id": f"rs_{identity}", "summary": []})

    def _finish(self, text: str) -> Json:
        thought = Thought(text, self.signature.signature, self.signature.redacted)
        return super()._finish(text) | {"encrypted_content": encrypted_content(thought)}


class CallItem(Item):
    kind, key, events = "function_call", "arguments", "function_call_arguments"

    def __init__(
        self, send: Send, index: int, identity: str, call: CallStart, tool: Offered | None
    ) -> None:
        body = {"type": self.kind, "id": f"fc_{identity}", "call_id": call.id, self.key: ""}
        body["name"] = tool.name if tool else call.name
        if tool and tool.namespace:
            body["namespace"] = tool.namespace
        super().__init__(send, index, body)

    def grow(self, text: str) -> None:
        super().grow(text)
        self._event(f"{self.events}.delta", delta=text)

    def _finish(self, text: str) -> Json:
        self._event(f"{self.events}.done", **{self.key: text})
        return {self.key: text}


class CustomCallItem(CallItem):
    """Its input is the one string in the model's arguments, unescaped as it arrives."""

    kind, key, events = "custom_tool_call", "input", "custom_tool_call_input"

    def __init__(
        self, send: Send, index: int, identity: str, call: CallStart, tool: Offered
    ) -> None:
        super().__init__(send, index, identity, call, tool)
        self._cursor, self._unescaped = Cursor(), list[str]()
        self._parser = self._read()

    def grow(self, text: str) -> None:
        self._cursor.push(text)
        next(self._parser, None)
        if self._unescaped:
            super().grow("".join(self._unescaped))
            self._unescaped.clear()

    def _read(self) -> Parser[None]:
        def sink(text: str, _: int) -> None:
            self._unescaped.append(text)

        with contextlib.suppress(MalformedError):
            if (yield from self._cursor.accept('{"input":')):
                yield from arguments.unescaped_string(self._cursor, sink)
            else:  # An upstream's model ignored the schema: the tool gets what it wrote.
                yield from self._cursor.until((), sink)
