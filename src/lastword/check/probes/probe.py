"""What a probe is, and how a function is registered as one."""

from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import NamedTuple

from lastword.check.apis import Feature
from lastword.check.subject import Subject

Test = Callable[[Subject], Awaitable[None]]


class Rule(StrEnum):
    CONTRACT = "contract"
    """What the API's own reference promises."""
    STRICT = "strict"
    """What lastword promises beyond that."""


class Probe(NamedTuple):
    name: str
    rule: Rule
    claim: str
    needs: frozenset[Feature]
    """The probe runs only on the APIs that have all of these."""
    test: Test


class Probes(list[Probe]):
    def add(self, rule: Rule, *needs: Feature) -> Callable[[Test], Test]:
        """A decorator. The function's name is the probe's, and its docstring is the claim."""

        def register(test: Test) -> Test:
            name = test.__name__.replace("_", "-")
            self.append(Probe(name, rule, test.__doc__ or "", frozenset(needs), test))
            return test

        return register
