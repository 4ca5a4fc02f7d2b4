"""Log lines, as `event key=value ...` on the standard `lastword` logger. They hold no user text."""

import logging
import sys
import traceback
from typing import Any

import msgspec

LOGGER = logging.getLogger("lastword")


def _line(event: str, fields: dict[str, Any]) -> str:
    """A value with anything but plain characters is quoted, so it cannot forge a field or a line."""
    parts = [event]
    for key, value in fields.items():
        plain = isinstance(value, str) and value.isprintable() and not {*value} & {*' "='}
        if value is not None:
            parts.append(f"{key}={value if plain else msgspec.json.encode(value).decode()}")
    return " ".join(parts)


def _log(level: int, event: str, fields: dict[str, Any]) -> None:
    if LOGGER.isEnabledFor(level):
        LOGGER.log(level, _line(event, fields), extra={"event": event, "fields": fields})


def info(event: str, **fields: Any) -> None:
    _log(logging.INFO, event, fields)


def warning(event: str, **fields: Any) -> None:
    _log(logging.WARNING, event, fields)


def exception(event: str, **fields: Any) -> None:
    """Where and what, but not the exception's message, which may quote a prompt."""
    kind, _, trace = sys.exc_info()
    places = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(trace)]
    _log(logging.ERROR, event, {**fields, "error": kind and kind.__name__, "at": places[-6:]})
