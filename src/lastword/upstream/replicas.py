"""Which replica gets a request."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from lastword.core.request import Request

_PREFIX = 4096
"""Characters of each opening message that decide where a conversation lives."""


@dataclass(eq=False)
class Replica:
    url: str
    load: int = 0
    resting_until: float = 0.0


class Replicas:
    def __init__(self, urls: Sequence[str], rest_seconds: float) -> None:
        self.all = [Replica(url.rstrip("/")) for url in urls]
        self._rest_seconds = rest_seconds

    def failed(self, replica: Replica) -> None:
        replica.resting_until = time.monotonic() + self._rest_seconds

    def order(self, request: Request | None) -> list[Replica]:
        """All of them, best first. One that failed lately comes last, but is never left out.

        Requests that start alike prefer the same replica, in every gateway process, unless it is
        clearly busier than the rest.
        """
        if len(self.all) == 1:
            return self.all
        now, prefix = time.monotonic(), _prefix(request).to_bytes(4)
        up = [replica for replica in self.all if replica.resting_until <= now] or self.all
        busy = 1.25 * min(replica.load for replica in up) + 2

        def rank(replica: Replica) -> tuple[bool, int, bytes]:
            affinity = blake2b(prefix + replica.url.encode(), digest_size=8).digest()
            return replica not in up, replica.load * (replica.load >= busy), affinity

        return sorted(self.all, key=rank)


def _prefix(request: Request | None) -> int:
    """Of the system text, if that is long enough to be worth sharing, and else of the first turn too."""
    if not request:
        return 0
    text = str(request.input.prompts[0][:_PREFIX]) if request.input.prompts else ""
    for message in request.input.messages:
        text += message.text[:_PREFIX]
        if message.role != "system" or len(text) >= _PREFIX // 4:
            break
    return zlib.crc32(text[: _PREFIX // 4].encode())
