"""Reading the chunks of a Chat or Completions upstream."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from lastword.core.events import (
    Ending,
    Extra,
    Json,
    Logprobs,
    Reasoning,
    ReasoningSignature,
    Refusal,
    TokenLogprob,
    Usage,
)
from lastword.protocols.openai import FAMILY
from lastword.upstream import errors, signatures
from lastword.upstream.choice import UpstreamChoice
from lastword.upstream.fields import count_of, text_of, unknown
from lastword.upstream.openai_calls import Calls
from lastword.upstream.relay import Relay
from lastword.upstream.sse import CharacterJoiner

_CAUSE_KEYS = {"stop_reason", "matched_stop", "ending"}
_REPLY_KEYS = {"id", "object", "created", "model", "choices", "usage", "obfuscation", "error"}
_CHOICE_KEYS = {"index", "delta", "message", "text", "logprobs", "finish_reason", *_CAUSE_KEYS}
_DELTA_KEYS = {"role", "content", "reasoning", "reasoning_content", "refusal"}
_DELTA_KEYS |= {"tool_calls", "function_call"}
_SERVICE_TIERS = ("auto", "default", "flex", "scale", "priority")


class _Part(Struct):
    thinking: list[Json] | None = None


class _Call(Struct):
    index: int | str | None = None
    function: Json | None = None


class _Detail(Struct):
    id: str | None = None
    format: str | None = None
    data: str | None = None


class _Delta(Struct):
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    function_call: Json | None = None
    reasoning_details: list[_Detail] | None = None


class _Entry(Struct):
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    top_logprobs: "list[_Entry] | None" = None


class _Logprobs(Struct):
    content: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    logprobs: _Logprobs | None = None
    ending: Ending | None = None


class Chunk(Struct):
    choices: list[_Choice] | None = None


class Reader:
    def __init__(self, relay: Relay, joiner: CharacterJoiner) -> None:
        self._relay = relay
        self._joiner = joiner
        self._reply: Json = {}
        self._calls: dict[UpstreamChoice, Calls] = {}
        self._is_for_chat = relay.request.envelope.origin.protocol == "chat"

    def read(self, chunk: Json) -> None:
        relay = self._relay
        if chunk.get("error") or chunk.get("object") == "error":
            raise errors.from_value(chunk)
        if isinstance(usage := chunk.get("usage"), dict) and any(usage.values()):
            relay.count(_usage(usage))
        if not _REPLY_KEYS.issuperset(chunk):
            self._reply_fields(chunk)
        for wire in chunk.get("choices") or ():
            choice = relay.choice(wire.get("index") or 0)
            if not (choice.is_final or relay.done):
                self._choice(choice, wire)
                relay.settle(choice)

    def read_done(self) -> None:
        for choice, calls in self._calls.items():
            if choice.ending or calls.look_finished():
                calls.finish()
                self._relay.finish(choice, choice.said or "tool_calls")

    def _reply_fields(self, chunk: Json) -> None:
        """Most of these come again on every chunk. Detections are new each time."""
        news = {
            key: value
            for key, value in chunk.items()
            if key not in _REPLY_KEYS and (key == "detections" or self._reply.get(key) != value)
        }
        if news.get("service_tier") not in _SERVICE_TIERS:  # OpenAI's SDK would refuse it.
            news.pop("service_tier", None)
        if news:
            self._reply |= news
            self._relay.note(FAMILY, news)

    def _choice(self, choice: UpstreamChoice, wire: Json) -> None:
        delta = wire.get("delta") or wire.get("message") or {"content": wire.get("text")}
        entries = _entries(wire["logprobs"]) if wire.get("logprobs") else ()
        content, thought_before = delta.get("content"), choice.reasoning_deltas
        if len(delta) == 1 and isinstance(content, str):
            choice.text(content, entries)
        else:
            self._delta(choice, delta, entries)
        if not _CHOICE_KEYS.issuperset(wire) and (extra := unknown(wire, _CHOICE_KEYS)):
            choice.event(Extra(choice.index, FAMILY, "choice", extra))
        if (reason := wire.get("finish_reason")) and reason != "null":
            choice.tracks_causes = not _CAUSE_KEYS.isdisjoint(wire)
            if calls := self._calls.get(choice):
                calls.finish()
            if self._joiner.unfinished_text(choice.index):
                choice.text("\ufffd")
            matched = wire.get("stop_reason") or wire.get("matched_stop")
            on_reasoning = choice.reasoning_deltas > thought_before
            self._relay.finish(
                choice, str(reason), matched, wire.get("ending"), on_reasoning=on_reasoning
            )

    def _delta(
        self, choice: UpstreamChoice, delta: Json, entries: tuple[TokenLogprob, ...]
    ) -> None:
        content, details = delta.get("content"), delta.get("reasoning_details") or ()
        reasoning = text_of(delta.get("reasoning_content") or delta.get("reasoning"))
        reasoning = reasoning or "".join(
            text_of(d.get("text") or d.get("summary")) for d in details
        )
        if isinstance(content, list):
            thoughts = [inner for part in content for inner in part.get("thinking") or ()]
            reasoning += "".join(text_of(part.get("text")) for part in thoughts)
            content = "".join(text_of(part.get("text")) for part in content)
        calls = delta.get("tool_calls") or ()
        if function := delta.get("function_call"):
            calls = [{"function": function}]
        if entries and not content and (reasoning or calls):
            choice.event(Logprobs(choice.index, entries))
            entries = ()
        if reasoning:
            choice.event(Reasoning(choice.index, reasoning))
        if not self._is_for_chat:
            _sign(choice, details)
        choice.text(text_of(content), entries)
        if refusal := text_of(delta.get("refusal")):
            choice.event(Refusal(choice.index, refusal))
        if calls and choice not in self._calls:
            self._calls[choice] = Calls(choice, self._relay.request)
        for position, call in enumerate(calls):
            self._calls[choice].read(call, position)
        if extra := unknown(delta, _DELTA_KEYS):
            choice.event(Extra(choice.index, FAMILY, "message", extra))


def _sign(choice: UpstreamChoice, details: Any) -> None:
    for detail in details:
        if signature := text_of(detail.get("signature")):
            choice.event(ReasoningSignature(choice.index, signature))
        elif detail.get("type") == "reasoning.encrypted" and detail.get("data"):
            packed = signatures.pack_encrypted(detail)
            choice.event(ReasoningSignature(choice.index, packed, redacted=True))


def _usage(usage: Json) -> Usage:
    of_prompt = usage.get("prompt_tokens_details")
    of_completion = usage.get("completion_tokens_details")
    prompt, completion = count_of(usage, "prompt_tokens"), count_of(usage, "completion_tokens")
    reasoning = count_of(of_completion, "reasoning_tokens") or count_of(usage, "reasoning_tokens")
    # Some count reasoning in the total alone.
    counted_apart = max(0, count_of(usage, "total_tokens") - prompt - completion) if prompt else 0
    return Usage(
        prompt,
        completion + counted_apart,
        reasoning or counted_apart,
        count_of(of_prompt, "cached_tokens") or count_of(usage, "prompt_cache_hit_tokens"),
        count_of(of_prompt, "cache_write_tokens"),
        {FAMILY: usage},
    )


def _entries(logprobs: Json) -> tuple[TokenLogprob, ...]:
    def pair(entry: Json) -> tuple[bytes, float]:
        token = bytes(entry.get("bytes") or text_of(entry.get("token")).encode())
        return token, -9999.0 if entry.get("logprob") is None else entry["logprob"]

    if not (tokens := logprobs.get("tokens")):
        return tuple(
            TokenLogprob(*pair(entry), tuple(map(pair, entry.get("top_logprobs") or ())))
            for entry in logprobs.get("content") or ()
        )
    values = logprobs.get("token_logprobs") or ()
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    if not len(tokens) == len(values) == len(tops):
        raise errors.wrong_shape()
    return tuple(
        TokenLogprob(
            token.encode(), logprob, tuple((t.encode(), p) for t, p in (top or {}).items())
        )
        for token, logprob, top in zip(tokens, values, tops, strict=True)
    )
