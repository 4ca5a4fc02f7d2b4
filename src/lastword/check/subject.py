"""One API of the server under test: the requests that it accepts, and its replies so far."""

import re
from contextlib import suppress
from itertools import product
from typing import Any

from lastword.check.apis import Api, Feature
from lastword.check.endpoint import Endpoint
from lastword.check.replies import ProbeRequest, Reply
from lastword.check.verdicts import Refused, ServerError, Skip
from lastword.core.events import Json

_CHAT_PROMPT = (
    "Repeat this sentence exactly, and say nothing else:"
    " The quiet harbour keeps seven yellow boats, and every morning they sail north."
)
_COMPLETION_PROMPT = "Here are the months of the year: January, February,"
_LIMIT = 48
_LIMIT_WITH_REASONING = 600


class Subject:
    """What a probe talks to.

    `ask()` with no arguments gives the baseline: the reply to a plain prompt under a generous
    limit. Most probes change one thing in that request, and derive what they expect from the
    baseline. Replies are cached, so a request is sent once unless a mismatch has to be confirmed.
    """

    def __init__(self, endpoint: Endpoint, api: Api, model: str) -> None:
        self.api = api
        self.prompt = _CHAT_PROMPT if Feature.CHAT in api.features else _COMPLETION_PROMPT
        self.limit = _LIMIT
        self.requests: list[ProbeRequest] = []
        """The requests of the probe that is running, in order."""
        self._endpoint = endpoint
        self._model = model
        self._limit_field = api.limit_fields[0]
        self._greedy = True
        self._reasoning_on: Json = {}
        self._reasoning_off: Json = {}
        self._replies: dict[ProbeRequest, Reply] = {}
        self._varying_prompts: set[str] = set()

    async def negotiate(self) -> None:
        """Find a form of request that the server accepts, and turn reasoning off if it is on."""
        reply = await self._find_accepted_form()
        if _shows_reasoning(reply):
            await self._turn_reasoning_off()

    async def _find_accepted_form(self) -> Reply:
        """Some servers refuse a temperature, and some refuse one of the limit's names."""
        *forms, last_form = product((True, False), self.api.limit_fields)
        for form in forms:
            self._greedy, self._limit_field = form
            try:
                return await self._send(self._baseline_request())
            except Refused as refusal:
                if not refusal.is_bad_request:
                    raise
        self._greedy, self._limit_field = last_form
        return await self._send(self._baseline_request())

    async def _turn_reasoning_off(self) -> None:
        for fields in self.api.reasoning_off:
            self._reasoning_off = fields
            with suppress(Refused):
                if not _shows_reasoning(await self._send(self._baseline_request())):
                    return
        # The model always reasons, so every reply needs room for that before its answer.
        self._reasoning_off = {}
        self.limit = _LIMIT_WITH_REASONING

    async def ask(self, prompt: str | None = None, **options: Any) -> Reply:
        """The reply to the baseline request, with `options` replacing its fields."""
        request = ProbeRequest(prompt or self.prompt, self.limit)
        return await self._ask(request._replace(**options))

    async def ask_again(self, **options: Any) -> Reply:
        """The reply to the running probe's last request, with `options` replacing its fields."""
        return await self._ask(self.requests[-1]._replace(**options))

    async def _ask(self, request: ProbeRequest) -> Reply:
        self.requests.append(request)
        if request not in self._replies:
            self._replies[request] = await self._send(request)
        return self._replies[request]

    async def ask_if_supported(self, prompt: str, **options: Any) -> Reply:
        """Like `ask`, but a 500 skips the probe: some servers answer so to a feature they lack."""
        try:
            return await self.ask(prompt, **options)
        except ServerError as error:
            raise Skip(f"the server answered {error.actual}") from None

    async def ask_with_reasoning(self, prompt: str, limit: int) -> Reply:
        """A reply that begins with reasoning. The fields that turned it on are kept for later."""
        for fields in (self._reasoning_on, *self.api.reasoning_on):
            self._reasoning_on = fields
            with suppress(Refused):
                reply = await self.ask(prompt, limit=limit, reasoning=True)
                if reply.choice().reasoning:
                    return reply
            # The fields are not part of the cache's key, so the next try would get this reply.
            self._replies.pop(self.requests[-1], None)
        raise Skip("no reasoning came apart from the answer")

    async def is_deterministic(self) -> bool:
        """Whether the running probe's requests get the same replies when they are sent again.

        A prompt that has varied once is not trusted again, since it could repeat itself by chance.
        """
        for request in dict.fromkeys(self.requests):
            if request.prompt in self._varying_prompts:
                return False
            first = self._replies.get(request)
            if first is None:
                continue
            second = await self._send(request)
            if first.choices != second.choices:
                self._varying_prompts.add(request.prompt)
                return False
        return True

    def curl(self) -> str:
        """A command that repeats the running probe's last request."""
        request = self.requests[-1] if self.requests else self._baseline_request()
        return self._endpoint.curl(self.api, self._body(request))

    def _baseline_request(self) -> ProbeRequest:
        return ProbeRequest(self.prompt, self.limit)

    async def _send(self, request: ProbeRequest) -> Reply:
        return await self._endpoint.generate(
            self.api, self._body(request), request.limit * request.n
        )

    def _body(self, request: ProbeRequest) -> Json:
        limit_field = request.limit_field or self._limit_field
        body = {"model": self._model, **self.api.body(request), limit_field: request.limit}
        if self._greedy:
            body["temperature"] = 0
        if request.stream:
            body["stream"] = True
        return body | (self._reasoning_on if request.reasoning else self._reasoning_off)


def _shows_reasoning(reply: Reply) -> bool:
    """Servers put reasoning in a field of its own, hide it, or leave it in the text."""
    is_hidden = not reply.text
    is_in_text = re.match(r"\s*<think", reply.text) is not None
    return bool(reply.choice().reasoning) or is_hidden or is_in_text
