"""From a config's model tables to a registry."""

from functools import partial

from lastword.backends.model import Model
from lastword.backends.registry import Entry, Loader, Registry
from lastword.server import metrics
from lastword.server.config import Config, LocalSettings
from lastword.settings import UpstreamSettings, secret
from lastword.upstream.client import Upstream


def registry_of(config: Config) -> Registry:
    entries = {}
    for name, settings in config.model_settings().items():
        idle_seconds = settings.idle_seconds if isinstance(settings, LocalSettings) else None
        source = _source(name, settings, config)
        entries[name] = Entry(source, settings.detectors, idle_seconds, settings.fallback)
    return Registry(entries)


def _source(
    name: str, settings: LocalSettings | UpstreamSettings, config: Config
) -> Model | Loader:
    if isinstance(settings, LocalSettings):
        return partial(_load, settings, config)
    key = secret(settings.api_key_env, f"models.{name}.api_key_env")
    on_failure = metrics.FAILURES.labels(name).inc
    return Upstream(settings, key, config.limits.upstream_event_bytes, on_failure)


def _load(settings: LocalSettings, config: Config) -> Model:
    from lastword.engine.loader import load  # A gateway never imports the engine.

    model = load(settings.source, settings, config.limits)
    model.warm_up()
    return model
