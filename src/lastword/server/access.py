"""Who may ask, and who is asking."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence

from aiohttp import web

from lastword.core.errors import RequestError
from lastword.server import page

_OPEN_PATHS = ("/health", "/ready")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


class Access:
    def __init__(self, keys: Sequence[str], *, local_only: bool) -> None:
        """`local_only` keeps web pages from using a keyless server through their visitor's browser."""
        self._digests = [_digest(key) for key in keys]
        self._local_only = local_only and not keys

    def caller(self, http: web.Request) -> str:
        """A digest of the caller's key. Raises if the request may not be served."""
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        given = [_digest(key) for key in (http.headers.get("x-api-key"), bearer) if key]
        if http.path in _OPEN_PATHS:
            return ""
        if self._local_only:
            origin = http.headers.get("Origin")
            host = (
                http.host.rpartition(":")[0]
                if http.host[-1:].isdigit() and ":" in http.host
                else http.host
            )
            if not is_loopback(host.strip("[]")) or (
                origin and origin.partition("://")[2] != http.host
            ):
                raise RequestError("without an API key, only local callers are served", status=403)
        if not self._digests or http.path in page.FILES:
            return given[0] if given else ""
        for digest in given:
            if any(hmac.compare_digest(digest, known) for known in self._digests):
                return digest
        raise RequestError("the API key is missing or wrong", status=401, code="invalid_api_key")
