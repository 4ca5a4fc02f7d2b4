"""Progress bars on standard error, for the slow parts of a first start."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Sequence[Item], title: str, size: Callable[[Item], int]) -> Iterator[Item]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(title, total=sum(map(size, items)))
        for item in items:
            yield item
            progress.advance(task, size(item))
