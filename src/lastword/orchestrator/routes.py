"""The orchestrator's routes: generation with detectors, and detection alone."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import asdict

from lastword.core.errors import RequestError
from lastword.core.events import Detection, Json
from lastword.core.request import Attachment
from lastword.guard.checked_text import CheckedText
from lastword.guard.checks import Checks
from lastword.guard.detector import Context
from lastword.orchestrator import codec, health
from lastword.orchestrator.offsets import Frame, SentenceFrames
from lastword.protocols import chat
from lastword.protocols.codec import convert, encode
from lastword.protocols.detections import detection_body
from lastword.server import metrics
from lastword.server.admission import TICKET
from lastword.server.app import Extension
from lastword.server.deployment import DEPLOYMENT
from lastword.server.exchange import as_request_error, json_response
from lastword.server.service import Endpoint, Service

Words = Annotated[str, Meta(min_length=1)]
Items = Annotated[list[Any], Meta(min_length=1)]
Asked = Annotated[dict[str, Json], Meta(min_length=1)]


class _Body(Struct, forbid_unknown_fields=True):
    detectors: Asked


class _Content(_Body):
    content: Words


class _Chat(_Body):
    messages: Items
    tools: list[Json] | None = None


class _Context(_Body):
    content: Words
    context_type: Literal["docs", "url"]
    context: Annotated[list[str], Meta(min_length=1)]


class _Generated(_Body):
    prompt: Words
    generated_text: Words


class _Line(Struct, forbid_unknown_fields=True):
    content: str
    detectors: Asked | None = None


_DETECTION_ROUTES: dict[str, tuple[type[_Body], str]] = {
    # Each route's body, and the type of the detectors that it runs.
    "content": (_Content, "text_contents"),
    "chat": (_Chat, "text_chat"),
    "context": (_Context, "text_context_doc"),
    "generated": (_Generated, "text_generation"),
}
_GENERATION_ROUTES = {
    "chat/completions-detection": Endpoint(codec.CHAT, halts_on_report=True),
    "text/completions-detection": Endpoint(codec.COMPLETIONS, halts_on_report=True),
}


def _routes(service: Service) -> list[web.RouteDef]:
    generating = [
        web.post(f"/api/v2/{path}", partial(_generate, service, endpoint))
        for path, endpoint in _GENERATION_ROUTES.items()
    ]
    detecting = [
        web.post(f"/api/v2/text/detection/{path}", partial(_detect, service, shape, kind))
        for path, (shape, kind) in _DETECTION_ROUTES.items()
    ]
    return [
        *generating,
        *detecting,
        web.post("/api/v2/text/detection/stream-content", partial(_detect_in_stream, service)),
        web.get("/info", health.info),
    ]


def _error(error: RequestError) -> tuple[Json, int]:
    body = codec.error_body(error)
    return body, body["code"]


EXTENSION = Extension("/api/", _routes, _error)


async def _generate(service: Service, endpoint: Endpoint, http: web.Request) -> web.StreamResponse:
    _require_type(http, "application/json")
    return await service.generate(endpoint, http)


async def _detect(
    service: Service, shape: type[_Body], kind: str, http: web.Request
) -> web.Response:
    _require_type(http, "application/json")
    fields = asdict(convert(await http[TICKET].json(), shape))
    if "messages" in fields:
        fields["tools"] = fields["tools"] or []
        _check_messages(fields["messages"])
    checks = _checks(service, http, fields.pop("detectors"), kind, fields)
    try:
        text = CheckedText(checks.all)
        # A verdict detector is sent the fields, and needs only some text to set it off.
        await text.read(fields["content"] if kind == "text_contents" else kind)
        await checks.settle()
    finally:
        checks.cancel()
    return json_response({"detections": _reported(flag.detection for flag in text.take_all())})


async def _detect_in_stream(service: Service, http: web.Request) -> web.StreamResponse:
    _require_type(http, "application/x-ndjson")
    if http.headers.get("Content-Encoding", "identity") != "identity":
        raise RequestError("a streamed body cannot be compressed", status=415)
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(http)
    frames: SentenceFrames | None = None
    try:
        while data := await http[TICKET].line():
            if not data.strip():
                continue
            line = convert(http[TICKET].decode(data), _Line)
            if frames is None:
                checks = _checks(service, http, line.detectors or {}, "text_contents", {})
                frames = SentenceFrames(checks)
            await response.write(_lines(await frames.push(line.content)))
        if frames is None:
            raise RequestError("the body is empty")
        await response.write(_lines(await frames.close()))
    except ConnectionError:
        raise
    except Exception as failure:
        await response.write(encode(codec.error_body(as_request_error(failure))) + b"\n")
    finally:
        if frames:
            frames.checks.cancel()
    return response


def _require_type(http: web.Request, content_type: str) -> None:
    if http.content_type != content_type:
        raise RequestError(f"the content type must be {content_type}", status=415)


def _check_messages(messages: list[Any]) -> None:
    for message in chat.read({"messages": messages}).input.messages:
        has_attachment = any(isinstance(part, Attachment) for part in message.parts)
        if has_attachment or not (message.text or message.calls):
            raise RequestError("each message needs text or tool calls, and no other parts")


def _checks(
    service: Service, http: web.Request, asked: dict[str, Json], kind: str, fields: Json
) -> Checks:
    """These routes return no text, so a detector's action does not matter to them."""
    reporting = {name: params | {"action": "report"} for name, params in asked.items()}
    return Checks(
        (detector, Context(params, service.passed_headers(http), lambda *_: fields))
        for detector, params in http[DEPLOYMENT].catalog.choose((), reporting, [kind])
    )


def _lines(frames: list[Frame]) -> bytes:
    return b"".join(
        encode({"detections": _reported(found), "start_index": start, "processed_index": end})
        + b"\n"
        for start, end, found in frames
    )


def _reported(detections: Iterable[Detection]) -> list[Json]:
    bodies = []
    for detection in detections:
        metrics.DETECTIONS.labels(detection.detector_id, "alone").inc()
        bodies.append(detection_body(detection))
    return bodies
