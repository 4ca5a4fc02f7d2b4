"""Chat and Completions in the shapes of the FMS Guardrails Orchestrator."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.events import Detections, Event, Json, Notice, Usage
from lastword.core.fold import Result
from lastword.core.request import Request
from lastword.orchestrator.offsets import within_frame
from lastword.protocols import chat, completions, openai
from lastword.protocols.codec import Codec, frame
from lastword.protocols.detections import grouped_fields, reply_fields

_PASSED_ON = (400, 404, 422, 503)


def error_body(error: RequestError) -> Json:
    """Its `code` is also the HTTP status."""
    status = error.status
    if error.downstream or status >= 500:
        status = status if status in _PASSED_ON else 500
    elif status == 400 and error.code != "invalid_json":
        status = 404 if error.code == "unknown_detector" else 422
    return {"code": status, "details": error.message}


def _read(plain: Codec, body: Json) -> Request:
    if "_prompt_masks" in body:
        raise RequestError("_prompt_masks is not supported: all of the prompt is checked")
    return plain.read(body)


def _halted(request: Request, events: Iterable[object], usage: Usage, kind: str) -> Json | None:
    """The whole reply to an input that was flagged."""
    flagged = [e for e in events if isinstance(e, Detections) and e.message_index is not None]
    if not flagged:
        return None
    counts = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": 0, "total_tokens": 0}
    head = openai.envelope(request, "", "text_completion" if request.input.prompts else kind)
    return (
        head
        | {"id": request.envelope.id.ljust(32, "0"), "choices": [], "usage": counts}
        | reply_fields(flagged)
    )


def _reply(plain: Codec, request: Request, result: Result) -> Json:
    if halted := _halted(request, result.events, result.usage, "chat.completion"):
        return halted
    reply = plain.reply(request, result)
    if request.envelope.detectors.output:
        for index, choice in enumerate(result.choices):
            if not choice.text:
                warning = {"type": "EMPTY_OUTPUT", "message": f"Choice {index} has no content."}
                reply.setdefault("warnings", []).append(warning)
    return reply


class _Frames(openai.ChunkWriter):
    """A chunk's offsets count from its own text. Results on a whole text come in the last frame."""

    _on_whole_texts: tuple[Detections, ...] = ()

    def write(self, events: Iterable[Event]) -> bytes:
        events = list(events)
        usage = next((event for event in events if isinstance(event, Usage)), Usage())
        if halted := _halted(self._request, events, usage, "chat.completion.chunk"):
            self._failed = True
            return frame(halted)
        in_chunks: list[Event] = []
        for event in events:
            if not isinstance(event, Detections):
                in_chunks.append(event)
            elif (start := event.text_start) is None:
                self._on_whole_texts += (event,)
            else:
                results = tuple(within_frame(each, start) for each in event.results)
                in_chunks.append(replace(event, results=results))
        return super().write(in_chunks)

    def _detection_fields(self, events: list[Detections | Notice]) -> Json:
        """A chunk that was checked says so, even if nothing was found."""
        return grouped_fields(events)

    def _closing_fields(self) -> Json:
        return grouped_fields(self._on_whole_texts) | super()._closing_fields()

    def _error(self, error: RequestError) -> bytes:
        return frame(error_body(error), "error")


class _ChatFrames(_Frames, chat.Writer):
    def _opening(self) -> None:  # type: ignore[override]
        return None

    def _chunk(self, index: int, body: Json) -> bytes:
        return super()._chunk(index, body | {"delta": {"role": "assistant", **body["delta"]}})


class _CompletionFrames(_Frames, completions.Writer):
    pass


CHAT, COMPLETIONS = (
    Codec(
        partial(_read, plain),
        plain.passages,
        writer,
        partial(_reply, plain),
        error_body,
        lambda _: True,
    )
    for plain, writer in ((chat.CODEC, _ChatFrames), (completions.CODEC, _CompletionFrames))
)
