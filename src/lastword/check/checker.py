"""Running every probe on every API that a server has."""

from collections.abc import Callable
from contextlib import aclosing
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from lastword.check.apis import APIS, Api
from lastword.check.endpoint import Endpoint
from lastword.check.probes import PROBES
from lastword.check.probes.probe import Probe, Rule
from lastword.check.subject import Subject
from lastword.check.verdicts import Fault, Mismatch, Skip
from lastword.core.errors import LastwordError
from lastword.settings import CHECK_BUDGET


class Settings(NamedTuple):
    url: str
    model: str | None = None
    key: str | None = None
    apis: tuple[str, ...] = ()
    budget: int = CHECK_BUDGET
    contract_only: bool = False


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"


class Result(Struct, omit_defaults=True):
    probe: str
    api: str
    rule: Rule
    claim: str
    status: Status
    reason: str | None = None
    expected: str | None = None
    actual: str | None = None
    curl: str | None = None


class Findings(Struct):
    url: str
    model: str
    tokens_spent: int
    token_budget: int
    unchecked: dict[str, str]
    """The APIs that could not be probed, each with the reason."""
    results: list[Result]


async def run(settings: Settings, progress: Callable[[int, int], None]) -> Findings:
    """Check the server. `progress` is called with the number of probes done, and their total."""
    apis = _chosen_apis(settings)
    probes = _chosen_probes(settings)
    async with aclosing(Endpoint(settings.url, settings.key, settings.budget)) as endpoint:
        model = settings.model or await endpoint.first_model()
        work: list[tuple[Subject, Probe]] = []
        unchecked = {}
        for api in apis:
            subject = Subject(endpoint, api, model)
            try:
                await subject.negotiate()
            except Skip as skip:
                unchecked[api.name] = str(skip)
            except Fault as fault:
                unchecked[api.name] = f"{fault}: {fault.actual}"
            else:
                work += [(subject, probe) for probe in probes if probe.needs <= api.features]
        if not work:
            name, reason = next(iter(unchecked.items()))
            raise LastwordError(f"no API answers at {endpoint.url}. For {name}, {reason}")
        results: list[Result] = []
        for subject, probe in work:
            progress(len(results), len(work))
            results.append(await _run_probe(subject, probe))
    return Findings(endpoint.url, model, endpoint.spent, endpoint.budget, unchecked, results)


def _chosen_apis(settings: Settings) -> list[Api]:
    unknown = [name for name in settings.apis if name not in APIS]
    if unknown:
        raise LastwordError(f"there is no API {unknown[0]!r}; these are: {', '.join(APIS)}")
    if not settings.apis:
        return list(APIS.values())
    return [api for api in APIS.values() if api.name in settings.apis]


def _chosen_probes(settings: Settings) -> list[Probe]:
    if settings.contract_only:
        return [probe for probe in PROBES if probe.rule is Rule.CONTRACT]
    return PROBES


async def _run_probe(subject: Subject, probe: Probe) -> Result:
    result = partial(Result, probe.name, subject.api.name, probe.rule, probe.claim)
    subject.requests.clear()
    try:
        await _test_and_confirm(subject, probe)
    except Skip as skip:
        return result(Status.SKIPPED, reason=str(skip))
    except Fault as fault:
        # The values are the server's, and `repr` escapes any control characters in them.
        return result(
            Status.FAIL,
            reason=str(fault),
            expected=repr(fault.expected),
            actual=repr(fault.actual),
            curl=subject.curl(),
        )
    return result(Status.PASS)


async def _test_and_confirm(subject: Subject, probe: Probe) -> None:
    """Let a mismatch stand only if the model's own variation cannot explain it."""
    try:
        await probe.test(subject)
    except Mismatch:
        if not await subject.is_deterministic():
            raise Skip("the model's replies vary, so they cannot be compared") from None
        raise
