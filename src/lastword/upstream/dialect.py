"""What the client needs to know about an upstream's protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from lastword.core.events import Json
from lastword.core.request import Request
from lastword.upstream.body import Body, Target
from lastword.upstream.relay import Relay
from lastword.upstream.sse import CharacterJoiner


class Reader(Protocol):
    """Tells a relay what the events of one reply say."""

    def read(self, event: Json) -> None: ...

    def read_done(self) -> None:
        """The upstream has sent `[DONE]`."""


@dataclass(frozen=True)
class Dialect:
    path: Callable[[Request], str]
    body: Callable[[Request, Target], Body]
    """All of the request but its model and its streaming fields."""
    ask_for_stream: Callable[[Body, Request, Target], None]
    key_headers: Callable[[str], dict[str, str]]
    headers: Callable[[Request | None], dict[str, str]]
    reader: Callable[[Relay, CharacterJoiner], Reader]
    event_shape: type
    """What the reader relies on. It is consulted only to tell whose fault an exception is."""
    has_true_finishes: bool
    """Whatever the server."""
