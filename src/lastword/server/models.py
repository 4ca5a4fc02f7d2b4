"""The models that a server offers, by name."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

from lastword.backends.model import Backend
from lastword.core.errors import RequestError
from lastword.server import metrics
from lastword.server.config import ANY_NAME, Config, LocalSettings
from lastword.settings import Policy, secret
from lastword.upstream.client import Upstream

if TYPE_CHECKING:
    from lastword.engine.local_model import LocalModel

Source = Backend | Callable[[], Backend]
"""A backend, or the slow work of loading one."""


class Models:
    """A request for a model that is still loading waits for it."""

    def __init__(self, sources: Mapping[str, Source], policies: Mapping[str, Policy]) -> None:
        self.policies = policies
        self.names = list(sources)
        self.loaders = {name: source for name, source in sources.items() if callable(source)}
        self.backends = {name: source for name, source in sources.items() if not callable(source)}
        self._loaded = {name: asyncio.Event() for name in self.loaders}

    @classmethod
    def configured(cls, config: Config) -> "Models":
        sources: dict[str, Source] = {}
        for name, settings in (listed := config.model_settings()).items():
            if isinstance(settings, LocalSettings):
                sources[name] = partial(_load, settings, config)
            else:
                key = secret(settings.api_key_env, f"models.{name}.api_key_env")
                sources[name] = Upstream(
                    settings, key, config.limits, metrics.FAILURES.labels(name).inc
                )
        return cls(sources, {name: settings.detectors for name, settings in listed.items()})

    def provide(self, name: str, backend: Backend) -> None:
        self.backends[name] = backend
        self._loaded[name].set()

    @property
    def ready(self) -> bool:
        return all(name in self.backends and self.backends[name].ready for name in self.names)

    async def listed(self) -> list[str]:
        passing = self.backends.get(ANY_NAME)
        theirs = await passing.model_names() if isinstance(passing, Upstream) else []
        return [name for name in dict.fromkeys([*theirs, *self.names]) if name != ANY_NAME]

    def entry(self, name: str) -> str:
        """The name in the config that serves a requested name."""
        for entry in (name, ANY_NAME, *self.names * (len(self.names) == 1)):
            if entry in self.names:
                return entry
        message = f"there is no model {name[:200]!r}; these are served: {', '.join(self.names)}"
        raise RequestError(message, "model", status=404, code="model_not_found")

    async def find(self, name: str) -> tuple[str, Backend]:
        """The name that a reply carries, and the backend."""
        entry = self.entry(name)
        if entry not in self.backends:
            await self._loaded[entry].wait()
        if entry not in self.backends:
            raise RequestError("the server is stopping", status=503)
        return name if entry == ANY_NAME else entry, self.backends[entry]

    @property
    def local(self) -> "dict[str, LocalModel]":
        """Those that run here, and are loaded."""
        own = {name: b for name, b in self.backends.items() if not isinstance(b, Upstream)}
        return cast("dict[str, LocalModel]", own)

    async def close(self) -> None:
        for loaded in self._loaded.values():
            loaded.set()
        for backend in self.backends.values():
            await backend.close()


def _load(settings: LocalSettings, config: Config) -> Backend:
    from lastword.engine.loader import load  # A gateway never imports the engine.

    model = load(settings.source, settings, config.limits)
    model.warm_up()
    return model
