"""What a reload replaces: the models, detectors and keys.

A request takes the current deployment as it arrives, and uses no other. A reload builds and loads a
whole new one beside it, and only then makes that current, so a failure changes nothing. The old one
is closed when its last request has ended.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aiohttp import web

from lastword.backends.registry import Registry
from lastword.backends.residency import in_background
from lastword.core.events import Json
from lastword.guard.catalog import Catalog
from lastword.server.access import Access
from lastword.server.config import Config
from lastword.server.models import registry_of

_NOT_THE_MODEL_ITSELF = ("detectors", "fallback")
"""Keys of a model's table that can change without its being loaded again."""


class Deployment:
    def __init__(
        self,
        registry: Registry,
        config: Config,
        access: Access,
        previous: "Deployment | None" = None,
    ) -> None:
        self.registry = registry
        self.config = config
        self.access = access
        self.catalog: Catalog = Catalog(config.detectors, previous.catalog if previous else None)
        for name, policy in registry.policies.items():
            self.catalog.check_policy(policy, f"models.{name}.detectors")
        self.recipes = {name: _recipe(table) for name, table in config.models.items()}
        self.requests = 0

    async def close(self) -> None:
        """Whatever waits for a detector or a model ends with an error."""
        await self.catalog.close()
        await self.registry.close()


def _recipe(table: Json) -> object:
    """All that goes into loading a model, apart from the model's own files."""
    template = None
    if path := table.get("chat_template"):
        with suppress(OSError):  # The loader reports it.
            template = Path(path).read_bytes()
    return {key: table[key] for key in table if key not in _NOT_THE_MODEL_ITSELF}, template


class Deployments:
    def __init__(self, first: Deployment) -> None:
        self.current = first
        self._replaced: set[Deployment] = set()
        """Those that still have requests."""
        self._closing: set[asyncio.Task[None]] = set()

    @contextmanager
    def hold(self) -> Iterator[Deployment]:
        deployment = self.current
        deployment.requests += 1
        try:
            yield deployment
        finally:
            deployment.requests -= 1
            self._close_if_done(deployment)

    async def replace(self, config: Config, access: Access) -> None:
        """Only one call may run at a time."""
        old = self.current
        # A detector may be a model, which is slow to load.
        new = await in_background(lambda: Deployment(registry_of(config), config, access, old))
        unchanged = [name for name, each in new.recipes.items() if old.recipes.get(name) == each]
        new.registry.take_over(old.registry, unchanged)
        try:
            await new.registry.load()
        except BaseException:
            await new.close()
            raise
        self.current = new
        self._replaced.add(old)
        self._close_if_done(old)

    async def close(self) -> None:
        replaced, self._replaced = self._replaced, set()
        for deployment in (*replaced, self.current):
            await deployment.close()
        await asyncio.gather(*self._closing)

    def _close_if_done(self, deployment: Deployment) -> None:
        if not deployment.requests and deployment in self._replaced:
            self._replaced.remove(deployment)
            closing = asyncio.create_task(deployment.close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)


DEPLOYMENT = web.RequestKey("deployment", Deployment)
MODELS = web.RequestKey("models", Registry)
"""The deployment's models as the request's key may use them. Routes lease from this alone."""
