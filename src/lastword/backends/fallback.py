"""Trying other models when one fails before its reply has begun."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, aclosing

from lastword.backends.model import Stream
from lastword.core.errors import RequestError
from lastword.core.events import Detections, End, Event, Extra, Notice, Usage


async def first_to_begin(
    replies: Iterable[Callable[[], Awaitable[Stream]]], on_failure: Callable[[RequestError], None]
) -> Stream:
    """The first of the replies that begins. If none does, the first one's error is raised.

    The first model's refusal is the caller's answer. A later one may refuse what the first would
    have served, such as an image, and is then passed over.
    """
    first_error = None
    for reply in replies:
        async with AsyncExitStack() as stack:
            try:
                stream = await stack.enter_async_context(aclosing(await reply()))
                opening = await _opening(stream)
            except RequestError as error:
                if not (first_error or _is_failure(error)):
                    raise
                first_error = first_error or error
                on_failure(error)
                continue
            yield opening
            async for batch in stream:
                yield batch
            return
    assert first_error
    raise first_error


async def _opening(stream: Stream) -> list[Event]:
    """All the events up to the first batch that the caller would see something of."""
    events: list[Event] = []
    async for batch in stream:
        events += batch
        shown = next(
            (e for e in batch if not isinstance(e, Usage | Extra | Detections | Notice)), None
        )
        if isinstance(shown, End) and shown.error:
            raise shown.error
        if shown:
            break
    return events


def _is_failure(error: RequestError) -> bool:
    is_misconfigured = error.downstream and error.status in (401, 402, 403, 404, 408)
    return error.status >= 500 or error.status == 429 or is_misconfigured
