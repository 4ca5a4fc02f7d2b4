"""Reading the chunks of a Chat or Completions upstream."""

from dataclasses import dataclass, field
from typing import Any

from lastword.core.errors import RequestError
from lastword.core.events import Extra, Json, Logprobs, Reasoning, Refusal, TokenLogprob, Usage
from lastword.protocols.codec import encode
from lastword.protocols.openai import FAMILY
from lastword.upstream import errors
from lastword.upstream.choice import UpstreamChoice
from lastword.upstream.dialect import count_of, text_of
from lastword.upstream.relay import Relay
from lastword.upstream.sse import CharacterJoiner

_CAUSE_KEYS = {"stop_reason", "matched_stop", "ending"}
_REPLY_KEYS = {"id", "object", "created", "model", "choices", "usage", "obfuscation", "error"}
_CHOICE_KEYS = {"index", "delta", "message", "text", "logprobs", "finish_reason", *_CAUSE_KEYS}
_DELTA_KEYS = {"role", "content", "reasoning", "reasoning_content", "refusal"}
_DELTA_KEYS |= {"tool_calls", "function_call"}
_SERVICE_TIERS = ("auto", "default", "flex", "scale", "priority")


@dataclass
class _Call:
    id: str | None
    name: str = ""
    early: list[str] = field(default_factory=list)
    number: int | None = None
    """Set once the call is announced. That waits for its arguments, as a name can come in pieces."""


class Reader:
    def __init__(self, relay: Relay, joiner: CharacterJoiner) -> None:
        self._relay = relay
        self._joiner = joiner
        self._reply: Json = {}
        self._calls: dict[UpstreamChoice, dict[Any, _Call]] = {}

    def __call__(self, chunk: Json) -> None:
        relay = self._relay
        if chunk.get("error") or chunk.get("object") == "error":
            raise errors.from_value(chunk)
        if isinstance(usage := chunk.get("usage"), dict) and any(usage.values()):
            relay.count(_usage(usage))
        if not _REPLY_KEYS.issuperset(chunk):
            self._reply_fields(chunk)
        for choice in chunk.get("choices") or ():
            strand = relay.strand(choice.get("index") or 0)
            if not strand.ending and not relay.done:
                self._choice(strand, choice)
                relay.settle(strand)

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

    def _choice(self, strand: UpstreamChoice, choice: Json) -> None:
        index = strand.turn.choice
        delta = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        entries = _entries(choice["logprobs"]) if choice.get("logprobs") else ()
        content = delta.get("content")
        if len(delta) == 1 and isinstance(content, str):
            strand.text(content, entries)
        else:
            self._delta(strand, delta, entries)
        if not _CHOICE_KEYS.issuperset(choice) and (extra := _unknown(choice, _CHOICE_KEYS)):
            strand.event(Extra(index, FAMILY, "choice", extra))
        if (reason := choice.get("finish_reason")) and reason != "null":
            strand.tracks_causes = not _CAUSE_KEYS.isdisjoint(choice)
            for call in self._calls.get(strand, {}).values():
                if not call.name and (call.early or call.id):
                    raise RequestError("the upstream sent a malformed tool call", status=502)
                _announce(strand, call)
            if self._joiner.unfinished_text(index):
                strand.text("\ufffd")
            matched = choice.get("stop_reason") or choice.get("matched_stop")
            self._relay.finish(strand, str(reason), matched, choice.get("ending"))

    def _delta(
        self, strand: UpstreamChoice, delta: Json, entries: tuple[TokenLogprob, ...]
    ) -> None:
        index, content = strand.turn.choice, delta.get("content")
        reasoning = text_of(delta.get("reasoning_content") or delta.get("reasoning"))
        if isinstance(content, list):
            thoughts = [inner for part in content for inner in part.get("thinking") or ()]
            reasoning += "".join(text_of(part.get("text")) for part in thoughts)
            content = "".join(text_of(part.get("text")) for part in content)
        calls = delta.get("tool_calls") or ()
        if function := delta.get("function_call"):
            calls = [{"function": function}]
        if entries and not content and (reasoning or calls):
            strand.event(Logprobs(index, entries))
            entries = ()
        if reasoning:
            strand.event(Reasoning(index, reasoning))
        strand.text(text_of(content), entries)
        if refusal := text_of(delta.get("refusal")):
            strand.event(Refusal(index, refusal))
        for position, call in enumerate(calls):
            self._call(strand, call, position)
        if extra := _unknown(delta, _DELTA_KEYS):
            strand.event(Extra(index, FAMILY, "message", extra))

    def _call(self, strand: UpstreamChoice, wire: Json, position: int) -> None:
        """Servers leave indexes out, start them at 1 or reuse them; and repeat ids and names."""
        function = wire.get("function") or {}
        call_id, name = text_of(wire.get("id")) or None, text_of(function.get("name"))
        arguments = function.get("arguments")
        arguments = (
            encode(arguments).decode() if isinstance(arguments, dict) else text_of(arguments)
        )
        calls = self._calls.setdefault(strand, {})
        slot = position if wire.get("index") is None else wire["index"]
        call = calls.get(slot)
        if call and name and call.name and _is_another(strand, call, call_id, name, arguments):
            _announce(strand, calls.pop(slot))
            call = None
        if call is None:
            call = calls[slot] = _Call(call_id)
        call.id = call.id or call_id
        if call.number is None and name != call.name:
            call.name += name
        if call.number is not None:
            strand.arguments(call.number, arguments)
        elif arguments:
            call.early.append(arguments)
            for earlier in calls.values() if call.name else ():
                _announce(strand, earlier)
                if earlier is call:
                    break


def _is_another(
    strand: UpstreamChoice, call: _Call, call_id: str | None, name: str, arguments: str
) -> bool:
    """Whether a named delta in a used slot starts a new call."""
    new_id = bool(call_id) and call_id != call.id
    if call.number is None:
        return new_id and name != call.name
    return name != call.name or (bool(arguments or new_id) and strand.whole(call.number))


def _announce(strand: UpstreamChoice, call: _Call) -> None:
    if call.number is None and call.name:
        call.number = strand.start_call(call.id, call.name)
        strand.arguments(call.number, "".join(call.early))


def _unknown(fields: Json, known: set[str]) -> Json:
    return {key: value for key, value in fields.items() if key not in known and value is not None}


def _usage(usage: Json) -> Usage:
    prompt, completion = usage.get("prompt_tokens_details"), usage.get("completion_tokens_details")
    return Usage(
        count_of(usage, "prompt_tokens"),
        count_of(usage, "completion_tokens"),
        count_of(completion, "reasoning_tokens") or count_of(usage, "reasoning_tokens"),
        count_of(prompt, "cached_tokens") or count_of(usage, "prompt_cache_hit_tokens"),
        count_of(prompt, "cache_write_tokens"),
        {FAMILY: usage},
    )


def _entries(logprobs: Json) -> tuple[TokenLogprob, ...]:
    def pair(entry: Json) -> tuple[bytes, float]:
        token = (
            bytes(entry["bytes"]) if entry.get("bytes") else text_of(entry.get("token")).encode()
        )
        return token, -9999.0 if entry.get("logprob") is None else entry["logprob"]

    if not (tokens := logprobs.get("tokens")):
        return tuple(
            TokenLogprob(*pair(entry), tuple(map(pair, entry.get("top_logprobs") or ())))
            for entry in logprobs.get("content") or ()
        )
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return tuple(
        TokenLogprob(
            token.encode(), logprob, tuple((t.encode(), p) for t, p in (top or {}).items())
        )
        for token, logprob, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
    )
