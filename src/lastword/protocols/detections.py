"""The `detectors` field of a request, and the `detections` and `warnings` of a reply."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from lastword.core.events import Detection, Detections, Json
from lastword.core.request import Request
from lastword.protocols.codec import convert

_WARNINGS = {
    "input": {"type": "UNSUITABLE_INPUT", "message": "A detector flagged the input."},
    "output": {"type": "UNSUITABLE_OUTPUT", "message": "A detector flagged the output."},
}


class _Asked(Struct, forbid_unknown_fields=True):
    input: dict[str, Json | None] | None = None
    output: dict[str, Json | None] | None = None


def with_detectors(request: Request) -> Request:
    if not (field := request.origin.body.get("detectors")):
        return request
    asked = convert(field, _Asked, "detectors")
    sides = (
        {name: params or {} for name, params in (side or {}).items()}
        for side in (asked.input, asked.output)
    )
    return replace(
        request, detectors=replace(request.detectors, input=next(sides), output=next(sides))
    )


def reply_fields(events: Iterable[object], *, keep_empty: bool = False) -> Json:
    """For the `Detections` among the events. Nothing, if there is nothing to say."""
    sides: dict[str, dict[int, list[Detection]]] = {}
    for event in events:
        if isinstance(event, Detections) and (event.results or keep_empty):
            side, index = (
                ("output", event.choice)
                if event.message_index is None
                else ("input", event.message_index)
            )
            sides.setdefault(side, {}).setdefault(index, []).extend(event.results)
    fields: Json = {}
    for side, groups in sides.items():
        key = "message_index" if side == "input" else "choice_index"
        entries = [
            {key: index, "results": sorted(groups[index], key=_order)} for index in sorted(groups)
        ]
        fields.setdefault("detections", {})[side] = entries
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
