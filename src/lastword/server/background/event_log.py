"""A background response's stream, in stores that every process can read.

    events store    head:ID     the response as it last stood, and how many chunks and events it had
                    ID:N        the Nth chunk: some events, exactly as they are sent
    signals store   alive:ID    lapses unless the generating process renews it
                    cancel:ID   asks that process to stop

Only the generating process writes the head and the chunks. Every client reads from here, even the
one that made the response, so no event is ever sent that could not be sent again.

Chunks are written in order, the final head after the last chunk, and `alive` is removed after that.
So a reader that finds no `alive`, and then a head that is not final, knows that the writer is dead.
Every such reader makes the same last event, and nobody has to clean up.
"""

from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lastword.backends.stores import Put, Record, Store
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.protocols.codec import encode
from lastword.protocols.responses import reply

EVENTS_PREFIX = "lastword:background:1"
SIGNALS_PREFIX = "lastword:background-signals:1"
LAPSE_SECONDS = 15.0
CHUNKS_AT_ONCE = 16
_FRAME_END = b"\n\n"


class Stores(NamedTuple):
    events: Store
    signals: Store
    """Its entries last `LAPSE_SECONDS`."""


class Head(Struct, frozen=True):
    response: Json
    chunks: int
    events: int
    has_lapsed: bool = False
    """The writer died, so `response` was marked as failed by its reader."""

    @property
    def is_final(self) -> bool:
        return self.response["status"] not in reply.UNFINISHED


class Chunk(Struct, frozen=True, array_like=True):
    first: int
    """The sequence number of its first event."""
    frames: bytes

    @property
    def end(self) -> int:
        return self.first + self.frames.count(_FRAME_END)

    def since(self, number: int) -> bytes:
        """The events from a sequence number on."""
        return self.frames.split(_FRAME_END, max(0, number - self.first))[-1]


class Signals(NamedTuple):
    is_alive: bool
    is_cancelled: bool


class EventLog:
    def __init__(self, stores: Stores, caller: str, response_id: str) -> None:
        self._events, self._signals = stores
        self.capacity = self._events.room.capacity
        self._id = response_id
        self._caller = caller
        self._head, self._alive, self._cancel = (
            f"{kind}:{response_id}" for kind in ("head", "alive", "cancel")
        )

    async def signals(self) -> Signals:
        alive, cancel = await self._signals.get(self._caller, [self._alive, self._cancel])
        return Signals(alive is not None, cancel is not None)

    async def head(self) -> Head | None:
        is_alive = (await self.signals()).is_alive
        (data,) = await self._events.get(self._caller, [self._head])
        if data is None:
            return None
        head = msgspec.json.decode(data, type=Head)
        if is_alive or head.is_final:
            return head
        error = RequestError("the process that was generating this response stopped", status=503)
        return replace(head, response=reply.as_failed(head.response, error), has_lapsed=True)

    async def chunks(self, start: int) -> list[Chunk | None]:
        """None stands for one that has not been written yet, or is gone."""
        names = [self._chunk_name(index) for index in range(start, start + CHUNKS_AT_ONCE)]
        values = await self._events.get(self._caller, names)
        return [msgspec.msgpack.decode(data, type=Chunk) if data else None for data in values]

    async def put_chunk(self, index: int, chunk: Chunk) -> None:
        """One that is too large leaves a gap, as one that was evicted does."""
        record = Record(self._chunk_name(index), msgspec.msgpack.encode(chunk))
        await self._events.put(self._caller, record)

    async def put_head(self, head: Head) -> None:
        if not head.is_final:
            await self._signals.put(self._caller, Record(self._alive, b"1"))
        outcome = await self._events.put(self._caller, Record(self._head, encode(head)))
        if outcome is not Put.STORED:
            message = "the response is larger than this key's room for stored responses"
            raise RequestError(message, "background", status=413)
        if head.is_final:
            await self._signals.delete(self._caller, self._alive)

    async def ask_to_cancel(self) -> None:
        await self._signals.put(self._caller, Record(self._cancel, b"1"))

    async def delete(self, head: Head) -> None:
        index = 0  # A writer that died had written chunks beyond its head's count.
        while (
            await self._events.delete(self._caller, self._chunk_name(index)) or index < head.chunks
        ):
            index += 1
        await self._events.delete(self._caller, self._head)

    def _chunk_name(self, index: int) -> str:
        return f"{self._id}:{index}"


class Reader:
    """One client's way through a log. Events before its start may be gone, but none after it."""

    def __init__(self, log: EventLog, start: int) -> None:
        self._log = log
        self._chunk = 0
        self._wanted = start
        """The sequence number of the next event to give."""
        self._seen = 0
        """How many events the log is known to have had."""

    async def read(self, head: Head) -> AsyncIterator[bytes]:
        """What is new. `head` was read earlier, so every chunk that it counts has been written."""
        while True:
            chunks = await self._log.chunks(self._chunk)
            found = max((count for count, chunk in enumerate(chunks, 1) if chunk), default=0)
            gone = min(len(chunks), head.chunks - self._chunk)
            self._chunk += max(found, gone)
            if frames := b"".join(map(self._take, filter(None, chunks))):
                yield frames
            if found < len(chunks) and self._chunk >= head.chunks:
                break
        if self._wanted < head.events:
            raise events_gone()
        last = max(self._seen, head.events)
        if head.has_lapsed and self._wanted <= last:
            yield reply.last_event(head.response, last)

    def _take(self, chunk: Chunk) -> bytes:
        if chunk.first > self._wanted:
            raise events_gone()
        frames, self._seen = chunk.since(self._wanted), chunk.end
        self._wanted = max(self._wanted, self._seen)
        return frames


def events_gone() -> RequestError:
    message = "those events of the response have expired, been evicted or been deleted"
    return RequestError(message, "starting_after", status=404, code="events_not_found")
