"""The detectors that exist, and the ones that a request and its model's policy call for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias, assert_never

from lastword.core.errors import LastwordError, RequestError
from lastword.core.events import Json
from lastword.guard import builtin
from lastword.guard.detector import Detector
from lastword.guard.patterns import BoundedScanner, OperatorPattern, WholeScanner
from lastword.guard.regex_reach import check_reach
from lastword.guard.remote import Remote
from lastword.guard.settings import (
    ACTIONS,
    DetectorSettings,
    ModelSettings,
    PiiSettings,
    RegexSettings,
    RemoteSettings,
    SecretsSettings,
    WordsSettings,
)
from lastword.guard.words import WordList, WordScanner
from lastword.protocols.codec import checked
from lastword.settings import Policy

Side: TypeAlias = Literal["input", "output"]

_TYPES_ON_SIDE = {
    "input": ("text_contents", "text_chat"),
    "output": ("text_contents", "text_chat", "text_generation"),
}
_ALWAYS: Json = {"pii": {"kind": "pii"}, "secrets": {"kind": "secrets"}}


class Catalog:
    def __init__(self, tables: Mapping[str, Json], previous: "Catalog | None" = None) -> None:
        """A model detector that `previous` has loaded, with the same settings, is shared with it."""
        kind: Any = DetectorSettings
        self.settings: dict[str, DetectorSettings] = {
            n: checked(t, kind, f"detectors.{n}") for n, t in {**_ALWAYS, **tables}.items()
        }
        self.detectors: dict[str, Detector] = {}
        for name, settings in self.settings.items():
            is_model = isinstance(settings, ModelSettings)
            if is_model and previous and previous.settings.get(name) == settings:
                self.detectors[name] = previous.detectors[name]
            else:
                self.detectors[name] = _build(name, settings)

    async def close(self) -> None:
        for detector in self.detectors.values():
            if detector.service:
                await detector.service.close()

    def listed(self) -> list[Json]:
        """What a caller may know of each detector: its default action, and where it can run."""
        return [
            {
                "id": name,
                "action": detector.action,
                "sides": [side for side, types in _TYPES_ON_SIDE.items() if detector.type in types],
            }
            for name, detector in self.detectors.items()
        ]

    def check_policy(self, policy: Policy, key: str) -> None:
        sides: dict[Side, tuple[str, ...]] = {"input": policy.input, "output": policy.output}
        for side, enforced in sides.items():
            try:
                self.choose_for(side, enforced, {})
            except RequestError as error:
                raise LastwordError(f"in the settings, {key}.{side}: {error.message}") from None

    def choose_for(
        self, side: Side, enforced: Sequence[str], asked: Mapping[str, Json]
    ) -> list[tuple[Detector, Json]]:
        return self.choose(enforced, asked, _TYPES_ON_SIDE[side])

    def choose(
        self, enforced: Sequence[str], asked: Mapping[str, Json], types: Sequence[str]
    ) -> list[tuple[Detector, Json]]:
        """Each detector as it is to run, with its parameters."""
        return [
            _as_asked(self._find(name, types), asked.get(name, {}), is_enforced=name in enforced)
            for name in dict.fromkeys([*enforced, *asked])
        ]

    def _find(self, name: str, types: Sequence[str]) -> Detector:
        if not (detector := self.detectors.get(name)):
            message = (
                f"there is no detector {name[:80]!r}; these exist: {', '.join(self.detectors)}"
            )
            raise RequestError(message, "detectors", code="unknown_detector")
        if detector.type not in types:
            message = f"{name} is a {detector.type} detector, which cannot run here"
            raise RequestError(message, "detectors")
        return detector


def _as_asked(detector: Detector, asked: Json, *, is_enforced: bool) -> tuple[Detector, Json]:
    """A caller can only tighten an enforced detector, and none of their other parameters reach it."""
    name, params = detector.id, dict(asked)
    threshold, action = params.pop("threshold", None), params.pop("action", None) or detector.action
    threshold = detector.threshold if threshold is None else threshold
    if type(threshold) not in (int, float) or action not in ACTIONS:
        message = f"{name} needs a number as threshold, and one of {', '.join(ACTIONS)} as action"
        raise RequestError(message, "detectors")
    if is_enforced:
        threshold, params = min(threshold, detector.threshold), {}
        action = max(action, detector.action, key=ACTIONS.index)
    if not 0 <= threshold <= 1:
        raise RequestError(f"the threshold of {name} must be from 0 to 1", "detectors")
    if params and not detector.service:
        raise RequestError(f"{name} has no parameter {min(params)[:80]!r}", "detectors")
    return replace(detector, threshold=threshold, action=action), params


def _build(name: str, settings: DetectorSettings) -> Detector:
    make = partial(Detector, id=name, action=settings.action, threshold=settings.threshold)
    if isinstance(settings, ModelSettings | RemoteSettings):
        make = partial(
            make,
            chunker=settings.chunker,
            max_chunk=settings.max_chunk,
            timeout_seconds=settings.timeout_seconds,
            fail_open=settings.fail_open,
        )
    match settings:
        case WordsSettings():
            scanner = partial(WordScanner, WordList(settings.words, f"detectors.{name}.words"))
            return make(scanner=scanner, reads_literally=True, folds_accents=True)
        case PiiSettings():
            return make(scanner=partial(builtin.RuleScanner, builtin.pii_rules(settings.entities)))
        case SecretsSettings():
            return make(scanner=partial(builtin.RuleScanner, builtin.SECRET_RULES))
        case RegexSettings():
            check_reach(settings, f"detectors.{name}")
            return _regex(
                partial(make, reads_literally=True),
                settings,
                OperatorPattern(settings.pattern, f"detectors.{name}.pattern"),
            )
        case ModelSettings():
            from lastword.guard.classifier import Classifier

            model = Classifier(settings)
            return make(judge=model.judge, concurrency=1, finds_spans=model.labels_tokens)
        case RemoteSettings():
            remote = Remote(name, settings)
            chunker = settings.chunker if settings.type == "text_contents" else "whole"
            made = make(judge=remote.judge, service=remote, type=settings.type)
            return replace(made, chunker=chunker, concurrency=settings.concurrency)
        case _:
            assert_never(settings)


def _regex(
    make: "partial[Detector]", settings: RegexSettings, pattern: OperatorPattern
) -> Detector:
    if settings.chunker:
        return make(judge=pattern.judge, chunker=settings.chunker, max_chunk=settings.max_chunk)
    if not (longest := settings.max_match):
        return make(scanner=partial(WholeScanner, pattern), chunker="whole")
    return make(scanner=partial(BoundedScanner, pattern, longest))
