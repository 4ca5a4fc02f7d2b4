"""One HTTP request as the operator sees it: who asked for what, and under which ids."""

import re
from typing import Any

from aiohttp import web

from lastword.server.keys import Key
from lastword.server.quota import Quota

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")
_NO_KEY = Key()


class Visit:
    """`key`, `route` and `model` are names from the config or this code, and so safe as labels."""

    def __init__(self, http: web.Request) -> None:
        resource = http.match_info.route.resource
        self.route = resource.canonical if resource else "unknown"
        self.key = _NO_KEY
        self.model = ""
        self.quota: Quota | None = None
        """None if the key has no limits."""
        self.trace_headers = _trace_headers(http)
        """They go on to upstreams and remote detectors."""

    @property
    def caller_request_id(self) -> str | None:
        return self.trace_headers.get("x-request-id")

    def log_fields(self) -> dict[str, Any]:
        traceparent = self.trace_headers.get("traceparent")
        return {
            "key": self.key.name or None,
            "model": self.model or None,
            "route": self.route,
            "request_id": self.caller_request_id,
            "trace_id": traceparent and traceparent.split("-")[1],
        }


def _trace_headers(http: web.Request) -> dict[str, str]:
    """A malformed value is left out, as W3C Trace Context asks. It never fails a request."""
    given, found = http.headers, {}
    request_id = given.get("x-request-id") or given.get("x-client-request-id")
    if request_id and _REQUEST_ID.fullmatch(request_id):
        found["x-request-id"] = request_id
    if (parent := given.get("traceparent")) and _TRACEPARENT.fullmatch(parent):
        found["traceparent"] = parent
        if _TRACESTATE.fullmatch(state := ",".join(given.getall("tracestate", ()))):
            found["tracestate"] = state
    return found


VISIT = web.RequestKey("visit", Visit)
