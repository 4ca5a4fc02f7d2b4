"""An upstream's bytes to clean events. No I/O."""

from collections.abc import Iterable
from typing import Any

import msgspec

from lastword.core.errors import RequestError
from lastword.core.events import Event
from lastword.upstream.dialect import Dialect
from lastword.upstream.relay import Relay
from lastword.upstream.sse import DONE, EventReader


class ReplyReader:
    def __init__(self, dialect: Dialect, relay: Relay, event_limit: int) -> None:
        self.relay = relay
        self._events = EventReader(event_limit)
        self._read = dialect.reader(relay, self._events.joiner)

    @property
    def done(self) -> bool:
        return self.relay.done

    def feed(self, chunk: bytes) -> list[Event]:
        """An empty chunk is the end of the body."""
        try:
            self._take(self._events.feed(chunk) if chunk else self._events.close())
        except RequestError as error:
            return self.fail(error)
        except (
            AttributeError,
            KeyError,
            TypeError,
            ValueError,
            OverflowError,
            msgspec.MsgspecError,
        ):
            return self.fail(
                RequestError("the upstream sent an event of the wrong shape", status=502)
            )
        if not chunk:
            self.relay.close()
        return self.relay.take()

    def fail(self, error: RequestError) -> list[Event]:
        self.relay.close(error)
        return self.relay.take()

    def _take(self, values: Iterable[Any]) -> None:
        for value in values:
            if value is DONE:
                self.relay.close()
            elif isinstance(value, dict):
                self._read(value)
            if self.relay.done:
                return
