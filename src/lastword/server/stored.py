"""The routes of a response that has been made: a stored one, or a background one in any state."""

import re

from aiohttp import web

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.server.admission import TICKET
from lastword.server.background.responses import BackgroundResponses
from lastword.server.exchange import CALLER, json_response
from lastword.server.history import History, not_found

CANCEL = "/v1/responses/{id}/cancel"
_SEQUENCE_NUMBER = re.compile(r"-1|[0-9]{1,18}")


class StoredRoutes:
    def __init__(self, history: History, background: BackgroundResponses) -> None:
        self._history = history
        self._background = background

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/responses/{id}", self.get),
            web.delete("/v1/responses/{id}", self.delete),
            web.post(CANCEL, self.cancel),
        ]

    async def get(self, http: web.Request) -> web.StreamResponse:
        start = _stream_start(http)
        response = await self._response(http)
        if start is None:
            return json_response(response)
        if not response.get("background"):
            raise RequestError("only a background response can be streamed again", "stream")
        return await self._background.stream(http, response["id"], start)

    async def cancel(self, http: web.Request) -> web.Response:
        """A response that has already ended is returned as it is."""
        ended = await self._background.cancel(http[CALLER], http.match_info["id"])
        response = ended or await self._response(http)
        if not response.get("background"):
            raise RequestError("only a background response can be cancelled")
        return json_response(response)

    async def delete(self, http: web.Request) -> web.Response:
        response_id = http.match_info["id"]
        had_events = await self._background.delete(http[CALLER], response_id)
        if not (await self._history.delete(response_id, http[CALLER]) or had_events):
            raise not_found(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _response(self, http: web.Request) -> Json:
        """A background response joins the history only once it has ended, and not if it failed."""
        response_id = http.match_info["id"]
        try:
            return await self._history.get(response_id, http[CALLER], http[TICKET])
        except RequestError as error:
            if error.status == 404 and (
                found := await self._background.find(http[CALLER], response_id)
            ):
                return found
            raise


def _stream_start(http: web.Request) -> int | None:
    """The sequence number of the first event that is wanted, or None if no stream is."""
    stream, after = http.query.get("stream", "").lower(), http.query.get("starting_after")
    if stream not in ("true", "false", ""):
        raise RequestError("stream must be true or false", "stream")
    if after and not _SEQUENCE_NUMBER.fullmatch(after):
        raise RequestError("starting_after must be an event's sequence_number", "starting_after")
    return int(after or -1) + 1 if stream == "true" else None
