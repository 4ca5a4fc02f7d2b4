"""An upstream's reply on its way through the core. This is where endings are repaired.

A server whose finishes are doubtful may go on after one: some send `stop` with each piece of
reasoning, or after each call. So there a finish only notes an ending, and the choice ends with the
stream. If that breaks, the ending stands only if it was conclusive.
"""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage, mark_estimated
from lastword.core.events import Cause, End, Ending, Event, Extra, Failure, Json, Usage
from lastword.core.markup import Markup
from lastword.core.request import Request
from lastword.protocols.detections import read_reply_fields
from lastword.upstream import errors
from lastword.upstream.choice import UpstreamChoice
from lastword.upstream.overseer import Room
from lastword.upstream.servers import Finish

_REASONS = {
    Cause.END_OF_TURN: "stop eos eos_token end_turn end tool_calls tool_call tool_use function_call"
    " stop_sequence pause_turn compaction",
    Cause.MAX_TOKENS: "length max_tokens max_output_tokens max_length server_timeout",
    Cause.CONTEXT_FULL: "model_length context_length model_context_window_exceeded",
    Cause.REPETITION: "repetition repetition_truncation",
    Cause.GUARDRAIL: "content_filter content_filtered refusal safety recitation sensitive",
}
CAUSES = {reason: cause for cause, reasons in _REASONS.items() for reason in reasons.split()}
"""Any other reason, `abort` among them, is a failure."""
_PLAIN = {"stop", "length", "tool_calls", "function_call"}
_PLAIN |= {"end_turn", "tool_use", "max_tokens", "stop_sequence"}
_BROKE_SCHEMA = "schema_enforcement_failed"


class Trust(NamedTuple):
    """What may be left to the upstream of one reply."""

    finish: Finish
    infers_cuts: bool
    keeps_limit: bool
    applies_stops: bool
    room: Room = Room()
    limit_is_context: bool = False
    """The request's limit is ours: all that the context has room for."""


class Relay:
    """A dialect's reader tells it what the upstream said. `take` gives the clean events."""

    def __init__(self, request: Request, markup: Markup, trust: Trust) -> None:
        self.request = request
        self.usage: Usage | None = None
        self.done = False
        self._trust = trust
        self._out: list[Event] = []
        limit = None if trust.keeps_limit else request.generation.max_tokens
        self._choices = [
            UpstreamChoice(i, request, markup, self._out, limit, applies_stops=trust.applies_stops)
            for i in range(request.choices)
        ]
        self._open = set(self._choices)
        """Those that the upstream has not finished, and that nothing here has ended."""
        self._held: list[Event] = []

    @property
    def is_complete(self) -> bool:
        """Every choice has its ending, and only the usage is awaited."""
        return not self._open and all(c.turn.ended or c.is_conclusive for c in self._choices)

    @property
    def may_go_on(self) -> bool:
        """Though it is complete, another call or an answer would be no surprise."""
        return self.usage is None and any(c.has_calls and not c.is_final for c in self._choices)

    def choice(self, index: int) -> UpstreamChoice:
        if not 0 <= index < len(self._choices):
            message = f"the upstream sent choice {index}, which was not asked for"
            raise RequestError(message, status=502)
        return self._choices[index]

    def note(self, protocol: str, fields: Json) -> None:
        """Fields of the whole reply, which can come after every choice has finished."""
        detections, fields = read_reply_fields(fields, self.request.choices)
        self._out += detections
        if fields:
            self._out.append(Extra(0, protocol, "reply", fields))

    def count(self, usage: Usage) -> None:
        self.usage = usage
        has_begun = any(choice.deltas for choice in self._choices)
        if self.request.delivery.running_usage or not has_begun:
            self._out.append(usage)
        if len(self._choices) == 1 and usage.completion_tokens:
            self._choices[0].counted_tokens = usage.completion_tokens

    def finish(
        self,
        choice: UpstreamChoice,
        reason: str,
        matched: object = None,
        own: object = None,
        *,
        on_reasoning: bool = False,
    ) -> None:
        """`own` is the `ending` object of an upstream that has one."""
        is_repeated = choice.ending and choice.is_conclusive and reason in (choice.said, "stop")
        if choice.is_final or is_repeated:
            return
        ending = self._ending(reason, matched, own)
        is_final = self._trust.finish is not Finish.DOUBTFUL or isinstance(own, dict)
        may_be_early = on_reasoning and ending.cause is Cause.END_OF_TURN and not is_final
        choice.note_finish(reason, ending, is_final=is_final, is_conclusive=not may_be_early)
        self._open.discard(choice)
        if is_final and not self._may_hide_cut(choice):
            choice.end(self._repaired(choice, ending))

    def confirm_finishes(self) -> None:
        """The upstream has closed its stream in good order, so its last word stands."""
        for choice in self._choices:
            if choice.ending:
                choice.confirm_finish()

    def settle(self, choice: UpstreamChoice) -> None:
        """Call after each event. If only choices that were ended here go on, nothing more is read."""
        if choice.has_overrun:
            choice.end(self._repaired(choice, Ending(Cause.MAX_TOKENS)))
        if choice.turn.ended:
            self._open.discard(choice)
        if self.is_complete and any(c.has_overrun or not c.is_conclusive for c in self._choices):
            self.close(errors.no_finish(), is_early=True)

    def close(self, error: RequestError, *, is_early: bool = False) -> None:
        """Nothing more will be read. The error is for the choices that have no ending."""
        if self.done:
            return
        self.done = True
        for choice in self._choices:
            if choice.turn.ended:
                continue
            if choice.ending and choice.is_conclusive:
                choice.end(self._repaired(choice, choice.ending))
            else:
                choice.end(Failure.of(error))
        usage, is_estimate = self._final_usage(is_early=is_early)
        self._out += self._held
        if is_estimate:
            mark_estimated(self._out)
        self._out.append(usage)

    def take(self) -> list[Event]:
        events = self._out.copy()
        self._out.clear()
        if not self._open and not self.done:  # The last endings wait to learn about the usage.
            self._held += [event for event in events if isinstance(event, End)]
            return [event for event in events if not isinstance(event, End)]
        return events

    def _ending(self, reason: str, matched: object, own: object) -> Ending:
        generation = self.request.generation
        if isinstance(own, dict) and own.get("cause") == Cause.ERROR:
            raise RequestError("the upstream ended the reply with an error", status=502)
        if reason == _BROKE_SCHEMA:
            if self.request.envelope.origin.protocol == "messages":
                return Ending(Cause.GUARDRAIL, upstream_reason=reason)
            message = "the upstream's reply breaks its schema"
            raise RequestError(message, status=502, code="schema_violation")
        if (cause := CAUSES.get(reason.lower())) is None:
            kind = errors.Interrupted if reason == "abort" else RequestError
            raise kind(f"the upstream ended the reply with the reason {reason!r}", status=502)
        if isinstance(own, dict) and own.get("cause") in tuple(Cause):
            return msgspec.convert(own, Ending)
        if cause is Cause.END_OF_TURN and matched in generation.stop:
            return Ending(Cause.STOP_SEQUENCE, str(matched))
        is_stop_token = isinstance(matched, int) and matched in generation.stop_token_ids
        if cause is Cause.END_OF_TURN and isinstance(matched, int) and is_stop_token:
            return Ending(Cause.STOP_TOKEN, matched)
        return Ending(cause, upstream_reason=None if reason in _PLAIN else reason)

    def _may_hide_cut(self, choice: UpstreamChoice) -> bool:
        """The usage is of all choices together, so it can show this only for a single one."""
        finish = self._trust.finish
        is_doubtful = finish is Finish.DOUBTFUL or (
            finish is Finish.TRUE_WITHOUT_CALLS and choice.has_calls
        )
        can_tell = self._trust.infers_cuts and len(self._choices) == 1
        return is_doubtful and can_tell and not choice.tracks_causes

    def _repaired(self, choice: UpstreamChoice, ending: Ending) -> Ending:
        # A count above the limit shows only that the limit was ignored.
        used_limit = (
            self.usage and self.usage.completion_tokens == self.request.generation.max_tokens
        )
        if used_limit and ending.cause.finished and self._may_hide_cut(choice):
            ending = Ending(Cause.MAX_TOKENS, upstream_reason=choice.said, inferred=True)
        if ending.cause is Cause.MAX_TOKENS and self._trust.limit_is_context:
            return replace(ending, cause=Cause.CONTEXT_FULL)
        return ending

    def _final_usage(self, *, is_early: bool) -> tuple[Usage, bool]:
        choices, usage = self._choices, self.usage or Usage()
        deltas = sum(choice.deltas for choice in choices)
        is_counted = self.usage is not None and (not is_early or usage.completion_tokens >= deltas)
        if not is_counted:
            usage = replace(
                usage, prompt_tokens=usage.prompt_tokens or self._trust.room.prompt or 0
            )
            usage = estimate_usage(self.request, usage, deltas, sum(c.size for c in choices))
        if not usage.reasoning_tokens and (thought := sum(c.reasoning_deltas for c in choices)):
            usage = replace(usage, reasoning_tokens=usage.completion_tokens * thought // deltas)
        return usage, not is_counted
