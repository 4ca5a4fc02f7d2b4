"""A detector behind the Detector API of the FMS Guardrails Orchestrator."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from lastword.backends.model import Health
from lastword.core.errors import RequestError
from lastword.core.events import Detection, Json
from lastword.core.request import Request
from lastword.guard.detector import Context, DetectorError
from lastword.guard.settings import RemoteSettings
from lastword.http_client import Client, Closed, read_at_most
from lastword.protocols.chat.request import message_body
from lastword.settings import secret

_PATHS = {
    "text_contents": "contents",
    "text_chat": "chat",
    "text_context_doc": "context/doc",
    "text_generation": "generation",
}
_KEPT_STATUSES = (400, 404, 422, 503)
_REPLY_LIMIT = 32 << 20


class _Verdict(Struct):
    detection: str
    detection_type: str
    score: float
    evidence: Any = None
    metadata: Json | None = None

    def read(
        self, start: int | None = None, end: int | None = None, text: str | None = None
    ) -> Detection:
        said = {"evidence": self.evidence, "metadata": self.metadata}
        details = {key: value for key, value in said.items() if value} or None
        return Detection(self.detection, self.detection_type, self.score, start, end, text, details)


class _Span(_Verdict, kw_only=True):
    start: int
    end: int


class Remote:
    def __init__(self, name: str, settings: RemoteSettings) -> None:
        self._settings = settings
        self._client = Client(settings.timeout_seconds, settings.timeout_seconds, settings.tls)
        key = secret(settings.api_key_env, f"detectors.{name}.api_key_env")
        self._headers = {
            "detector-id": name,
            "x-model-name": name,
            "content-type": "application/json",
        }
        self._headers |= {"authorization": f"Bearer {key}"} if key else {}

    async def close(self) -> None:
        await self._client.close()

    async def health(self) -> Health:
        url = self._settings.health_url or self._settings.url
        return Health(await self._client.health_status(url))

    async def judge(self, texts: Sequence[str], context: Context) -> list[list[Detection]]:
        if (kind := self._settings.type) != "text_contents":
            assert context.fields
            asked = (
                self._post(context.fields(kind, text), context, list[_Verdict]) for text in texts
            )
            return [[verdict.read() for verdict in reply] for reply in await asyncio.gather(*asked)]
        lists: list[list[_Span]] = await self._post({"contents": texts}, context, list[list[_Span]])
        if len(lists) != len(texts):
            raise RequestError(
                f"answered with {len(lists)} lists for {len(texts)} texts", status=502
            )
        pairs = list(zip(texts, lists, strict=True))
        if not all(0 <= s.start <= s.end <= len(text) for text, spans in pairs for s in spans):
            raise RequestError("answered with offsets outside the text", status=502)
        return [
            [s.read(s.start, s.end, text[s.start : s.end]) for s in spans] for text, spans in pairs
        ]

    async def _post(self, fields: Json, context: Context, shape: Any) -> Any:
        """An error's message finishes the sentence "the detector ..."."""
        url = f"{self._settings.url.rstrip('/')}/api/v1/text/{_PATHS[self._settings.type]}"
        data = msgspec.json.encode(fields | {"detector_params": context.params})
        try:
            async with await self._client.send(
                url, {**context.headers, **self._headers}, data
            ) as response:
                body = await read_at_most(response, _REPLY_LIMIT)
        except Closed:
            raise
        except aiohttp.ClientError as error:
            raise RequestError("cannot be reached", status=502) from error
        try:
            if response.status == 200:
                return msgspec.json.decode(body, type=shape)
            problem = msgspec.json.decode(body, type=Json)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if response.status == 200:
                raise RequestError("answered in the wrong shape", status=502) from None
            problem = {}
        status = problem["code"] if isinstance(problem.get("code"), int) else response.status
        said = str(problem.get("message") or "")[:500]
        raise DetectorError(
            f"answered {status}", said, status=status if status in _KEPT_STATUSES else 502
        )


def verdict_fields(request: Request, kind: str, text: str, *, is_output: bool) -> Json:
    """What a detector that judges a whole exchange is sent. On output, `text` is the reply."""
    given = request.input
    texts = (given.query, *given.prompts, given.suffix)
    prompts = [{"role": "user", "content": str(text)} for text in texts if text]
    messages = prompts or list(map(message_body, request.input.messages))
    if kind == "text_generation":
        return {"prompt": "\n".join(each["content"] for each in messages), "generated_text": text}
    if is_output:
        messages.append({"role": "assistant", "content": text})
    return {"messages": messages, "tools": [tool.declaration() for tool in request.input.tools]}
