"""Running a batch. A local model is served on loopback, so every line takes the server's own path."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from lastword.batch.lines import BadLine, Line
from lastword.batch.output import Output, opened
from lastword.batch.records import Record
from lastword.batch.sender import Sender
from lastword.core.errors import LastwordError
from lastword.core.events import Json
from lastword.progress import progress_bar
from lastword.server.access import Access
from lastword.server.app import make_app
from lastword.server.config import Config
from lastword.server.keys import plain_keys
from lastword.server.listener import listening
from lastword.server.models import registry_of


class Local(NamedTuple):
    source: str
    settings: Json

    @property
    def salt(self) -> str:
        return repr((self.source, self.settings.get("adapter")))


class Remote(NamedTuple):
    url: str
    key: str | None
    model: str | None

    @property
    def salt(self) -> str:
        """Not the URL, since a server may come back at another address."""
        return self.model or ""


def run(
    source: Path, target: Path, model: Local | Remote, concurrency: int, tell: Callable[[str], None]
) -> bool:
    """Whether any line has an answer, or there was none to answer. `tell` is given the summary."""
    with opened(source, target, model.salt) as output:
        kept = output.done
        try:
            if kept < output.total:
                asyncio.run(_answer_all(output, model, concurrency))
        finally:
            tell(_summary(output, kept))
    return not output.total or output.failed < output.total


async def _answer_all(output: Output, model: Local | Remote, concurrency: int) -> None:
    async def work(lines: Iterator[Line | BadLine]) -> None:
        for line in lines:
            if isinstance(line, BadLine):
                output.add(Record.of_bad_line(line))
            else:
                output.add(await sender.answer(line, output.id_of(line)))
            advance(1)

    async with AsyncExitStack() as stack:
        remote = (
            await stack.enter_async_context(_served(model)) if isinstance(model, Local) else model
        )
        sender = Sender(*remote)
        stack.push_async_callback(sender.close)
        advance = stack.enter_context(progress_bar("Answering", output.total, done=output.done))
        lines = output.unanswered()
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(concurrency):
                    workers.create_task(work(lines))
        except* (LastwordError, OSError) as failures:
            raise failures.exceptions[0] from None


@asynccontextmanager
async def _served(model: Local) -> AsyncIterator[Remote]:
    """Under a key of its own, so that nobody else on this machine can use it."""
    table = {"source": model.source, **model.settings}
    config = Config(port=0, drain_seconds=0, models={model.source: table})
    key, registry = secrets.token_hex(16), registry_of(config)
    async with listening(make_app(registry, config, Access(plain_keys([key]))), config) as url:
        await registry.load()
        yield Remote(url, key, None)


def _summary(output: Output, kept: int) -> str:
    text = f"{output.done} of {output.total} lines have a result"
    if kept:
        text += f", {kept} from an earlier run"
    if output.causes:
        text += ": " + ", ".join(f"{n} {cause}" for cause, n in output.causes.most_common())
    lines = [f"{text}."]
    if error := output.first_error:
        said = error.message.removeprefix(f"line {error.line}: ")[:300]
        lines.append(f"The first error is on line {error.line}: {said}")
    if output.done < output.total:
        lines.append("Run the same command again to go on.")
    return "\n".join(lines)
