"""Progress bars on standard error, for the slow parts of a first start."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from lastword.progress import progress_bar

Item = TypeVar("Item")


def track(items: Sequence[Item], title: str, size: Callable[[Item], int]) -> Iterator[Item]:
    with progress_bar(title, sum(map(size, items)), counts=False) as advance:
        for item in items:
            yield item
            advance(size(item))
