"""The models that a server offers, by name. A request holds its model through a lease.

A registry's names never change. A reload makes a new registry, which takes over the models that have
not changed, and a model is closed with the last registry that offers it.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from lastword.backends.model import Model
from lastword.backends.residency import Loader as Loader
from lastword.backends.residency import Residency
from lastword.core.errors import RequestError
from lastword.settings import Policy

ANY_NAME = "*"
"""The entry that takes every name which no other has, and passes the name on."""


class Entry(NamedTuple):
    source: Model | Loader
    policy: Policy
    idle_seconds: float | None = None
    """If given, the model is loaded at its first use, and unloaded after this long without one."""
    fallback: tuple[str, ...] = ()


class Lease(NamedTuple):
    entry: str
    """The name in the config. Unlike the caller's name, it is safe as a metric's label."""
    name: str
    """The name that the reply carries."""
    model: Model
    policy: Policy


class Registry:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.names = list(entries)
        self.policies = {name: entry.policy for name, entry in entries.items()}
        self._fallbacks = {name: entry.fallback for name, entry in entries.items()}
        self._residencies = {
            name: Residency(name, entry.source, entry.idle_seconds)
            for name, entry in entries.items()
        }
        self._allowed: Collection[str] | None = None
        self._closed = False

    @property
    def ready(self) -> bool:
        return all(residency.ready for residency in self._residencies.values())

    @property
    def loaded(self) -> dict[str, Model]:
        return {name: each.model for name, each in self._residencies.items() if each.model}

    def restricted_to(self, allowed: Collection[str] | None) -> "Registry":
        """The same models as one key sees them: it cannot list or lease any other."""
        if allowed is None:
            return self
        view = copy.copy(self)
        view._allowed = allowed
        return view

    def allows(self, name: str) -> bool:
        """A name that goes to the entry `*` is allowed either by itself or by `*`."""
        if self._allowed is None:
            return True
        entry = self.entry_for(name)
        return entry in self._allowed or (entry == ANY_NAME and name in self._allowed)

    def entry_for(self, name: str) -> str | None:
        if name in self._residencies:
            return name
        if ANY_NAME in self._residencies:
            return ANY_NAME
        return self.names[0] if len(self.names) == 1 else None

    def resolve(self, name: str) -> tuple[str, str]:
        """A requested name's entry, and the name that its reply carries. This loads nothing."""
        entry = self.entry_for(name)
        if entry is not None and self.allows(name):
            return entry, name if entry == ANY_NAME else entry
        offered = ", ".join(self.names if self._allowed is None else self._allowed) or "none"
        if entry is None:
            message = f"there is no model {name[:200]!r}; these are served: {offered}"
            raise RequestError(message, "model", status=404, code="model_not_found")
        message = f"this key may not use the model {name[:200]!r}; it may use: {offered}"
        raise RequestError(message, "model", status=403, code="model_not_allowed")

    def fallbacks(self, name: str) -> list[str]:
        """Those of a name's model that this key may use."""
        return list(filter(self.allows, self._fallbacks[self.resolve(name)[0]]))

    @asynccontextmanager
    async def lease(self, name: str) -> AsyncIterator[Lease]:
        """The model that serves a requested name. If it is not in memory, this waits for it."""
        entry, reply_name = self.resolve(name)
        residency = self._residencies[entry]
        try:
            model = await residency.acquire()
            yield Lease(entry, reply_name, model, self.policies[entry])
        finally:
            residency.release()

    async def listed(self) -> dict[str, int | None]:
        """Each name with its context length, where that is known.

        Encoders come last, since a chat client takes the first name for its default.
        """
        passed = await self.loaded[ANY_NAME].passed_models() if ANY_NAME in self.loaded else {}
        own = [name for name in self.names if name != ANY_NAME and self.allows(name)]
        encoders = {name for name, model in self.loaded.items() if not model.generates}
        own.sort(key=encoders.__contains__)
        contexts = await asyncio.gather(*map(self.context_length, own))
        allowed = {name: context for name, context in passed.items() if self.allows(name)}
        return allowed | dict(zip(own, contexts, strict=True))

    async def context_length(self, name: str) -> int | None:
        """This loads nothing."""
        model = self.loaded.get(self.resolve(name)[0])
        return await model.context_length(name) if model else None

    def take_over(self, previous: "Registry", unchanged: Iterable[str]) -> None:
        """Call this before any use. A model whose engine has died is not taken, so it loads anew."""
        for name in unchanged:
            if (residency := previous._residencies[name]).ready:
                residency.registries += 1
                self._residencies[name] = residency

    async def load(self) -> None:
        """Every model that does not wait for its first use."""
        for residency in self._residencies.values():
            if not residency.loads_on_demand:
                await residency.load()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for residency in self._residencies.values():
            residency.registries -= 1
        for residency in self._residencies.values():
            if not residency.registries:
                await residency.close()
