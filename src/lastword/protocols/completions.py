"""OpenAI's Completions, as a server speaks it."""

from collections import defaultdict
from typing import Any

from lastword.core.errors import RequestError
from lastword.core.events import Event, Json, Text, TokenLogprob
from lastword.core.fold import Choice, Result
from lastword.core.request import Origin, Prompt, Request
from lastword.core.token_turn import Utf8Decoder
from lastword.protocols import openai
from lastword.protocols.codec import Codec, Count, convert


class CompletionRequest(openai.Options, kw_only=True):
    prompt: str | list[Any]
    logprobs: Count | bool | None = None
    add_special_tokens: bool | None = None


def read(body: Json) -> Request:
    wire = convert(body, CompletionRequest)
    prompts: list[Prompt]
    if isinstance(wire.prompt, str):
        prompts = [wire.prompt]
    elif not wire.prompt:
        raise RequestError("prompt is an empty list", "prompt")
    elif isinstance(wire.prompt[0], int):
        prompts = [convert(wire.prompt, list[Count], "prompt")]
    else:
        prompts = convert(wire.prompt, list[str | list[Count]], "prompt")
    return wire.request(
        Origin("completions", body),
        prompts=tuple(prompts),
        logprobs={True: 0, False: None}[wire.logprobs]
        if isinstance(wire.logprobs, bool)
        else wire.logprobs,
        echo=bool(wire.echo),
        add_special_tokens=wire.add_special_tokens is not False,
    )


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


def reply(request: Request, result: Result) -> Json:
    def body(choice: Choice) -> Json:
        logprobs = None if request.logprobs is None else _Offsets().body(choice.logprobs)
        return {"text": choice.text, "logprobs": logprobs}

    head = openai.envelope(request, "cmpl", "text_completion")
    return openai.whole_reply(head, result, map(body, result.choices))


CODEC = Codec(read, Writer, reply, openai.error_body)
