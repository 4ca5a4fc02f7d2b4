"""A request's body as it is being written, with a note of what we added to the caller's own."""

import re
from typing import Any, NamedTuple

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.protocols.codec import overlay
from lastword.settings import UpstreamSettings
from lastword.upstream.servers import NEWER_LIMIT, OLDER_LIMIT, Server


class Target(NamedTuple):
    """Whom a body is written for."""

    settings: UpstreamSettings
    server: Server
    refused: frozenset[str] = frozenset()
    """Additions that it has refused."""
    seed: int | None = None
    """One of ours, which lets another replica repeat the reply."""


class Body:
    def __init__(self, fields: Json, target: Target) -> None:
        self.fields = fields
        self._refused = target.refused
        self._additions: dict[str, str] = {}
        """By the words that would name each in a refusal."""

    def may_add(self, name: str, addition: str | None = None) -> bool:
        """Notes an addition, unless the upstream has refused it before."""
        if (addition := addition or name) in self._refused:
            return False
        self._additions[name] = addition
        return True

    def add(self, name: str, value: Any) -> None:
        """Whatever the caller has set there stays."""
        is_callers = self.fields.get(name) is not None
        # A server that refuses one word as a value may well take another.
        addition = f"{name}={value}" if isinstance(value, str) else name
        if is_callers:
            self.fields[name] = overlay({name: value}, {name: self.fields[name]})[name]
        elif self.may_add(name, addition):
            self.fields[name] = value

    def blamed(self, error: RequestError) -> set[str]:
        """The additions that a refusal names."""
        if not error.downstream or error.status not in (400, 422):
            return set()
        if error.code == "context_length_exceeded":
            return set()
        text = f"{error.param} {error.message}"
        found = {name: re.search(rf"\b{re.escape(name)}\b", text) for name in self._additions}
        starts = {name: match.start() for name, match in found.items() if match}
        # A limit is never dropped, only spelled the other way. An error that names the older
        # spelling alone is about its value. One that names both puts the wrong one first.
        older = starts.pop(OLDER_LIMIT, None)
        if older is not None and older < text.find(NEWER_LIMIT):
            starts.pop(NEWER_LIMIT, None)
            starts[OLDER_LIMIT] = older
        return {self._additions[name] for name in starts}
