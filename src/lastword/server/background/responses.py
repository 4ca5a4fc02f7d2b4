"""Starting background responses, and reading, following and cancelling them from any process."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.protocols.responses import reply
from lastword.server import exchange
from lastword.server.admission import TICKET, Ticket
from lastword.server.background.event_log import EventLog, Head, Reader, Stores, events_gone
from lastword.server.background.run import Run, Work
from lastword.server.exchange import CALLER
from lastword.server.history import is_id

_POLL_SECONDS = 0.05
"""How often another process's response is looked at, by those who wait for it."""
_LOCAL_POLL_SECONDS = 1.0


class BackgroundResponses:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._runs: dict[tuple[str, str], Run] = {}
        """Those of this process, by caller and id."""

    async def start(self, http: web.Request, work: Work) -> web.StreamResponse:
        name = http[CALLER], reply.response_id(work.request)
        run = self._runs[name] = Run(work, EventLog(self._stores, *name))
        run.task.add_done_callback(lambda _: self._runs.pop(name))
        try:
            queued = await run.opened
        except asyncio.CancelledError:  # The caller has left without the id, so nobody can ask.
            run.cancel()
            raise
        if work.request.delivery.stream:
            return await self.stream(http, name[1], 0)
        return exchange.json_response(queued)

    async def find(self, caller: str, response_id: str) -> Json | None:
        head = await self._head(caller, response_id)
        return head.response if head else None

    async def refuse_to_continue(self, caller: str, response_id: str) -> None:
        """Says why a response has no stored conversation, if it is running or has failed."""
        response = await self.find(caller, response_id)
        if response and (status := response["status"]) in (*reply.UNFINISHED, "failed"):
            message = f"response {response_id} cannot be continued: its status is {status}"
            raise RequestError(message, "previous_response_id")

    async def cancel(self, caller: str, response_id: str) -> Json | None:
        """The response once it has ended, or None if it is no background response."""
        head = await self._ended(caller, response_id)
        return head.response if head else None

    async def delete(self, caller: str, response_id: str) -> bool:
        """One that is running is cancelled first, so that it stores nothing afterwards."""
        if head := await self._ended(caller, response_id):
            await EventLog(self._stores, caller, response_id).delete(head)
        return head is not None

    async def stream(self, http: web.Request, response_id: str, start: int) -> web.StreamResponse:
        """The events from the sequence number `start` on, as they come."""
        response = web.StreamResponse(headers=exchange.STREAM_HEADERS)
        events = self._follow(http[CALLER], response_id, start, http[TICKET])
        with suppress(ConnectionError):
            try:
                async with aclosing(events):
                    async for frames in events:
                        await response.prepare(http)
                        await response.write(frames)
            except RequestError as error:
                if not response.prepared:
                    raise
                await response.write(reply.stream_error(error))
        return response

    async def close(self) -> None:
        """What is still running is left to lapse."""
        if tasks := [run.task for run in self._runs.values()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for store in self._stores:
            await store.close()

    async def _head(self, caller: str, response_id: str) -> Head | None:
        log = EventLog(self._stores, caller, response_id)
        return await log.head() if is_id(response_id) else None

    async def _ended(self, caller: str, response_id: str) -> Head | None:
        """A process that has died cannot answer, and then this waits for its response to lapse."""
        head = await self._head(caller, response_id)
        if head is None or head.is_final:
            return head
        log = EventLog(self._stores, caller, response_id)
        if run := self._runs.get((caller, response_id)):
            run.cancel()
            await asyncio.wait([run.task])
        else:
            await log.ask_to_cancel()
        while True:
            head = await log.head()
            if head is None or head.is_final:
                return head
            await asyncio.sleep(_POLL_SECONDS)

    async def _follow(
        self, caller: str, response_id: str, start: int, ticket: Ticket
    ) -> AsyncGenerator[bytes, None]:
        """Whenever it has caught up, it gives something, even if that is empty."""
        log = EventLog(self._stores, caller, response_id)
        reader, head = Reader(log, start), await log.head()
        while head:
            run = self._runs.get((caller, response_id))
            written = run.next_write() if run else asyncio.Event()
            async for frames in reader.read(head):
                ticket.hold_reply(len(frames))
                yield frames
            if head.is_final:
                return
            yield b""
            is_alive = (await log.signals()).is_alive
            if is_alive:
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        written.wait(), _LOCAL_POLL_SECONDS if run else _POLL_SECONDS
                    )
            else:
                head = await log.head()
        raise events_gone()
