"""Running every probe on every API that a server has."""

from collections.abc import Callable
from contextlib import aclosing
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from lastword.check.apis import APIS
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


class Outcome(Struct, omit_defaults=True):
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
    """Why each of the other APIs was left out."""
    results: list[Outcome]


async def run(settings: Settings, progress: Callable[[int, int], None]) -> Findings:
    """`progress` is told how many probes are done, of how many."""
    for name in {*settings.apis} - APIS.keys():
        raise LastwordError(f"there is no API {name!r}; these are: {', '.join(APIS)}")
    probes = [p for p in PROBES if p.rule is Rule.CONTRACT or not settings.contract_only]
    async with aclosing(Endpoint(settings.url, settings.key, settings.budget)) as endpoint:
        model = settings.model or await endpoint.first_model()
        work: list[tuple[Subject, Probe]] = []
        unchecked = {}
        for api in (api for name, api in APIS.items() if name in (settings.apis or APIS)):
            try:
                await (subject := Subject(endpoint, api, model)).learn()
                work += [(subject, probe) for probe in probes if probe.needs <= api.offers]
            except Skip as skip:
                unchecked[api.name] = str(skip)
            except Fault as fault:
                unchecked[api.name] = f"{fault}: {fault.actual}"
        if not work:
            name, reason = next(iter(unchecked.items()))
            raise LastwordError(f"no API answers at {endpoint.url}. For {name}, {reason}")
        results: list[Outcome] = []
        for subject, probe in work:
            progress(len(results), len(work))
            results.append(await _judge(subject, probe))
    return Findings(endpoint.url, model, endpoint.spent, endpoint.budget, unchecked, results)


async def _judge(subject: Subject, probe: Probe) -> Outcome:
    head = probe.name, subject.api.name, probe.rule, probe.claim
    subject.asked.clear()
    try:
        try:
            await probe.test(subject)
        except Mismatch:
            if not await subject.repeats_itself():
                raise Skip("the model's replies vary, so they cannot be compared") from None
            raise
    except Skip as skip:
        return Outcome(*head, Status.SKIPPED, str(skip))
    except Fault as fault:
        shown = repr(fault.expected), repr(fault.actual)  # Which also escapes control characters.
        return Outcome(*head, Status.FAIL, str(fault), *shown, subject.curl())
    return Outcome(*head, Status.PASS)
