"""What the client needs to know about an upstream's protocol."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Attachment, Request
from lastword.settings import UpstreamSettings
from lastword.upstream.relay import Relay
from lastword.upstream.sse import CharacterJoiner


@dataclass(frozen=True)
class Dialect:
    path: Callable[[Request], str]
    body: Callable[[Request, UpstreamSettings], Json]
    """All of the request but its model and its streaming fields."""
    streaming: Callable[[Request], Json]
    headers: Callable[[Request | None, str | None], dict[str, str]]
    reader: Callable[[Relay, CharacterJoiner], Callable[[Json], None]]
    mislabels: bool
    """Some of its servers report a reply that the limit cut as finished."""


def refuse(names: Iterable[str], protocol: str) -> None:
    if name := next(iter(names), None):
        raise RequestError(f"{name} cannot be passed to this model's {protocol} upstream", name)


def image_url(part: Attachment, protocol: str) -> str:
    refuse([] if part.url else [f"content of type {part.kind}"], protocol)
    return part.url or ""


def without(body: Mapping[str, Any], *names: str) -> Json:
    """Also without `detectors`, which are for this server alone."""
    return {key: value for key, value in body.items() if key not in names and key != "detectors"}


def present(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def count_of(fields: Any, name: str) -> int:
    value = fields.get(name) if isinstance(fields, dict) else None
    return max(0, int(value)) if isinstance(value, int | float) else 0


def text_of(value: Any) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"expected text, not {type(value).__name__}")
    return value or ""
