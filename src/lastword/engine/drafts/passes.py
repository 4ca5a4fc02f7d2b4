"""Drafting with a model, for all of a step's sequences together.

Drafting goes in *passes*. Each adds a token to the drafts that are still growing, and is run only if
the step is then expected to give more tokens a second.
"""

import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from lastword.engine.drafts.acceptance import Acceptance
from lastword.engine.drafts.draft import MAX_DRAFT, Draft, Room
from lastword.engine.drafts.lookahead import Lookahead
from lastword.engine.drafts.step_time import StepTime
from lastword.engine.sequence import Sequence
from lastword.runners.interface import Capacity, Predict, Segment

_NEARLY_LEVEL = 8
"""A sequence that is at most this many tokens behind costs about nothing to catch up with."""
_TOKENS_TO_COME = 128
"""A reply is expected to go on for this many tokens, or for as many again as it has."""


@dataclass(eq=False)
class Follower:
    """What the drafting model holds of one sequence."""

    sequence: Sequence
    computed: int = 0
    """How many tokens are in its blocks: the sequence's first `known`, and then the draft's."""
    known: int = 0
    draft: Draft = field(default_factory=Draft)
    confidences: list[float | None] = field(default_factory=list)
    """For each token of the draft. One that a grammar forced has none."""
    lookahead: Lookahead | None = None

    @property
    def behind(self) -> int:
        return self.known + len(self.draft.tokens) - self.computed


class PassDrafter(ABC):
    def __init__(self, predict: Predict, capacity: Capacity) -> None:
        self._predict = predict
        self._max_rows = capacity.max_rows
        self._max_draft = min(MAX_DRAFT, capacity.max_drafts)
        self._context = min(capacity.context, capacity.long_rope_after or capacity.context)
        self._followers: dict[int, Follower] = {}
        self._acceptance = Acceptance()
        self._time = StepTime()

    def improve(
        self, drafts: dict[Sequence, Draft], limits: dict[Sequence, int], room: Room
    ) -> float:
        """Replace those drafts that this model can better, and return the time that it took."""
        self._acceptance.forget_a_little()
        limits = {sequence: min(limit, self._max_draft) for sequence, limit in limits.items()}
        growing = [
            self._follow(sequence)
            for sequence, draft in drafts.items()
            if max(draft.chances, default=0) < self._acceptance.mean
            and len(sequence.tokens) + limits[sequence] < self._context
            and limits[sequence] > 0
        ]
        began, spent = time.perf_counter(), 0.0
        while growing := self._worth_a_pass(growing, drafts, room, spent):
            ran, growing = growing, self._run_pass(growing, limits)
            drafts.update({each.sequence: each.draft for each in ran if each.draft.tokens})
            spent = time.perf_counter() - began
        return spent

    def release(self, sequence_id: int) -> None:
        self._followers.pop(sequence_id, None)

    def forget(self) -> None:
        for sequence_id in list(self._followers):
            self.release(sequence_id)

    def close(self) -> None:
        self.forget()

    def trim(self, tokens: int) -> None:  # noqa: B027
        """Give back the memory of unused blocks, beyond what holds this many tokens."""

    def _follow(self, sequence: Sequence) -> Follower:
        """Learn what became of the last draft, and keep the part of it that was accepted."""
        if not (follower := self._followers.get(sequence.id)):
            follower = Follower(sequence)
            self._followers[sequence.id] = follower
        right = follower.known
        written = sequence.tokens[right : right + len(follower.draft.tokens)]
        for drafted, confidence, real in zip(
            follower.draft.tokens, follower.confidences, written, strict=False
        ):
            if confidence is not None:
                self._acceptance.record(confidence, accepted=drafted == real)
            if drafted != real:
                break
            right += 1
        if follower.draft.tokens:
            follower.computed = min(follower.computed, right, len(sequence.tokens) - 1)
        follower.known, follower.lookahead = len(sequence.tokens), None
        follower.draft, follower.confidences = Draft(), []
        self._resume(follower)
        return follower

    def _worth_a_pass(
        self, growing: list[Follower], drafts: dict[Sequence, Draft], room: Room, spent: float
    ) -> list[Follower]:
        """Those whose next token would get a row, if that makes up for the pass."""
        if not growing:
            return []
        chances = {sequence: draft.chances for sequence, draft in drafts.items()}
        without = room.size(list(chances.values()), spent)
        for each in growing:
            next_chance = each.draft.chance * self._acceptance.mean
            chances[each.sequence] = [*each.draft.chances, next_chance]
        hoped = room.size(list(chances.values()), spent)
        counts = dict(zip(chances, hoped.counts, strict=True))
        chosen = [each for each in growing if counts[each.sequence] > len(each.draft.tokens)]
        rows = sum(each.behind if each.behind <= _NEARLY_LEVEL else 1 for each in chosen)
        seconds = hoped.seconds + self._time.of(rows)
        saved_per_token = without.seconds / without.tokens - seconds / hoped.tokens
        if saved_per_token <= 0:
            return []
        return [each for each in chosen if self._repays_catching_up(each, saved_per_token)]

    def _repays_catching_up(self, follower: Follower, saved_per_token: float) -> bool:
        if follower.behind <= _NEARLY_LEVEL:
            return True
        sequence = follower.sequence
        to_come = min(sequence.tokens_left, max(_TOKENS_TO_COME, sequence.tokens_written))
        return self._time.of(follower.behind) < to_come * saved_per_token

    def _run_pass(self, followers: list[Follower], limits: dict[Sequence, int]) -> list[Follower]:
        """Returns those that can grow further. One that is far behind gains a chunk in each step."""
        began, spare_rows = time.perf_counter(), self._max_rows
        segments: dict[Follower, Segment] = {}
        for follower in sorted(followers, key=lambda each: each.behind):
            if spare_rows and (segment := self._segment(follower, spare_rows)):
                segments[follower] = segment
                spare_rows -= len(segment.tokens)
        if not segments:
            return []
        logits = self._predict(list(segments.values()))
        logits.prefetch_draws(())
        for follower, segment in segments.items():
            follower.computed = segment.start + len(segment.tokens)
        growing = []
        for row, follower in enumerate(each for each in segments if segments[each].wanted):
            draft = follower.draft
            lookahead = follower.lookahead = follower.lookahead or follower.sequence.lookahead()
            token = lookahead.choose(logits, row, ahead=len(draft.tokens))
            if token is None or not self._is_shared(token):
                continue
            confidence = math.exp(logits.scores(row, token, 0).logprob)
            draft.add(token, self._acceptance.at(confidence))
            follower.confidences.append(confidence)
            room = limits[follower.sequence] - len(draft.tokens)
            for forced in lookahead.forced_after(token)[:room]:
                draft.add(forced, 1.0)
                follower.confidences.append(None)
            has_ended = token in follower.sequence.job.vocabulary.eos
            if not has_ended and len(draft.tokens) < limits[follower.sequence]:
                growing.append(follower)
        self._time.record(list(segments.values()), time.perf_counter() - began)
        return growing

    @abstractmethod
    def _resume(self, follower: Follower) -> None:
        """Move `computed` on over whatever the model already holds."""

    @abstractmethod
    def _segment(self, follower: Follower, most: int) -> Segment | None:
        """Its part of the next pass, if there is room for it."""

    def _is_shared(self, token: int) -> bool:
        """Whether a token's id means the same to the model that is drafted for."""
        return True
