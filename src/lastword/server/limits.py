"""The limits of a server: those of a request, and those on bodies, connections and memory."""

from typing import Annotated

from msgspec import Meta

from lastword.core.limits import RequestLimits, Size


class Limits(RequestLimits, frozen=True, kw_only=True, forbid_unknown_fields=True):
    body_bytes: Size = 32 << 20
    body_brackets: Size = 250_000
    body_commas: Size = 4_000_000
    body_depth: Size = 200
    open_requests: Size = 4096
    request_memory_bytes: Size = 1 << 30
    client_seconds: Annotated[float, Meta(gt=0)] = 75
    upstream_event_bytes: Size = 16 << 20
