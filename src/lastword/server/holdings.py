"""What a request holds while it is open: its deployment, and its ticket."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aiohttp import web


class Holdings:
    """They are let go when their last owner has finished: the connection, or work that outlives it."""

    def __init__(self) -> None:
        self.stack = ExitStack()
        self._owners = 0

    @contextmanager
    def owned(self) -> Iterator[None]:
        self._owners += 1
        try:
            yield
        finally:
            self._owners -= 1
            if not self._owners:
                self.stack.close()


HOLDINGS = web.RequestKey("holdings", Holdings)
