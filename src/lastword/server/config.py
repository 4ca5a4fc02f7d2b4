"""The config file. Any mistake in it, an unknown key included, is reported with its key."""

import re
import tomllib
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from lastword.backends.registry import ANY_NAME
from lastword.core.errors import LastwordError
from lastword.core.events import Json
from lastword.formats.records import FORMATS
from lastword.protocols.codec import checked, overlay
from lastword.server.limits import Limits
from lastword.settings import (
    EngineSettings,
    LogFormat,
    Policy,
    Positive,
    Seconds,
    UpstreamSettings,
    shaped,
)
from lastword.upstream.servers import SERVERS

_YAML_OR_JSON = re.compile(r"(\s*#.*\n)*+\s*(---|\{|[\w-]+:\s)")
"""How such a file begins, after any comments."""
_TOML_WANTED = (
    "it is YAML or JSON, and --config takes TOML, with a [models.NAME] table for each model."
    " An FMS Guardrails Orchestrator's YAML goes in --orchestrator-config"
)
_ORIGIN_WORDS = "an origin such as https://app.example, with no * or path"
WebOrigin = Annotated[str, shaped(r"^[\w-]+://[^/*\s]+/?$", _ORIGIN_WORDS)]
RedisUrl = Annotated[str, shaped(r"^(rediss?|unix)://", "a URL such as redis://HOST:6379")]


class LocalSettings(EngineSettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: str
    detectors: Policy = Policy()
    fallback: tuple[str, ...] = ()
    idle_seconds: Seconds | None = None
    """Load the model at its first use, and unload it after this long without one."""


class Retention(Struct, frozen=True, forbid_unknown_fields=True):
    seconds: Seconds = 3600
    mib: Positive = 64
    shares: Positive = 4
    """How many keys can fill their room at once."""


class Certificate(Struct, frozen=True, forbid_unknown_fields=True):
    cert_path: str
    key_path: str | None = None
    """If the key is not in the certificate's file."""


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    api_keys_env: str | None = None
    """The variable that holds the callers' keys, separated by commas."""
    allowed_origins: tuple[WebOrigin, ...] = ()
    tls: Certificate | None = None
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    drain_seconds: Annotated[float, Meta(ge=0)] = 10
    log_format: LogFormat = "text"
    redis: RedisUrl | None = None
    limits: Limits = Limits()
    cache: Retention | None = None
    responses: Retention = Retention()
    passthrough_headers: tuple[str, ...] = ()
    bearer_header: str | None = None
    """One of those headers, in lower case, whose value goes on as a bearer token instead."""
    models: dict[str, Json] = {}
    detectors: dict[str, Json] = {}
    keys: dict[str, Json] = {}

    def model_settings(self) -> dict[str, LocalSettings | UpstreamSettings]:
        models = {name: _model(name, table) for name, table in self.models.items()}
        for name, settings in models.items():
            others = [other for other in models if other not in (name, ANY_NAME)]
            if wrong := [other for other in settings.fallback if other not in others]:
                key = f"models.{name}.fallback"
                raise LastwordError(f"in the settings, {key}: {wrong[0]!r} is no other model here")
        return models


def _model(name: str, table: Json) -> LocalSettings | UpstreamSettings:
    key = f"models.{name}"
    if ("source" in table) == ("upstream" in table):
        raise LastwordError(f"in the settings, {key} needs either source or upstream")
    settings = (
        checked(table, LocalSettings, key)
        if "source" in table
        else checked(table, UpstreamSettings, key)
    )
    if settings.format and settings.format not in FORMATS:
        raise LastwordError(f"in the settings, {key}.format must be one of: {', '.join(FORMATS)}")
    if isinstance(settings, UpstreamSettings) and settings.server not in (None, *SERVERS):
        raise LastwordError(f"in the settings, {key}.server must be one of: {', '.join(SERVERS)}")
    return settings


def _with_source(table: Json) -> Json:
    """An adapter that is given alone is the source too, and names its own base model."""
    is_alone = "adapter" in table and "upstream" not in table
    return {"source": table["adapter"]} | table if is_alone else table


def combined(table: Json, flags: Json, named: dict[str, Json], engine: Json) -> Config:
    """A file's table under the flags: its own, those of the models named, and every local model's."""
    config = checked(overlay(table, flags), Config)
    models = {name: _with_source(each) for name, each in config.models.items()}
    for name, given in named.items():
        models[name] = models.get(name, {} if name == ANY_NAME else {"source": name}) | given
    local = {name: each | engine for name, each in models.items() if "source" in each}
    return replace(config, models=models | local)


def renamed(config: Config, model: str | None, served_name: str) -> Config:
    """`model` is the one that the command line names."""
    if model is None:
        raise LastwordError("--served-model-name names a local model, so give one to serve")
    is_taken = served_name != model and served_name in config.models
    if is_taken or served_name.strip() in ("", ANY_NAME):
        raise LastwordError(f"--served-model-name needs a name of its own, unlike {served_name!r}")
    models = {served_name if name == model else name: each for name, each in config.models.items()}
    return replace(config, models=models)


def read_file(path: Path) -> Json:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LastwordError(f"cannot read {path}: {error}") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        is_yaml = path.suffix in (".yaml", ".yml", ".json") or _YAML_OR_JSON.match(text)
        raise LastwordError(f"cannot read {path}: {_TOML_WANTED if is_yaml else error}") from None
