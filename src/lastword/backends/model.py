"""What the server and the library need from anything that answers requests."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Protocol, TypeAlias, TypeVar

from lastword.core.events import Event
from lastword.core.fold import Fold, Result
from lastword.core.request import Request

T = TypeVar("T")
Stream: TypeAlias = AsyncGenerator[list[Event], None]
"""Events, in the batches that they became ready in.

A refusal is raised before the first batch, so that batch means "accepted". A later failure is an
`End` with an error, and closes the stream. The last `End` and the final `Usage` share a batch.
Closing the stream early cancels the work.
"""


class Backend(Protocol):
    @property
    def ready(self) -> bool: ...

    def generate(self, request: Request) -> Stream: ...

    async def count_tokens(self, request: Request) -> int: ...

    def fingerprint(self, request: Request) -> object:
        """All that the reply depends on, as JSON-able data, and as little else as possible."""

    async def close(self) -> None: ...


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
