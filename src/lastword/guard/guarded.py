"""A backend with detectors before and after it."""

from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from lastword.backends.model import Backend, Stream
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage
from lastword.core.events import Cause, End, Ending, Event, Json, Usage
from lastword.core.request import Request
from lastword.guard.catalog import ON_V1, Catalog
from lastword.guard.checks import Checks
from lastword.guard.detector import Context
from lastword.guard.inputs import Outcome, check_input
from lastword.guard.outputs import released
from lastword.protocols.chat import message_body
from lastword.settings import Policy


def guard(backend: Backend, catalog: Catalog, policy: Policy, request: Request) -> Backend:
    asked = request.detectors
    needed = policy.input or policy.output or asked.input or asked.output
    return Guarded(backend, catalog, policy) if needed else backend


class Guarded:
    """Implements `Backend`."""

    def __init__(self, backend: Backend, catalog: Catalog, policy: Policy) -> None:
        self._backend = backend
        self._catalog = catalog
        self._policy = policy

    @property
    def ready(self) -> bool:
        return self._backend.ready

    async def close(self) -> None:
        await self._backend.close()

    def fingerprint(self, request: Request) -> object:
        own = (self._catalog.settings, self._policy, request.detectors, request.origin.passed)
        return self._backend.fingerprint(request), own

    async def count_tokens(self, request: Request) -> int:
        outcome = await self._check_input(request, self._checks("input", request))
        if outcome.blocked:
            return await self._unsent_tokens(request)
        return await self._backend.count_tokens(outcome.request)

    async def generate(self, request: Request) -> Stream:
        before, after = self._checks("input", request), self._checks("output", request)
        if after.hides and request.logprobs is not None:
            raise RequestError("logprobs would show text that a detector may hide", "logprobs")
        if after.hides and request.origin.body.get("return_token_ids"):
            raise RequestError(
                "token ids would show text that a detector may hide", "return_token_ids"
            )
        for name in request.foreign if after.hides else ():
            raise RequestError(f"{name} may give output that detectors cannot check", name)
        request, found, blocked = await self._check_input(request, before)
        out: list[Event] = [*found]
        if blocked or (found and request.detectors.input_halts):
            usage = Usage(await self._unsent_tokens(request))
            ends = [End(index, Ending(Cause.GUARDRAIL)) for index in range(request.choices)]
            yield [usage, *out, *ends, usage]
            return
        if after.all:
            after = self._checks("output", request)  # So that they too see only the redacted input.
        after.skipped = before.skipped
        request = replace(request, stream=True)  # So that a block stops the generation at once.
        async with aclosing(
            released(request, self._backend.generate(request), after, out)
        ) as stream:
            async for batch in stream:
                yield batch

    def _checks(self, side: str, request: Request) -> Checks:
        enforced, asked = getattr(self._policy, side), getattr(request.detectors, side)
        fields = partial(_detector_fields, request, side)
        return Checks(
            (detector, Context(params, request.origin.passed, fields))
            for detector, params in self._catalog.choose(enforced, asked, ON_V1[side])
        )

    async def _check_input(self, request: Request, checks: Checks) -> Outcome:
        def decode(tokens: list[int]) -> str:
            if not (tokenizer := getattr(self._backend, "tokenizer", None)):
                raise RequestError("input detectors cannot read an upstream's token ids", "prompt")
            tokenizer.check(tokens, "prompt")
            return str(tokenizer.decode(tokens))

        try:
            return (
                await check_input(request, checks, decode)
                if checks.all
                else Outcome(request, [], False)
            )
        finally:
            checks.cancel()

    async def _unsent_tokens(self, request: Request) -> int:
        """Counting through an upstream would send it the blocked text."""
        if hasattr(self._backend, "tokenizer"):
            return await self._backend.count_tokens(request)
        return estimate_usage(request, None, 0, 0).prompt_tokens


def _detector_fields(request: Request, side: str, kind: str, text: str) -> Json:
    prompts = [{"role": "user", "content": str(prompt)} for prompt in request.prompts]
    messages = prompts or list(map(message_body, request.messages))
    if kind == "text_generation":
        return {
            "prompt": "\n".join(str(each["content"]) for each in messages),
            "generated_text": text,
        }
    answer = [{"role": "assistant", "content": text}] * (side == "output")
    return {"messages": messages + answer, "tools": [tool.declaration() for tool in request.tools]}
