"""What is done around a request, for a server that cannot be relied on to refuse or to recover."""

from typing import NamedTuple, Protocol

from lastword.core.events import Json
from lastword.upstream.link import Link


class Room(NamedTuple):
    """In tokens. None is unknown."""

    context: int | None = None
    prompt: int | None = None


class Overseer(Protocol):
    async def recognises(self, link: Link) -> bool:
        """Whether the server is of this kind, where its model list did not show that."""

    async def context(self, link: Link, model: str) -> int | None: ...

    async def admit(self, link: Link, body: Json, size: int) -> Room:
        """Raises if the server would shorten the prompt. `size` is the body's, in bytes."""

    async def embed_whole(self, link: Link, body: Json) -> Json | None:
        """An Embeddings reply for which no text was shortened. None if that cannot be asked for."""

    async def recover(self, link: Link, model: str) -> None:
        """The server has let a request time out."""
