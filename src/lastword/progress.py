"""A progress bar on standard error, drawn only on a terminal or in a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def progress_bar(
    title: str, total: int, *, done: int = 0, shown: bool = True, counts: bool = True
) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts so many more items as done. `counts` writes their number."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    is_seen = shown and (console.is_terminal or console.is_jupyter)
    columns = [*Progress.get_default_columns(), *([MofNCompleteColumn()] if counts else [])]
    with Progress(*columns, console=console, redirect_stdout=False, disable=not is_seen) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total, completed=done))
