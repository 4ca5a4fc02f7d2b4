"""The gateway benchmark's scripted upstream, and its floor: a proxy that copies bytes unread."""

import argparse
import asyncio
import json

import aiohttp
import uvloop
from aiohttp import web

WORDS = ["The", " ferry", " left", " at", " 6", ",", " when", " the", " tide", " was", " high", "."]
PACE = 0.02


def _frame(data):
    event = f"event: {data['type']}\n" if "type" in data else ""
    return f"{event}data: {json.dumps(data)}\n\n".encode()


def _chat_frames(count):
    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return head | {"choices": [choice]}

    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    usage = {"prompt_tokens": 9, "completion_tokens": count, "total_tokens": 9 + count}
    texts = [_frame(chunk({"content": word})) for word in WORDS]
    end = (
        _frame(chunk({}, "length"))
        + _frame(head | {"choices": [], "usage": usage})
        + b"data: [DONE]\n\n"
    )
    message = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(WORDS)},
        "finish_reason": "length",
    }
    whole = head | {"object": "chat.completion", "choices": [message], "usage": usage}
    return _frame(chunk({"role": "assistant", "content": ""})), texts, end, whole


def _message_frames(count):
    start = _frame({"type": "message_start", "message": {"usage": {"input_tokens": 9}}})
    start += _frame(
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    )
    deltas = [{"type": "text_delta", "text": word} for word in WORDS]
    texts = [
        _frame({"type": "content_block_delta", "index": 0, "delta": delta}) for delta in deltas
    ]
    finish = {
        "type": "message_delta",
        "delta": {"stop_reason": "max_tokens"},
        "usage": {"output_tokens": count},
    }
    return start, texts, _frame(finish) + _frame({"type": "message_stop"}), None


async def upstream(request):
    """`max_tokens` chunks: paced if there are many, and else in one write."""
    body = await request.json()
    if "contents" in body:  # It is also a detector, which finds nothing.
        return web.json_response([[] for _ in body["contents"]])
    count = body.get("max_tokens") or body["max_completion_tokens"]
    start, texts, end, whole = (_message_frames if "messages" in request.path else _chat_frames)(
        count
    )
    if not body.get("stream"):
        return web.json_response(whole)
    if count <= len(texts):
        return web.Response(
            body=start + b"".join(texts[:count]) + end, content_type="text/event-stream"
        )
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(start)
    for index in range(count):
        await asyncio.sleep(PACE)
        await response.write(texts[index % len(texts)])
    await response.write_eof(end)
    return response


async def serve(options):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def copy(request):
        async with session.post(options.copy + request.path, data=await request.read()) as reply:
            if reply.content_length:
                return web.Response(body=await reply.read(), content_type=reply.content_type)
            response = web.StreamResponse(headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            while data := await reply.content.readany():
                await response.write(data)
        return response

    async def ready(_):
        return web.Response()

    app = web.Application(client_max_size=1 << 25)
    app.add_routes(
        [web.get("/ready", ready), web.post("/{path:.*}", copy if options.copy else upstream)]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, options.host, options.port, backlog=2048).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--copy", help="be the floor, in front of this URL")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    uvloop.run(serve(parser.parse_args()))
