"""The two sides of `lastword chat`: what has been said, and the model that answers."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lastword.cli.options import given
from lastword.core.errors import LastwordError, RequestError
from lastword.core.events import Event, Json
from lastword.core.limits import RequestLimits
from lastword.core.spellings import advised, field_advice
from lastword.http_client import base_url
from lastword.library.generator import Generator
from lastword.library.invocation import Invocation
from lastword.server.limits import Limits
from lastword.settings import UpstreamSettings
from lastword.upstream.client import Upstream
from lastword.upstream.errors import Unreachable


class Dialogue:
    def __init__(self, system: str, options: Json) -> None:
        """`options` are the Chat fields that can be set, with None for those that are not."""
        self.system = system
        self.history: list[Json] = []
        self.options: Json = dict.fromkeys(options)
        for name, value in options.items():
            self.set(name, value)

    def set(self, name: str, value: object) -> None:
        """Raises now for a value that every later request would be refused for."""
        if name not in self.options:
            advice = field_advice(name, "chat") or f"there are {', '.join(self.options)}"
            raise LastwordError(advised(f"there is no option {name}", advice))
        Invocation([{"role": "user", "content": ""}], {name: value}, RequestLimits())
        self.options[name] = value

    def messages(self, question: str) -> list[Json]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.history, {"role": "user", "content": question}]

    def remember(self, question: str, answer: str) -> None:
        self.history += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]


class Partner(NamedTuple):
    generator: Generator
    model: str
    url: str | None = None

    def answer(self, dialogue: Dialogue, question: str) -> Iterator[Event]:
        options = given(**dialogue.options, model=self.model)
        with _reaching(self.url):
            yield from self.generator.stream(dialogue.messages(question), **options)


def run_here(model: str, settings: Json) -> Partner:
    return Partner(Generator(model, **settings), model)


def connect(url: str, key: str | None, model: str | None) -> Partner:
    """The server is read as a gateway reads an upstream, so its endings are repaired too."""
    url = base_url(url)

    def server() -> Upstream:
        return Upstream(UpstreamSettings(upstream=url), key, Limits().upstream_event_bytes)

    with _reaching(url):
        model = model or asyncio.run(_first_model(server()))
    return Partner(Generator(server()), model, url)


async def _first_model(server: Upstream) -> str:
    try:
        names = list(await server.passed_models())
    finally:
        await server.close()
    if not names:
        raise LastwordError("the server lists no model, so give a name before --url")
    return names[0]


@contextmanager
def _reaching(url: str | None) -> Iterator[None]:
    """A gateway's errors speak of an upstream, and this user knows only a server."""
    try:
        yield
    except Unreachable:
        raise LastwordError(f"no server answers at {url}") from None
    except RequestError as error:
        if error.status == 401:
            raise LastwordError(f"{error.message}. Give the server's key with --api-key") from None
        raise
