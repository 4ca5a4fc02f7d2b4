"""One request and its reply over HTTP, for any protocol, streamed or not."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web

from lastword import logs
from lastword.backends.model import Stream
from lastword.backends.streams import collect
from lastword.core.errors import RequestError
from lastword.core.events import End, Failure
from lastword.core.request import Request
from lastword.protocols.codec import Codec, encode
from lastword.server import replies
from lastword.server.admission import TICKET

KEEP_ALIVE_SECONDS = 10.0
REQUEST_ID = web.RequestKey("request_id", str)
CALLER = web.RequestKey("caller", str)
STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


@dataclass
class Heading:
    """What a reply says of itself. Its stream may change this until its first batch."""

    model: str
    headers: dict[str, str] = field(default_factory=dict)


def json_response(
    body: Any, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=encode(body), status=status, headers=headers, content_type="application/json"
    )


async def respond(
    http: web.Request, codec: Codec, request: Request, stream: Stream, heading: Heading
) -> web.StreamResponse:
    if not request.delivery.stream:
        result = await collect(request, stream)
        build = partial(codec.reply, request.with_envelope(model=heading.model), result)
        if http[TICKET].reply_bytes > replies.LARGE_BYTES:
            return await replies.send_large(http, build, heading.headers)
        return json_response(build(), headers=heading.headers)
    response = web.StreamResponse(headers=STREAM_HEADERS)
    with suppress(ConnectionError):  # The client has left, and closing the stream cancels the work.
        async with aclosing(stream):
            await _relay(http, response, codec, request, stream, heading)
    return response


async def _relay(
    http: web.Request,
    response: web.StreamResponse,
    codec: Codec,
    request: Request,
    stream: Stream,
    heading: Heading,
) -> None:
    """Headers wait for the first batch or keep-alive, so that a refusal can be an HTTP error."""
    writer, quiet, opened = codec.writer(request), True, False

    async def send_headers() -> None:
        nonlocal opened
        if not opened:
            opened = True
            response.headers.update(heading.headers)
        await response.prepare(http)

    async def keep_alive() -> None:
        nonlocal quiet
        with suppress(ConnectionError):
            while True:
                quiet = True
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if quiet:
                    await send_headers()
                    await response.write(writer.keep_alive())

    pinger = asyncio.ensure_future(keep_alive())
    last, has_begun = b"", False
    try:
        async for batch in stream:
            if not has_begun:
                has_begun = True
                writer.name_model(heading.model)
                await send_headers()
            if data := writer.write(batch):
                quiet = False
                await response.write(data)  # A slow client slows the upstream too.
    except ConnectionError:
        raise
    except Exception as failure:
        error = as_request_error(failure)
        if not opened and not codec.refuses_in_stream(error):
            raise error from None
        last = writer.write([End(0, Failure.of(error))])
    finally:
        pinger.cancel()
    await send_headers()
    await response.write_eof(last + writer.close())


def as_request_error(failure: Exception) -> RequestError:
    """Call this while handling the exception."""
    if isinstance(failure, RequestError):
        return failure
    if isinstance(failure, web.HTTPException):
        return RequestError(failure.reason, status=failure.status)
    logs.exception("a request failed")
    return RequestError("internal error", status=500)
