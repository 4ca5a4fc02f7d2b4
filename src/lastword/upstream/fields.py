"""Small helpers for the JSON that is sent to upstreams and read from them."""

from collections.abc import Iterable, Mapping
from typing import Any

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Attachment
from lastword.core.spellings import advised, field_advice
from lastword.upstream import errors


def refuse(names: Iterable[str], protocol: str, asked_in: str = "") -> None:
    """`asked_in` is the caller's protocol, whose own spelling of the field is then suggested."""
    if name := next(iter(names), None):
        problem = f"{name} cannot be passed to this model's {protocol} upstream"
        raise RequestError(advised(problem, asked_in and field_advice(name, asked_in)), name)


def image_url(part: Attachment, protocol: str) -> str:
    refuse([] if part.url else [f"content of type {part.kind}"], protocol)
    return part.url or ""


def without(body: Mapping[str, Any], *names: str) -> Json:
    """Also without `detectors`, which are for this server alone."""
    return {key: value for key, value in body.items() if key not in names and key != "detectors"}


def present(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def unknown(fields: Json, known: set[str]) -> Json:
    return {key: value for key, value in fields.items() if key not in known and value is not None}


def count_of(fields: Any, name: str) -> int:
    value = fields.get(name) if isinstance(fields, dict) else None
    return max(0, int(value)) if isinstance(value, int | float) and value < 2**63 else 0


def text_of(value: Any) -> str:
    if not isinstance(value, str | None):
        raise errors.wrong_shape()
    return value or ""
