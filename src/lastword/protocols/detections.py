"""The `detectors` field of a request, and the `detections` and `warnings` of a reply."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from lastword.core.events import Detection, Detections, Json
from lastword.core.request import Detectors, Request
from lastword.protocols.codec import convert

_WARNINGS = {
    "input": {"type": "UNSUITABLE_INPUT", "message": "A detector flagged the input."},
    "output": {"type": "UNSUITABLE_OUTPUT", "message": "A detector flagged the output."},
}


class _Asked(Struct, forbid_unknown_fields=True):
    input: dict[str, Json | None] | None = None
    output: dict[str, Json | None] | None = None


def with_detectors(request: Request) -> Request:
    if not (field := request.envelope.origin.body.get("detectors")):
        return request
    asked = convert(field, _Asked, "detectors")
    detectors = Detectors(_with_parameters(asked.input), _with_parameters(asked.output))
    return request.with_envelope(detectors=detectors)


def _with_parameters(side: dict[str, Json | None] | None) -> dict[str, Json]:
    return {name: parameters or {} for name, parameters in (side or {}).items()}


def detection_body(detection: Detection) -> Json:
    body: Json = msgspec.to_builtins(detection)
    details: Json = body.pop("details", {})
    return details | body


def reply_fields(events: Iterable[object]) -> Json:
    """For the `Detections` among the events. Nothing, if they found nothing."""
    return grouped_fields(each for each in events if isinstance(each, Detections) and each.results)


def grouped_fields(events: Iterable[Detections]) -> Json:
    """An entry for each message and choice that has an event, even one with no results."""
    sides: dict[str, dict[int, list[Detection]]] = {}
    for event in events:
        if event.message_index is None:
            side, index = "output", event.choice
        else:
            side, index = "input", event.message_index
        sides.setdefault(side, {}).setdefault(index, []).extend(event.results)
    fields: Json = {}
    for side, groups in sides.items():
        key = "message_index" if side == "input" else "choice_index"
        fields.setdefault("detections", {})[side] = [
            {key: index, "results": list(map(detection_body, sorted(results, key=_order)))}
            for index, results in sorted(groups.items())
        ]
        if any(groups.values()):
            fields.setdefault("warnings", []).append(_WARNINGS[side])
    return fields


def _order(detection: Detection) -> tuple[object, ...]:
    return (
        detection.field or "",
        detection.call_index or 0,
        detection.start is None,
        detection.start or 0,
    )
