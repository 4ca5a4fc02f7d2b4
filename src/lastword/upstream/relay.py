"""An upstream's reply on its way through the core. This is where endings are repaired."""

import msgspec
from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage, mark_estimated
from lastword.core.events import (
    Cause,
    End,
    Ending,
    Event,
    Extra,
    Failure,
    Json,
    Usage,
)
from lastword.core.markup import Markup
from lastword.core.request import Request
from lastword.protocols.detections import read_reply_fields
from lastword.upstream.choice import UpstreamChoice

_REASONS = {
    Cause.END_OF_TURN: "stop eos eos_token end_turn end tool_calls tool_call tool_use function_call"
    " stop_sequence pause_turn compaction",
    Cause.MAX_TOKENS: "length max_tokens max_output_tokens max_length",
    Cause.CONTEXT_FULL: "model_length context_length model_context_window_exceeded",
    Cause.GUARDRAIL: "content_filter content_filtered refusal safety recitation sensitive",
}
CAUSES = {reason: cause for cause, reasons in _REASONS.items() for reason in reasons.split()}
"""Any other reason, `abort` among them, is a failure."""
_PLAIN = {"stop", "length", "tool_calls", "end_turn", "tool_use", "max_tokens", "stop_sequence"}


class Relay:
    """A dialect's reader tells it what the upstream said. `take` gives the clean events."""

    def __init__(self, request: Request, markup: Markup, *, distrust: bool) -> None:
        """`distrust` says that a finish reason may hide a reply that the limit cut."""
        self.usage: Usage | None = None
        self.done = False
        self._request = request
        self._out: list[Event] = []
        self._strands = [
            UpstreamChoice(i, request, markup, self._out) for i in range(request.choices)
        ]
        self._distrust = (
            distrust and request.choices == 1 and request.generation.max_tokens is not None
        )
        self._open = set(self._strands)
        self._held: list[Event] = []

    @property
    def finishing(self) -> bool:
        """Every choice has its ending, and only the usage is awaited."""
        return not self._open

    def strand(self, index: int) -> UpstreamChoice:
        if not 0 <= index < len(self._strands):
            raise RequestError(
                f"the upstream sent choice {index}, which was not asked for", status=502
            )
        return self._strands[index]

    def note(self, protocol: str, fields: Json) -> None:
        """Fields of the whole reply, which can come after every choice has finished."""
        detections, fields = read_reply_fields(fields, self._request.choices)
        self._out += detections
        if fields:
            self._out.append(Extra(0, protocol, "reply", fields))

    def count(self, usage: Usage) -> None:
        self.usage = usage
        if self._request.delivery.running_usage or not any(
            strand.deltas for strand in self._strands
        ):
            self._out.append(usage)

    def finish(
        self, strand: UpstreamChoice, reason: str, matched: object = None, own: object = None
    ) -> None:
        """`own` is the `ending` object of an upstream that has one."""
        if strand.ending:
            return
        cause = CAUSES.get(reason.lower())
        if cause is None:
            raise RequestError(
                f"the upstream ended the reply with the reason {reason!r}", status=502
            )
        strand.said = reason
        strand.ending = Ending(cause, upstream_reason=None if reason in _PLAIN else reason)
        if isinstance(own, dict) and own.get("cause") in tuple(Cause):
            strand.ending = msgspec.convert(own, Ending)
        elif cause is Cause.END_OF_TURN and matched in self._request.generation.stop:
            strand.ending = Ending(Cause.STOP_SEQUENCE, str(matched))
        elif (
            cause is Cause.END_OF_TURN
            and isinstance(matched, int)
            and matched in self._request.generation.stop_token_ids
        ):
            strand.ending = Ending(Cause.STOP_TOKEN, matched)
        self._open.discard(strand)
        if not self._distrust:
            strand.end(strand.ending)

    def settle(self, strand: UpstreamChoice) -> None:
        """Call after each event. If only choices that a stop has ended go on, nothing more is read."""
        if strand.turn.ended and strand in self._open:
            self._open.remove(strand)
        if not self._open and not all(each.ending for each in self._strands):
            self.close(complete=False)

    def close(self, error: RequestError | None = None, *, complete: bool = True) -> None:
        """The upstream's stream is over. A failure after every choice has ended is no failure."""
        if self.done:
            return
        self.done = True
        error = error or RequestError(
            "the upstream ended its stream without a finish reason", status=502
        )
        for strand in self._strands:
            if strand.turn.ended:
                continue
            if strand.ending:
                strand.end(self._repaired(strand, strand.ending))
            else:
                strand.end(Failure.of(error))
        usage, estimated = self._final_usage(complete=complete)
        self._out += self._held
        if estimated:
            mark_estimated(self._out)
        self._out.append(usage)

    def take(self) -> list[Event]:
        events = self._out.copy()
        self._out.clear()
        if not self._open and not self.done:  # The last endings wait to learn about the usage.
            self._held += [event for event in events if isinstance(event, End)]
            return [event for event in events if not isinstance(event, End)]
        return events

    def _repaired(self, strand: UpstreamChoice, ending: Ending) -> Ending:
        limit, usage = self._request.generation.max_tokens, self.usage
        at_limit = usage is not None and limit is not None and usage.completion_tokens >= limit
        if at_limit and ending.cause.finished and not strand.tracks_causes:
            return Ending(Cause.MAX_TOKENS, upstream_reason=strand.said, inferred=True)
        return ending

    def _final_usage(self, *, complete: bool) -> tuple[Usage, bool]:
        strands, usage = self._strands, self.usage or Usage()
        deltas = sum(strand.deltas for strand in strands)
        counted = self.usage is not None and (complete or usage.completion_tokens >= deltas)
        if not counted:
            usage = estimate_usage(self._request, usage, deltas, sum(s.size for s in strands))
        if not usage.reasoning_tokens and (thought := sum(s.reasoning_deltas for s in strands)):
            usage = replace(usage, reasoning_tokens=usage.completion_tokens * thought // deltas)
        return usage, not counted
