"""An upstream's bytes to clean events. No I/O."""

from collections.abc import Iterable
from typing import Any

import msgspec

from lastword import logs
from lastword.core.errors import RequestError
from lastword.core.events import Event, Json
from lastword.upstream import errors
from lastword.upstream.dialect import Dialect
from lastword.upstream.relay import Relay
from lastword.upstream.sse import DONE, EventReader


class ReplyReader:
    """A failure does not end the reply at once, since another replica may be able to go on."""

    def __init__(self, dialect: Dialect, relay: Relay, event_limit: int) -> None:
        self.relay = relay
        self.failure: RequestError | None = None
        self._events = EventReader(event_limit)
        self._reader = dialect.reader(relay, self._events.joiner)
        self._shape = dialect.event_shape

    @property
    def done(self) -> bool:
        return self.relay.done or self.failure is not None

    def feed(self, chunk: bytes) -> list[Event]:
        """An empty chunk is the end of the body."""
        try:
            self._take(self._events.feed(chunk) if chunk else self._events.close())
        except RequestError as error:
            return self.fail(error)
        return self.relay.take() if chunk else self.fail(errors.no_finish())

    def fail(self, error: RequestError) -> list[Event]:
        """A failure after every choice has ended is no failure."""
        if self.relay.is_complete:
            self.relay.close(error)
        elif not self.relay.done:
            self.failure = error
        return self.relay.take()

    def give_up(self) -> list[Event]:
        """The text that was held back, and the failure as an ending."""
        if self.failure:
            self.relay.close(self.failure)
        return self.relay.take()

    def _take(self, values: Iterable[Any]) -> None:
        for value in values:
            if value is DONE:
                self._reader.read_done()
                self.relay.confirm_finishes()
                raise errors.no_finish()
            if isinstance(value, dict):
                try:
                    self._reader.read(value)
                except RequestError:
                    raise
                except Exception:
                    raise self._blame(value) from None
            if self.relay.done:
                return

    def _blame(self, event: Json) -> RequestError:
        """Call this while handling the exception that reading an event has raised."""
        try:
            msgspec.convert(event, self._shape)
        except (msgspec.ValidationError, RecursionError):
            return errors.wrong_shape()
        logs.exception("reading an upstream's reply failed")
        return RequestError("internal error", status=500)
