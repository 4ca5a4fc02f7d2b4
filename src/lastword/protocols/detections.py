"""The `detectors` field of a request, and the `detections` and `warnings` of a reply."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from lastword.core.events import Detection, Detections, Json, Notice
from lastword.core.request import Detectors, Request
from lastword.protocols.codec import convert

_WARNINGS = {
    "input": {"type": "UNSUITABLE_INPUT", "message": "A detector flagged the input."},
    "output": {"type": "UNSUITABLE_OUTPUT", "message": "A detector flagged the output."},
}


class _Asked(Struct, forbid_unknown_fields=True):
    input: dict[str, Json | None] | None = None
    output: dict[str, Json | None] | None = None


class _Result(Detection, frozen=True):
    evidence: Any = None
    metadata: Any = None

    def read(self) -> Detection:
        fields = msgspec.structs.asdict(self)
        said = {key: value for key in ("evidence", "metadata") if (value := fields.pop(key))}
        fields["details"] = said or None
        return Detection(**fields)


class _Group(Struct):
    results: list[_Result]
    message_index: int | None = None
    choice_index: int = 0


def read_reply_fields(reply: Json, choices: int) -> tuple[list[Detections], Json]:
    """An upstream's own detections as events, and its other fields. Ours are added to those events."""
    try:
        sides = msgspec.convert(reply.get("detections") or {}, dict[str, list[_Group] | None])
    except msgspec.ValidationError:
        return [], reply
    events = [
        Detections(group.choice_index, tuple(map(_Result.read, group.results)), group.message_index)
        for groups in sides.values()
        for group in groups or ()
        if group.results and 0 <= group.choice_index < choices
    ]
    rest = {key: value for key, value in reply.items() if key != "detections"}
    if events:  # The warnings that go with them are written again from the events.
        rest.pop("warnings", None)
    return events, rest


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
    """For the `Detections` and notices among the events. Nothing, if there is nothing to say."""
    return grouped_fields(
        each
        for each in events
        if isinstance(each, Notice) or (isinstance(each, Detections) and each.results)
    )


def grouped_fields(events: Iterable[Detections | Notice]) -> Json:
    """An entry for each message and choice that has an event, even one with no results."""
    sides: dict[str, dict[int, list[Detection]]] = {}
    fields: Json = {}
    for event in events:
        if isinstance(event, Notice):
            fields.setdefault("warnings", []).append({"type": event.code, "message": event.message})
            continue
        if event.message_index is None:
            side, index = "output", event.choice
        else:
            side, index = "input", event.message_index
        sides.setdefault(side, {}).setdefault(index, []).extend(event.results)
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
