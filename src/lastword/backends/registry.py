"""The models that a server offers, by name. A request holds its model through a lease."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeAlias

from lastword.backends.model import Model
from lastword.core.errors import RequestError
from lastword.settings import Policy

ANY_NAME = "*"
"""The entry that takes every name which no other has, and passes the name on."""

Loader: TypeAlias = Callable[[], Model]
"""The slow work of loading a model."""


class Entry(NamedTuple):
    source: Model | Loader
    policy: Policy
    fallback: tuple[str, ...] = ()


class Lease(NamedTuple):
    entry: str
    """The name in the config. Unlike the caller's name, it is safe as a metric's label."""
    name: str
    """The name that the reply carries."""
    model: Model
    policy: Policy
    fallback: tuple[str, ...]


class Registry:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.names = list(entries)
        self.policies = {name: entry.policy for name, entry in entries.items()}
        self._fallbacks = {name: entry.fallback for name, entry in entries.items()}
        self.loaded: dict[str, Model] = {}
        self.loaders: dict[str, Loader] = {}
        for name, (source, *_) in entries.items():
            if isinstance(source, Model):
                self.loaded[name] = source
            else:
                self.loaders[name] = source
        self._has_loaded = {name: asyncio.Event() for name in self.loaders}

    @property
    def ready(self) -> bool:
        return all(name in self.loaded and self.loaded[name].ready for name in self.names)

    def provide(self, name: str, model: Model) -> None:
        """A loader has finished."""
        self.loaded[name] = model
        self._has_loaded[name].set()

    @asynccontextmanager
    async def lease(self, name: str) -> AsyncIterator[Lease]:
        """The model that serves a requested name. If it is still loading, this waits for it."""
        entry = self._entry_for(name)
        if entry not in self.loaded:
            await self._has_loaded[entry].wait()
        if entry not in self.loaded:
            raise RequestError("the server is stopping", status=503)
        reply_name = name if entry == ANY_NAME else entry
        yield Lease(
            entry, reply_name, self.loaded[entry], self.policies[entry], self._fallbacks[entry]
        )

    async def listed(self) -> dict[str, int | None]:
        """Each name with its context length, where that is known."""

        async def context(name: str) -> int | None:
            return await self.loaded[name].context_length(name) if name in self.loaded else None

        passed = await self.loaded[ANY_NAME].passed_models() if ANY_NAME in self.loaded else {}
        own = [name for name in self.names if name != ANY_NAME]
        return passed | dict(zip(own, await asyncio.gather(*map(context, own)), strict=True))

    async def close(self) -> None:
        for has_loaded in self._has_loaded.values():
            has_loaded.set()
        for model in self.loaded.values():
            await model.close()

    def _entry_for(self, name: str) -> str:
        if name in self.names:
            return name
        if ANY_NAME in self.names:
            return ANY_NAME
        if len(self.names) == 1:
            return self.names[0]
        message = f"there is no model {name[:200]!r}; these are served: {', '.join(self.names)}"
        raise RequestError(message, "model", status=404, code="model_not_found")
