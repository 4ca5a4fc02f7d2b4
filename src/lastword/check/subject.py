"""One API of the server under test: how it likes to be asked, and its uncut replies."""

import re
from contextlib import suppress
from itertools import product
from typing import Any

from lastword.check.apis import Api
from lastword.check.endpoint import Endpoint
from lastword.check.replies import Ask, Reply
from lastword.check.verdicts import Failed, Refused, Skip
from lastword.core.events import Json

PLAIN = (
    "Repeat this sentence exactly, and say nothing else:"
    " The quiet harbour keeps seven yellow boats, and every morning they sail north."
)
_TO_CONTINUE = "Here are the months of the year: January, February,"
_LIMIT, _LIMIT_WITH_REASONING = 48, 600


class Subject:
    """Probes share replies: a request is sent once, unless a mismatch has to be confirmed."""

    def __init__(self, endpoint: Endpoint, api: Api, model: str) -> None:
        self.api = api
        self.prompt = PLAIN if "chat" in api.offers else _TO_CONTINUE
        self.limit = _LIMIT
        self.asked: list[Ask] = []
        """By the probe in hand."""
        self._endpoint, self._model = endpoint, model
        self._limit_name, self._greedy = api.limit_names[0], True
        self._switches: dict[bool, Json] = {True: {}, False: {}}
        self._replies: dict[Ask, Reply] = {}
        self._varying: set[str] = set()

    async def learn(self) -> None:
        """Find a request that the server accepts, and one that the model answers without thought."""
        spellings = list(product((True, False), self.api.limit_names))
        for spelling in spellings:
            self._greedy, self._limit_name = spelling
            try:
                reply = await self._send(plain := Ask(self.prompt, self.limit))
                break
            except Refused as refusal:
                if refusal.status not in (400, 422) or spelling == spellings[-1]:
                    raise
        for switch in self.api.thinking_off if _thinks(reply) else ():
            self._switches[False] = switch
            with suppress(Refused):
                if not _thinks(reply := await self._send(plain)):
                    break
        if _thinks(reply):
            self._switches[False], self.limit = {}, _LIMIT_WITH_REASONING

    async def ask(self, prompt: str | None = None, **options: Any) -> Reply:
        ask = Ask(prompt or self.prompt, self.limit)._replace(**options)
        self.asked.append(ask)
        if ask not in self._replies:
            self._replies[ask] = await self._send(ask)
        return self._replies[ask]

    async def try_extension(self, prompt: str, **options: Any) -> Reply:
        """Some servers answer 500 to what they lack."""
        try:
            return await self.ask(prompt, **options)
        except Failed as failure:
            raise Skip(f"the server answered {failure.actual}") from None

    async def thought(self, prompt: str, limit: int) -> Reply:
        """A reply that begins with reasoning."""
        for switch in (self._switches[True], *self.api.thinking_on):
            self._switches[True] = switch
            with suppress(Refused):
                if (reply := await self.ask(prompt, limit=limit, thinking=True)).choice().reasoning:
                    return reply
            self._replies.pop(self.asked[-1], None)
        raise Skip("no reasoning came apart from the answer")

    async def repeats_itself(self) -> bool:
        """Whether the probe's requests get the same replies again.

        A prompt that has varied once is not trusted again, since it could repeat itself by chance.
        """
        for ask in dict.fromkeys(self.asked):
            first = self._replies.get(ask)
            if ask.prompt in self._varying or (
                first and first.choices != (await self._send(ask)).choices
            ):
                self._varying.add(ask.prompt)
                return False
        return True

    def curl(self) -> str:
        return self._endpoint.curl(
            self.api, self._body(self.asked[-1] if self.asked else Ask(self.prompt, self.limit))
        )

    async def _send(self, ask: Ask) -> Reply:
        return await self._endpoint.ask(self.api, self._body(ask), ask.limit * ask.n)

    def _body(self, ask: Ask) -> Json:
        body = {"model": self._model, **self.api.body(ask), self._limit_name: ask.limit}
        body |= {"temperature": 0} if self._greedy else {}
        return body | ({"stream": True} if ask.stream else {}) | self._switches[ask.thinking]


def _thinks(reply: Reply) -> bool:
    """Some servers hide the reasoning, and some leave it in the text."""
    return bool(reply.choice().reasoning or not reply.text or re.match(r"\s*<think", reply.text))
