"""The socket: opening it, bounding slow peers, and draining it."""

import asyncio
import logging
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from lastword import logs
from lastword.core.errors import LastwordError
from lastword.server.app import STOP
from lastword.server.config import Certificate, Config

_HEADER_BYTES = 32 << 10
"""For one header. A browser sends all the cookies of a host, whichever port set them."""


def _without_quotes(record: logging.LogRecord) -> bool:
    """aiohttp's own message quotes a header that it cannot parse, which may be a key."""
    kind = record.exc_info[0] if record.exc_info else None
    logs.warning("a connection failed", error=kind and kind.__name__)
    return False


_CONNECTIONS = logging.Logger("connections", logging.WARNING)
_CONNECTIONS.addFilter(_without_quotes)


@asynccontextmanager
async def listening(app: web.Application, config: Config) -> AsyncIterator[str]:
    """Serve within the block, which is given the base URL."""
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        max_field_size=_HEADER_BYTES,
        logger=_CONNECTIONS,
        keepalive_timeout=config.limits.client_seconds,  # This also bounds the wait for headers.
        shutdown_timeout=0.2,
    )
    await runner.setup()
    try:
        server = await _open(runner, config)
        try:
            host = f"[{config.host}]" if ":" in config.host else config.host
            scheme = "https" if config.tls else "http"
            yield f"{scheme}://{host}:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()
    finally:
        await app[STOP]()  # First, since aiohttp's own shutdown discards bodies still on their way.
        await runner.cleanup()


async def _open(runner: web.AppRunner, config: Config) -> asyncio.Server:
    assert runner.server
    tls = _context(config.tls) if config.tls else None
    try:
        server = await asyncio.get_running_loop().create_server(
            runner.server,
            config.host,
            config.port,
            backlog=2048,
            ssl=tls,
            reuse_port=config.workers > 1,
        )
    except OSError as error:
        place = f"{config.host}:{config.port}"
        raise LastwordError(f"cannot listen on {place}: {error.strerror}") from error
    if sys.platform == "linux":
        # Each connection inherits this, and so ends once its peer stops reading.
        milliseconds = min(int(config.limits.client_seconds * 1000), 2**31 - 1)
        for each in server.sockets:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return server


def _context(certificate: Certificate) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate.cert_path, certificate.key_path, password="")
    except OSError as error:
        files = " and ".join(filter(None, (certificate.cert_path, certificate.key_path)))
        advice = "" if certificate.key_path else ". If the key is in another file, give --tls-key"
        raise LastwordError(
            f"cannot load a certificate and its key from {files}: {error}{advice}"
        ) from None
    return context
