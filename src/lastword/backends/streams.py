"""Ways to fill, add up and observe a stream of events."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import TypeVar

from lastword.backends.model import Stream
from lastword.core.fold import Fold, Result
from lastword.core.request import Request

T = TypeVar("T")


def putter(batches: "asyncio.Queue[T]") -> Callable[[T], None]:
    """A way for any thread to put into a queue of the running loop."""
    loop = asyncio.get_running_loop()

    def put(item: T) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(batches.put_nowait, item)

    return put


async def collect(request: Request, stream: Stream) -> Result:
    fold = Fold(request.choices)
    async with aclosing(stream):
        async for batch in stream:
            fold.add(batch)
    return fold.result()


async def on_success(
    request: Request, stream: Stream, keep: Callable[[Result], Awaitable[None]]
) -> Stream:
    """Pass a stream on, and give its result to `keep` before the caller can see that it has ended."""
    fold = Fold(request.choices)
    async with aclosing(stream):
        async for batch in stream:
            fold.add(batch)
            if fold.succeeded:
                await keep(fold.result())
            yield batch
