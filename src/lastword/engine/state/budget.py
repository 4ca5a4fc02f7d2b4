"""One memory budget for the KV caches of several models.

Each model has address space for the whole budget, so one that works alone can use it all. Between
steps, each engine reports what it holds, and learns two limits:

- how much it may *use*: an equal share, and whatever the others do not want;
- how much it may *keep*, in use or not. It gives the rest back to the system.

An engine changes only its own cache, on its own thread. One that finds another over a limit wakes
it, so the total is over the budget only until that engine's step ends.
"""

import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from lastword.runners import machine


class Holding(NamedTuple):
    """In bytes."""

    in_use: int = 0
    resident: int = 0
    """What is in use, and what the system has given for blocks that are now idle or free."""
    wants_more: bool = False


class Allowance(NamedTuple):
    use: int
    keep: int


class KvBudget:
    """A member is known by the function that wakes its engine. Any thread may call."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._lock = threading.Lock()
        self._holdings: dict[Callable[[], None], Holding] = {}

    def report(self, wake: Callable[[], None], holding: Holding) -> Allowance:
        with self._lock:
            has_changed = self._holdings.get(wake) != holding
            self._holdings[wake] = holding
            for member, held in self._holdings.items():
                if has_changed and member != wake and held.resident > self._allowance(member).keep:
                    member()
            return self._allowance(wake)

    def leave(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._holdings.pop(wake, None)

    def _allowance(self, member: Callable[[], None]) -> Allowance:
        others = [held for each, held in self._holdings.items() if each != member]
        use = self._share(self._total if held.wants_more else held.in_use for held in others)
        unused_by_others = self._total - sum(held.in_use for held in others)
        return Allowance(use, min(self._share(held.resident for held in others), unused_by_others))

    def _share(self, other_demands: Iterable[int]) -> int:
        """The max-min fair share of a member that wants all it can get."""
        left, demands = self._total, sorted(other_demands)
        for served, demand in enumerate(demands):
            left -= min(demand, left // (len(demands) - served + 1))
        return left


@cache
def process_budget() -> KvBudget:
    return KvBudget(machine.kv_budget(None))
