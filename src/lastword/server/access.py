"""Who may ask, from which web pages, and who is asking."""

import re
from collections.abc import Sequence

from aiohttp import web

from lastword.core.errors import RequestError
from lastword.http_client import address_of, is_loopback
from lastword.server import page, quota
from lastword.server.keys import Key, digest_of

_OPEN_PATHS = ("/health", "/ready")
_EXPOSED = ", ".join(["x-request-id", "request-id", "retry-after", *quota.HEADER_NAMES])


class Access:
    def __init__(
        self, keys: Sequence[Key], origins: Sequence[str] = (), *, no_auth: bool = False
    ) -> None:
        """Of two keys with one value, the later counts."""
        self.has_keys = bool(keys)
        self._keys = {key.digest: key for key in keys}
        self._origins = {origin.rstrip("/").lower() for origin in origins}
        self._no_auth = no_auth

    def caller(self, http: web.Request) -> Key:
        """Raises if the request may not be served."""
        if http.path in _OPEN_PATHS:
            return Key()
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        given = [digest_of(key) for key in (http.headers.get("x-api-key"), bearer) if key]
        if not self._keys:
            self._check_source(http)
            return Key(digest=given[0] if given else "")
        for digest in given:
            if key := self._keys.get(digest):  # Timing a digest's lookup tells nothing of a key.
                return key
        if http.path in page.FILES:
            return Key()
        raise RequestError("the API key is missing or wrong", status=401, code="invalid_api_key")

    def _check_source(self, http: web.Request) -> None:
        """Keeps a web page from using a keyless server through its visitor's browser."""
        host = re.sub(r":\d+$", "", http.host).strip("[]")
        if not (self._no_auth or is_loopback(host)):
            raise RequestError("without an API key, only local callers are served", status=403)
        origin = http.headers.get("Origin", "")
        # Anyone can point a name at this server, so only an address proves the page to be ours.
        ours = origin.partition("://")[2] == http.host and address_of(host)
        if origin and not ours and origin not in self._origins:
            message = "without an API key, a web page needs its origin in --allow-origin"
            raise RequestError(message, status=403)

    def is_preflight(self, http: web.Request) -> bool:
        return http.method == "OPTIONS" and http.headers.get("Origin") in self._origins

    def cors_headers(self, http: web.Request) -> dict[str, str]:
        if (origin := http.headers.get("Origin", "")) not in self._origins:
            return {}
        headers = {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Expose-Headers": _EXPOSED,
            "Vary": "Origin",
        }
        if http.method == "OPTIONS":
            asked = http.headers.get("Access-Control-Request-Headers", "")
            headers["Access-Control-Allow-Headers"] = ", ".join(
                re.findall(r"[A-Za-z0-9_-]+", asked)
            )
            headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            headers["Access-Control-Max-Age"] = "600"
        return headers
