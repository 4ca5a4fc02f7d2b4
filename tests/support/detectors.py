"""A detector server on a real socket, and a backend that replays events."""

import asyncio
import re
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.serving import hosted


def spans(text, pattern="mango"):
    return [
        {
            "start": m.start(),
            "end": m.end(),
            "text": m[0],
            "detection": m[0],
            "detection_type": "fruit",
            "score": 0.8,
        }
        for m in re.finditer(pattern, text)
    ]


class DetectorServer:
    """Flags `mango`. `fault` changes each reply, and `delay` slows it."""

    def __init__(self, fault=None, delay=0, tls=None, pattern="mango"):
        self.pattern = pattern
        self.fault, self.delay, self.tls = fault, delay, tls
        self.requests = []

    @asynccontextmanager
    async def listening(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        async with hosted(app, self.tls) as self.url:
            self.port = int(self.url.rpartition(":")[2])
            yield self

    async def _answer(self, request):
        if request.path.endswith("/health"):
            return web.Response()
        body = await request.json()
        self.requests.append((request.path, request.headers, body))
        await asyncio.sleep(self.delay)
        if "contents" in body:
            reply = [spans(text, self.pattern) for text in body["contents"]]
        else:
            reply = [{"detection": "risky", "detection_type": "risk", "score": 0.9}] * (
                "mango" in str(body)
            )
        reply = self.fault(reply) if self.fault else reply
        return reply if isinstance(reply, web.Response) else web.json_response(reply)


class Replay:
    def __init__(self, batches):
        self.batches = batches

    async def generate(self, *_):
        for batch in self.batches:
            await asyncio.sleep(0)
            yield batch
