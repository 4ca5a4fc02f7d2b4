"""The models that a server offers, by name."""

import asyncio
from collections.abc import Mapping

from lastword.backend import Backend
from lastword.core.errors import RequestError


class Models:
    """It is empty until `provide` is called, and requests wait for that."""

    def __init__(self) -> None:
        self._backends: Mapping[str, Backend] = {}
        self._provided = asyncio.Event()

    def provide(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        self._provided.set()

    @property
    def ready(self) -> bool:
        return self._provided.is_set() and all(b.ready for b in self._backends.values())

    async def all(self) -> Mapping[str, Backend]:
        await self._provided.wait()
        return self._backends

    async def find(self, name: str) -> tuple[str, Backend]:
        """The backend for a name, and the name that it is served under."""
        backends = await self.all()
        if name in backends:
            return name, backends[name]
        if len(backends) == 1:
            return next(iter(backends.items()))
        message = f"there is no model {name[:200]!r}; these are served: {', '.join(backends)}"
        raise RequestError(message, "model", status=404, code="model_not_found")

    async def close(self) -> None:
        for backend in self._backends.values():
            await backend.close()
