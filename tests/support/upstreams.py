"""A scripted upstream on a real socket, and the frames that upstreams send."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.serving import hosted


def sse(*events):
    return b"".join(
        e if isinstance(e, bytes) else f"data: {json.dumps(e)}\n\n".encode() for e in events
    )


DONE = b"data: [DONE]\n\n"


def delta(content=None, *, index=0, finish=None, choice=None, **fields):
    body = fields if content is None else {"content": content, **fields}
    return {"choices": [{"index": index, "delta": body, "finish_reason": finish, **(choice or {})}]}


def call(arguments=None, name=None, **fields):
    function = {
        key: value for key, value in (("name", name), ("arguments", arguments)) if value is not None
    }
    return delta(tool_calls=[{**fields, "function": function}])


def usage(completion=2, prompt=5, **more):
    return {
        "choices": [],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more},
    }


def chat_reply(*texts, finish="stop"):
    return [*map(delta, texts), delta(finish=finish), usage(len(texts)), DONE]


def block(index, start, *deltas):
    events = [{"type": "content_block_delta", "index": index, "delta": each} for each in deltas]
    opening = {"type": "content_block_start", "index": index, "content_block": start}
    return [opening, *events, {"type": "content_block_stop", "index": index}]


def text_block(index, *texts):
    return block(
        index, {"type": "text", "text": ""}, *({"type": "text_delta", "text": t} for t in texts)
    )


def message_reply(*events, reason="end_turn", sequence=None, **counts):
    return [
        {
            "type": "message_start",
            "message": {"usage": {"input_tokens": 5, "output_tokens": 1, **counts}},
        },
        {"type": "ping"},
        *events,
        {
            "type": "message_delta",
            "delta": {"stop_reason": reason, "stop_sequence": sequence},
            "usage": {"output_tokens": 2},
        },
        {"type": "message_stop"},
    ]


class Scripted:
    """Sends `reply`: events, bytes, seconds to wait, or `BREAK`. Or it calls `reply` for a response."""

    BREAK = object()

    def __init__(self, reply):
        self.reply = reply
        self.requests = []
        self.routes = {}
        """Other paths, each with its JSON, or a function from the request's body to a response."""
        self.open = self.written = 0

    @asynccontextmanager
    async def listening(self):
        app = web.Application(client_max_size=8 << 20)
        app.router.add_route("*", "/{path:.*}", self._answer)
        async with hosted(app) as url:
            self.url, self.port = f"{url}/v1", int(url.rpartition(":")[2])
            yield self

    @property
    def body(self):
        return self.requests[-1][1]

    def pose_as(self, owner, **card):
        self.routes["/v1/models"] = {"data": [{"id": "model", "owned_by": owner, **card}]}
        return self

    async def _answer(self, request):
        self.query = request.query_string
        if route := self.routes.get(request.path):
            answer = route(await request.json()) if callable(route) else route
            return web.json_response(answer) if isinstance(answer, dict) else answer
        if request.method == "GET" and not request.path.endswith("/health"):
            return web.Response(status=404)
        self.requests.append(
            (request.headers, await request.json() if request.body_exists else None)
        )
        reply = self.reply() if callable(self.reply) else self.reply
        if isinstance(reply, web.StreamResponse):
            return reply
        self.open += 1
        try:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for item in reply:
                if item is self.BREAK:
                    request.transport.abort()
                    break
                if isinstance(item, int | float):
                    await asyncio.sleep(item)
                else:
                    await response.write(data := sse(item))
                    self.written += len(data)
            return response
        finally:
            self.open -= 1
