"""The log lines that every request leaves, however it ends."""

import time
from contextlib import aclosing

from lastword import logs
from lastword.backend import Stream
from lastword.core.errors import RequestError
from lastword.core.events import Cause, End, Ending, Reasoning, Text, Usage
from lastword.core.request import Request


async def journaled(request: Request, stream: Stream) -> Stream:
    began = time.perf_counter()
    usage, endings = Usage(), list[Ending]()
    content_bytes = reasoning_bytes = 0
    unfinished, status = Cause.CANCELLED, None
    try:
        async with aclosing(stream):
            async for batch in stream:
                for event in batch:
                    if isinstance(event, Text):
                        content_bytes += len(event.text.encode())
                    elif isinstance(event, Usage):
                        usage = event
                    elif isinstance(event, Reasoning):
                        reasoning_bytes += len(event.text.encode())
                    elif isinstance(event, End):
                        endings.append(event.ending)
                        if event.error:
                            unfinished, status = Cause.ERROR, event.error.status
                yield batch
    except Exception as error:
        unfinished, status = Cause.ERROR, error.status if isinstance(error, RequestError) else 500
        raise
    finally:
        for why in dict.fromkeys(e.empty_because for e in endings if e.empty_because):
            logs.warning("request generated tokens but no content", id=request.id, cause=why.value)
        causes = [e.cause for e in endings] + [unfinished] * (len(endings) < request.choices)
        closed = [e.reasoning_closed for e in endings if e.reasoning_closed is not None]
        reasoned = bool(closed or reasoning_bytes)
        logs.info(
            "request complete",
            id=request.id,
            cause=",".join(dict.fromkeys(causes)),
            status=status,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens or None,
            completion_tokens=usage.completion_tokens,
            content_bytes=content_bytes,
            reasoning_tokens=usage.reasoning_tokens if reasoned else None,
            reasoning_bytes=reasoning_bytes if reasoned else None,
            reasoning_closed=bool(closed) and all(closed) if reasoned else None,
            constrained=True if request.constraint or request.tool_choice.forced else None,
            seconds=round(time.perf_counter() - began, 3),
        )
