"""A schema in the subset that Anthropic's API takes. The reply is still checked against all of it."""

from typing import Any

from lastword.core.events import Json
from lastword.protocols.codec import encode

_KEPT = {"type", "enum", "const", "required", "title", "description", "$ref"}
_DECIDING = {"type", "enum", "const", "$ref", "anyOf", "allOf"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6"}
_FORMATS |= {"uuid"}


class _Open(Exception):
    """The subset cannot say this without ruling out the values that the caller wants."""


def closed(schema: Json) -> Json | None:
    """None for a schema that has a free-form object or value in it."""
    try:
        return _closed(schema)
    except (_Open, RecursionError):
        return None


def _closed(schema: Any) -> Json:
    if not isinstance(schema, dict):
        raise _Open
    kept: Json = {}
    described: Json = {}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            kept[key] = {name: _closed(each) for name, each in value.items()}
        elif key in ("anyOf", "oneOf", "allOf") and isinstance(value, list):
            kept["allOf" if key == "allOf" else "anyOf"] = list(map(_closed, value))
        elif key == "items":
            kept[key] = _closed(value)
        elif key in _KEPT or _is_supported_value(key, value):
            kept[key] = value
        elif key not in ("additionalProperties", "$schema"):
            described[key] = value
    kinds = kept.get("type")
    if "properties" in kept or "object" in (kinds if isinstance(kinds, list) else [kinds]):
        others = schema.get("additionalProperties")
        wants_other_keys = others or "patternProperties" in schema
        if wants_other_keys or not (kept.get("properties") or others is False):
            raise _Open
        kept = {"type": "object", "properties": {}} | kept | {"additionalProperties": False}
    if _DECIDING.isdisjoint(kept):
        raise _Open
    if described:
        kept["description"] = f"{kept.get('description', '')}\n{encode(described).decode()}".strip()
    return kept


def _is_supported_value(key: str, value: Any) -> bool:
    is_format = key == "format" and isinstance(value, str) and value in _FORMATS
    return is_format or (key == "minItems" and value in (0, 1))
