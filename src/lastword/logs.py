"""Log lines, as `event key=value ...` on the standard `lastword` logger. They hold no user text."""

import logging
import os
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

import msgspec

LOGGER = logging.getLogger("lastword")
_SEPARATORS = frozenset(' "=')


def _line(event: str, fields: dict[str, Any]) -> str:
    """A value with anything but plain characters is quoted, so it cannot forge a field or a line."""
    parts = [event]
    for key, value in fields.items():
        if value is not None:
            plain = isinstance(value, str) and value.isprintable() and _SEPARATORS.isdisjoint(value)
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


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "event": vars(record).get("event", record.msg),
        }
        fields = {k: v for k, v in vars(record).get("fields", {}).items() if v is not None}
        return msgspec.json.encode(head | fields).decode()


def to_stderr(*, as_json: bool) -> None:
    """For the server. A program that uses the library sets up its own logging."""
    handler = logging.StreamHandler()
    readable = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s")
    handler.setFormatter(_JsonFormatter() if as_json else readable)
    LOGGER.handlers = [handler]
    LOGGER.setLevel(logging.INFO)
    if as_json or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
