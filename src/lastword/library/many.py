"""One call of `generate_many`: its prompts, a bounded number of which run at once."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeAlias

from lastword.backends.model import Stream
from lastword.backends.streams import collect
from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.fold import Result
from lastword.core.limits import RequestLimits
from lastword.library.invocation import Invocation, PromptOrMessages

Outcome: TypeAlias = Result | RequestError

_AT_ONCE = 256


class Many:
    def __init__(
        self,
        prompts: Iterable[PromptOrMessages],
        options: Json,
        limits: RequestLimits,
        *,
        raises: bool,
    ) -> None:
        """All are read first, so that a malformed prompt is raised before any work is done."""
        if isinstance(prompts, str):
            raise RequestError("prompts is one text; give a list of them", "prompts")
        self._raises = raises
        self._calls: list[Invocation | RequestError] = []
        for index, prompt in enumerate(prompts):
            try:
                self._calls.append(Invocation(prompt, options, limits, live=False))
            except RequestError as error:
                if raises:
                    raise error.of_item("prompts", index) from None
                self._calls.append(error)

    def __len__(self) -> int:
        return len(self._calls)

    async def run(
        self, stream: Callable[[Invocation], Stream], put: Callable[[tuple[int, Outcome]], None]
    ) -> None:
        waiting = enumerate(self._calls)

        async def outcome(call: Invocation) -> Outcome:
            try:
                return await collect(call.request, stream(call))
            except RequestError as error:
                return error

        async def work() -> None:
            for index, call in waiting:
                put((index, await outcome(call) if isinstance(call, Invocation) else call))

        async with asyncio.TaskGroup() as workers:
            for _ in range(min(len(self), _AT_ONCE)):
                workers.create_task(work())

    def finish(self, index: int, outcome: Outcome) -> Outcome:
        """For the caller's thread, since it runs the caller's validators."""
        if isinstance(outcome, RequestError):
            error = outcome.of_item("prompts", index)
            if self._raises:
                raise error
            return error
        call = self._calls[index]
        assert isinstance(call, Invocation)
        return call.finish(outcome)
