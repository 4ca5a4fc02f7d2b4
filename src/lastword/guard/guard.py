"""One request's detectors, before and after its model.

    request ─ screen ─ admitted request ─ cache ─ model
                                            │       │
    reply ◀───────── input's detections ────┴─ output checks

Only the admitted request goes further than the screen, and only checked output comes back past the
cache. Whoever stores the request must take it from `Guard.admitted`.
"""

from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from lastword.backends.model import Generating, Model, Stream
from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage
from lastword.core.events import Cause, Detections, End, Ending, Event, Usage
from lastword.core.request import Control, Request
from lastword.guard.catalog import Catalog, Side
from lastword.guard.checks import Checks
from lastword.guard.detector import Context
from lastword.guard.inputs import Screening, screen
from lastword.guard.outputs import released, with_unchecked
from lastword.guard.remote import verdict_fields
from lastword.protocols.codec import Reader
from lastword.protocols.foreign import ORDINARY_OUTPUT
from lastword.settings import Policy


class Guard:
    def __init__(
        self,
        request: Request,
        codec: Reader,
        model: Model,
        catalog: Catalog,
        policy: Policy,
        *,
        halts_on_report: bool = False,
    ) -> None:
        """With `halts_on_report`, even a detector that only reports keeps flagged input back."""
        asked = request.envelope.detectors
        self._checks_input = bool(policy.input or asked.input)
        self._checks_output = bool(policy.output or asked.output)
        self.admitted: Request | None = None if self._checks_input else request
        """What the model was given. None before the input has been checked, or if it was blocked."""
        self.input_detections: list[Detections] = []
        self._request = request
        self._codec = codec
        self._model = model
        self._catalog = catalog
        self._policy = policy
        self._halts_on_report = halts_on_report

    def generate(self, cached: Callable[[Generating], Generating] | None = None) -> Stream:
        """`cached` puts a cache in front of what it is given."""
        source: Generating = self._model
        if self._checks_output:
            source = _CheckedOutput(source, self._catalog, self._policy)
        if cached:
            source = cached(source)
        return (
            self._screened(source)
            if self._checks_input
            else source.generate(self._request, Control())
        )

    async def admit(self) -> Request | None:
        """Checks the input alone, for a use of the model that has no reply."""
        if self._checks_input:
            await self._screen(_checks("input", self._request, self._catalog, self._policy))
        return self.admitted

    async def count_tokens(self) -> int:
        if (admitted := await self.admit()) is None:
            return await self._unsent_tokens()
        return await self._model.count_tokens(admitted)

    async def _screened(self, source: Generating) -> Stream:
        # A request that cannot be served is refused before any detector is asked about it.
        checks = _checks("input", self._request, self._catalog, self._policy)
        _output_checks(self._request, self._catalog, self._policy)
        first: list[Event] = [*(await self._screen(checks)).detections]
        if self.admitted is None:
            usage = Usage(await self._unsent_tokens())
            ends = [End(index, Ending(Cause.GUARDRAIL)) for index in range(self._request.choices)]
            yield [usage, *first, *ends, usage]
            return
        async with aclosing(source.generate(self.admitted, Control())) as stream:
            async for batch in stream:
                if first:
                    # A protocol opens its stream with the usage that comes ahead of all else.
                    ahead = 1 if batch and isinstance(batch[0], Usage) else 0
                    batch, first = [*batch[:ahead], *first, *batch[ahead:]], []
                yield with_unchecked(batch, checks.skipped) if checks.skipped else batch

    async def _screen(self, checks: Checks) -> Screening:
        try:
            screening = await screen(self._request, self._codec, checks, self._model.tokenizing)
        finally:
            checks.cancel()
        self.input_detections = screening.detections
        is_halted = self._halts_on_report and screening.detections
        self.admitted = None if is_halted else screening.admitted
        return screening

    async def _unsent_tokens(self) -> int:
        """Counting through an upstream would send it the blocked text."""
        if self._model.tokenizing:
            return await self._model.count_tokens(self._request)
        return estimate_usage(self._request, None, 0, 0).prompt_tokens


class _CheckedOutput:
    """Implements `Generating`."""

    def __init__(self, source: Generating, catalog: Catalog, policy: Policy) -> None:
        self._source = source
        self._catalog = catalog
        self._policy = policy

    def fingerprint(self, request: Request) -> object:
        envelope = request.envelope
        own = (
            self._catalog.settings,
            self._policy,
            envelope.detectors.output,
            envelope.origin.passed,
        )
        return self._source.fingerprint(request), own, request.delivery.needs_token_ids

    def generate(self, request: Request, control: Control) -> Stream:
        # Streamed, so that a block stops the generation at once.
        request = request.with_delivery(stream=True)
        checks = partial(_output_checks, request, self._catalog, self._policy)
        return released(request, control, self._source, checks)


def _checks(side: Side, request: Request, catalog: Catalog, policy: Policy) -> Checks:
    asked, headers = request.envelope.detectors, request.envelope.origin.passed
    if side == "input":
        chosen = catalog.choose_for(side, policy.input, asked.input)
    else:
        chosen = catalog.choose_for(side, policy.output, asked.output)
    fields = partial(verdict_fields, request, is_output=side == "output")
    return Checks((detector, Context(params, headers, fields)) for detector, params in chosen)


def _output_checks(request: Request, catalog: Catalog, policy: Policy) -> Checks:
    """Raises if the request asks for output that would go round a detector that hides."""
    checks = _checks("output", request, catalog, policy)
    if not checks.hides:
        return checks
    if request.generation.logprobs is not None:
        raise RequestError("logprobs would show text that a detector may hide", "logprobs")
    if request.delivery.needs_token_ids:
        raise RequestError("token ids would show text that a detector may hide", "return_token_ids")
    if foreign := [name for name in request.generation.foreign if name not in ORDINARY_OUTPUT]:
        raise RequestError(f"{foreign[0]} may give output that detectors cannot check", foreign[0])
    return checks
