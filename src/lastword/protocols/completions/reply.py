"""A Completions reply."""

from collections import defaultdict

from lastword.core.events import Event, Json, Text, TokenLogprob
from lastword.core.fold import Choice, Result
from lastword.core.request import Request
from lastword.core.token_turn import Utf8Decoder
from lastword.protocols import openai


def _spelling(token: bytes) -> str:
    """Tokens that are not whole characters must not collide, since they are keys."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


class _Offsets:
    """Writes one choice's logprobs, counting where each token's text starts."""

    def __init__(self) -> None:
        self._utf8 = Utf8Decoder("replace")
        self._offset = 0

    def body(self, entries: list[TokenLogprob]) -> Json:
        offsets, tops = [], list[Json | None]()
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(entry.token))
            top: Json = {}
            for token, logprob in (*entry.top, (entry.token, entry.logprob)):
                top.setdefault(_spelling(token), logprob)
            tops.append(None if entry.logprob is None else top)
        return {
            "tokens": [_spelling(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class Writer(openai.ChunkWriter):
    def __init__(self, request: Request) -> None:
        super().__init__(request, openai.envelope(request, "cmpl", "text_completion"))
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _opening(self) -> None:
        return None

    def _body(self, event: Event) -> Json | None:
        return {"text": event.text} if isinstance(event, Text) else None

    def _empty(self) -> Json:
        return {"text": ""}

    def _logprobs_body(self, choice: int, entries: list[TokenLogprob]) -> Json:
        return self._offsets[choice].body(entries)


def whole_reply(request: Request, result: Result) -> Json:
    def body(choice: Choice) -> Json:
        logprobs = None if request.generation.logprobs is None else _Offsets().body(choice.logprobs)
        return {"text": choice.text, "logprobs": logprobs}

    head = openai.envelope(request, "cmpl", "text_completion")
    return openai.whole_reply(request, head, result, map(body, result.choices))
