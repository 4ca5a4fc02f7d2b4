"""Callers' keys: their tables in the config, and reading their values. Only a digest is kept."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from lastword.backends.registry import ANY_NAME
from lastword.core.errors import LastwordError
from lastword.core.events import Json
from lastword.protocols.codec import checked
from lastword.settings import Positive, secret

_NAME = re.compile(r"[\w.@-]{1,64}")


class KeySettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    key_env: str | None = None
    key_file: str | None = None
    """Unlike a variable, a file can change while the server runs."""
    models: tuple[str, ...] | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    concurrent_requests: Positive | None = None

    @property
    def has_limits(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrent_requests)


class Key(Struct, frozen=True):
    name: str = ""
    """For logs, metrics and limits. It is empty on a server that asks for no key."""
    digest: str = ""
    """The caller's id, which scopes what is stored and cached. Naming a key does not change it."""
    settings: KeySettings = KeySettings()


def digest_of(value: str) -> str:
    return hashlib.sha256(value.encode(errors="surrogateescape")).hexdigest()


def plain_keys(given: Sequence[str], variable: str | None = None) -> list[Key]:
    """Those of `--api-key`, and then those listed in a variable. They are named by their place."""
    digests = [_checked_digest(value, "--api-key (or LASTWORD_API_KEY)") for value in given]
    if listed := secret(variable, "api_keys_env"):
        values = [value for value in listed.split(",") if value.strip()] or [""]
        digests += [_checked_digest(value, "a key in api_keys_env") for value in values]
    return [Key(f"#{place}", digest) for place, digest in enumerate(digests, 1)]


def named_keys(tables: Mapping[str, Json], models: Collection[str]) -> list[Key]:
    keys: dict[str, Key] = {}
    for name, table in tables.items():
        place = f"keys.{name}"
        if not _NAME.fullmatch(name):
            message = "a key's name needs 1 to 64 letters, digits or characters of _-.@"
            raise LastwordError(f"in the settings, {message}, unlike {name[:80]!r}")
        settings = checked(table, KeySettings, place)
        unknown = [model for model in settings.models or () if model not in models]
        if unknown and ANY_NAME not in models:
            raise LastwordError(
                f"in the settings, {place}.models has {unknown[0]!r}, which is not served"
            )
        digest = _checked_digest(_value(settings, place), f"the value of {place}")
        if other := keys.get(digest):
            raise LastwordError(f"in the settings, keys.{other.name} and {place} are the same key")
        keys[digest] = Key(name, digest, settings)
    return list(keys.values())


def _value(settings: KeySettings, place: str) -> str:
    if bool(settings.key_env) == bool(settings.key_file):
        raise LastwordError(f"in the settings, {place} needs either key_env or key_file")
    if not settings.key_file:
        return secret(settings.key_env, f"{place}.key_env") or ""
    try:
        return Path(settings.key_file).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        # The path is left out, since the key itself may have been given here by mistake.
        why = error.strerror if isinstance(error, OSError) else "it is not text"
        raise LastwordError(f"in the settings, {place}.key_file cannot be read: {why}") from None


def _checked_digest(value: str, source: str) -> str:
    value = value.strip()
    if not value:
        raise LastwordError(f"{source} is empty")
    if value.split()[0].lower() == "bearer":
        raise LastwordError(f"{source} starts with Bearer: give the key alone")
    if "\n" in value:
        raise LastwordError(f"{source} has several lines, so no header could carry it")
    return digest_of(value)
