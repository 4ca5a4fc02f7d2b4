"""A backend with detectors before and after it."""

from contextlib import aclosing
from functools import partial

from lastword.backends.model import Model, Stream
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage
from lastword.core.events import Cause, End, Ending, Event, Json, Usage
from lastword.core.request import Control, Request
from lastword.guard.catalog import ON_V1, Catalog
from lastword.guard.checks import Checks
from lastword.guard.detector import Context
from lastword.guard.inputs import Outcome, check_input
from lastword.guard.outputs import released
from lastword.protocols.chat.request import message_body
from lastword.settings import Policy


def guard(
    backend: Model,
    catalog: Catalog,
    policy: Policy,
    request: Request,
    *,
    halts_on_report: bool = False,
) -> Model:
    asked = request.envelope.detectors
    needed = policy.input or policy.output or asked.input or asked.output
    return Guarded(backend, catalog, policy, halts_on_report) if needed else backend


class Guarded(Model):
    """Implements `Model`."""

    def __init__(
        self, backend: Model, catalog: Catalog, policy: Policy, halts_on_report: bool = False
    ) -> None:
        self._halts_on_report = halts_on_report
        self._backend = backend
        self._catalog = catalog
        self._policy = policy

    @property
    def ready(self) -> bool:
        return self._backend.ready

    async def close(self) -> None:
        await self._backend.close()

    def fingerprint(self, request: Request) -> object:
        own = (
            self._catalog.settings,
            self._policy,
            request.envelope.detectors,
            request.envelope.origin.passed,
        )
        return self._backend.fingerprint(request), own

    async def count_tokens(self, request: Request) -> int:
        outcome = await self._check_input(request, self._checks("input", request))
        if outcome.blocked:
            return await self._unsent_tokens(request)
        return await self._backend.count_tokens(outcome.request)

    async def generate(self, request: Request, control: Control) -> Stream:
        before, after = self._checks("input", request), self._checks("output", request)
        if after.hides and request.generation.logprobs is not None:
            raise RequestError("logprobs would show text that a detector may hide", "logprobs")
        if after.hides and request.delivery.needs_token_ids:
            raise RequestError(
                "token ids would show text that a detector may hide", "return_token_ids"
            )
        for name in request.generation.foreign if after.hides else ():
            raise RequestError(f"{name} may give output that detectors cannot check", name)
        request, found, blocked = await self._check_input(request, before)
        out: list[Event] = [*found]
        if blocked or (found and self._halts_on_report):
            usage = Usage(await self._unsent_tokens(request))
            ends = [End(index, Ending(Cause.GUARDRAIL)) for index in range(request.choices)]
            yield [usage, *out, *ends, usage]
            return
        if after.all:
            after = self._checks("output", request)  # So that they too see only the redacted input.
        after.skipped = before.skipped
        request = request.with_delivery(
            stream=True
        )  # So that a block stops the generation at once.
        async with aclosing(
            released(request, control, self._backend.generate(request, control), after, out)
        ) as stream:
            async for batch in stream:
                yield batch

    def _checks(self, side: str, request: Request) -> Checks:
        enforced, asked = getattr(self._policy, side), getattr(request.envelope.detectors, side)
        fields = partial(_detector_fields, request, side)
        return Checks(
            (detector, Context(params, request.envelope.origin.passed, fields))
            for detector, params in self._catalog.choose(enforced, asked, ON_V1[side])
        )

    async def _check_input(self, request: Request, checks: Checks) -> Outcome:
        def decode(tokens: tuple[int, ...]) -> str:
            if not (tokenizer := self._backend.tokenizing):
                raise RequestError("input detectors cannot read an upstream's token ids", "prompt")
            return tokenizer.detokenize(tokens, "prompt")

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
        if self._backend.tokenizing:
            return await self._backend.count_tokens(request)
        return estimate_usage(request, None, 0, 0).prompt_tokens


def _detector_fields(request: Request, side: str, kind: str, text: str) -> Json:
    prompts = [{"role": "user", "content": str(prompt)} for prompt in request.input.prompts]
    messages = prompts or list(map(message_body, request.input.messages))
    if kind == "text_generation":
        return {
            "prompt": "\n".join(str(each["content"]) for each in messages),
            "generated_text": text,
        }
    answer = [{"role": "assistant", "content": text}] * (side == "output")
    return {
        "messages": messages + answer,
        "tools": [tool.declaration() for tool in request.input.tools],
    }
