"""The FMS Guardrails Orchestrator's routes that only detect, and its `/info`."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import asdict

from lastword.core.errors import RequestError
from lastword.core.events import Detection, Json
from lastword.guard.catalog import Catalog
from lastword.guard.checked_text import CheckedText, Flag
from lastword.guard.checks import Checks
from lastword.guard.chunkers import Sentences
from lastword.guard.detector import Context
from lastword.orchestrator import codec as orchestrator
from lastword.protocols import chat
from lastword.protocols.codec import convert, encode
from lastword.server import metrics
from lastword.server.admission import TICKET
from lastword.server.exchange import as_request_error, json_response, require_type
from lastword.server.models import Models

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


_ROUTES: dict[str, tuple[type[_Body], str]] = {
    "content": (_Content, "text_contents"),
    "chat": (_Chat, "text_chat"),
    "context": (_Context, "text_context_doc"),
    "generated": (_Generated, "text_generation"),
}


class DetectionRoutes:
    def __init__(
        self, catalog: Catalog, models: Models, passed: Callable[[web.Request], dict[str, str]]
    ) -> None:
        self._catalog = catalog
        self._models = models
        self._passed = passed

    def routes(self) -> list[web.RouteDef]:
        prefix = "/api/v2/text/detection"
        whole = [
            web.post(f"{prefix}/{name}", partial(self._detect, *pair))
            for name, pair in _ROUTES.items()
        ]
        return [
            *whole,
            web.post(f"{prefix}/stream-content", self._stream),
            web.get("/info", self._info),
        ]

    def _checks(self, http: web.Request, asked: dict[str, Json], kind: str, fields: Json) -> Checks:
        """These routes return no text, so a detector's action does not matter to them."""
        reporting = {name: params | {"action": "report"} for name, params in asked.items()}
        return Checks(
            (detector, Context(params, self._passed(http), lambda *_: fields))
            for detector, params in self._catalog.choose((), reporting, [kind])
        )

    async def _detect(self, shape: type[_Body], kind: str, http: web.Request) -> web.Response:
        require_type(http, "application/json")
        fields = asdict(convert(await http[TICKET].json(), shape))
        if "messages" in fields:
            fields["tools"] = fields["tools"] or []
            for message in chat.read({"messages": fields["messages"]}).messages:
                if not (message.text or message.calls) or not all(
                    isinstance(p, str) for p in message.parts
                ):
                    raise RequestError("each message needs text or tool calls, and no other parts")
        checks = self._checks(http, fields.pop("detectors"), kind, fields)
        try:
            watch = CheckedText(checks.all)
            await watch.read(fields["content"] if kind == "text_contents" else kind)
            await checks.settle()
        finally:
            checks.cancel()
        return json_response({"detections": _counted(flag.detection for flag in watch.take_all())})

    async def _stream(self, http: web.Request) -> web.StreamResponse:
        require_type(http, "application/x-ndjson")
        if http.headers.get("Content-Encoding", "identity") != "identity":
            raise RequestError("a streamed body cannot be compressed", status=415)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(http)
        frames = _Frames()
        try:
            while data := await http[TICKET].line():
                if not data.strip():
                    continue
                line = convert(http[TICKET].decode(data), _Line)
                if not frames.checks:
                    frames.start(self._checks(http, line.detectors or {}, "text_contents", {}))
                await response.write(await frames.push(line.content))
            await response.write(await frames.push(None))
        except ConnectionError:
            raise
        except Exception as failure:
            await response.write(encode(orchestrator.error_body(as_request_error(failure))) + b"\n")
        finally:
            if frames.checks:
                frames.checks.cancel()
        return response

    async def _info(self, _: web.Request) -> web.Response:
        async def health(service: Any) -> Json:
            if hasattr(service, "health"):
                return dict(await service.health())
            return {"status": "HEALTHY" if getattr(service, "ready", True) else "UNHEALTHY"}

        services = {
            ("openai" if name == "*" else name): b for name, b in self._models.backends.items()
        }
        services |= {name: detector.service for name, detector in self._catalog.detectors.items()}
        results = await asyncio.gather(*map(health, services.values()))
        return json_response({"services": dict(zip(services, results, strict=True))})


def _counted(detections: Iterable[Detection]) -> list[Detection]:
    for found in (listed := list(detections)):
        metrics.DETECTIONS.labels(found.detector_id, "alone").inc()
    return listed


class _Frames:
    """A line for each sentence, or run of sentences that a detection joins, with offsets within it."""

    checks: Checks | None = None

    def start(self, checks: Checks) -> None:
        if not checks.all:
            raise RequestError("the first line needs detectors", "detectors")
        for check in checks.all:
            if not check.holds:
                raise RequestError(f"{check.detector.id} needs the whole text, so it cannot stream")
        self.checks, self._watch = checks, CheckedText(checks.all)
        self._sentences, self._ends = Sentences(1000), deque[int]()
        self._start = self._cut = 0
        self._flags: list[Flag] = []

    async def push(self, text: str | None) -> bytes:
        """None is the end."""
        if not self.checks:
            raise RequestError("the body is empty")
        if text is None:
            self._watch.close(cut=False)
        else:
            self._watch.push(text)
        for sentence in self._sentences.close() if text is None else self._sentences.push(text):
            self._cut += len(sentence)
            self._ends.append(self._cut)
        await self.checks.settle()
        settled, lines = self._watch.settle(), []
        while self._ends and self._ends[0] <= settled:
            end, start = self._ends.popleft(), self._start
            self._flags += self._watch.take(end)
            if all(flag.end <= end for flag in self._flags):
                found = _counted(flag.detection.moved(-start) for flag in self._flags)
                lines.append(
                    encode({"detections": found, "start_index": start, "processed_index": end})
                )
                self._start, self._flags = end, []
        return b"".join(line + b"\n" for line in lines)
