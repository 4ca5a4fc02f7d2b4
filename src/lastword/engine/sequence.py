"""One choice inside the engine: its tokens, its blocks, and how logits become its next tokens."""

from collections.abc import Iterable

from lastword.core.errors import RequestError
from lastword.core.events import Cause, Logprobs, Text, TokenLogprob
from lastword.core.token_turn import TokenTurn
from lastword.engine.drafts.prompt_lookup import PromptLookup, index_of
from lastword.engine.grammar.guide import Guide
from lastword.engine.healing import Healing
from lastword.engine.job import Job
from lastword.engine.sampling import Chooser
from lastword.engine.state.blocks import BlockTable
from lastword.runners.interface import Draw, Logits, Segment

_MAX_REDRAWS = 64
_MAX_FORCED = 64
"""Tokens taken at once without logits, so that a long constant holds up no other stream."""


class Sequence:
    """`computed <= len(tokens)`: that many tokens have their keys and values in the cache."""

    def __init__(self, job: Job, choice: int, context: int, *, speculation: bool) -> None:
        request = job.request
        which, member = divmod(choice, request.n)
        self.job, self.choice = job, choice
        self.tokens = list(job.prompts[which])
        self.computed = 0
        self.id = id(self)
        self.table = BlockTable(request.caller)
        self._counts_cached = member == 0
        room = context - len(self.tokens)
        self._turn = TokenTurn(choice, request, job.layout, job.vocabulary, room, job.out)
        self._chooser = Chooser(job.sampling, member, self.tokens)
        self._guide = Guide(job.rules, self._turn) if job.rules else None
        self._healing = None
        is_forced = bool(self._guide and self._guide.forced)
        if job.prefixes and not is_forced and (loose_end := job.prefixes.loose_end(self.tokens)):
            self._healing = Healing(job.prefixes, loose_end)
            del self.tokens[-len(loose_end) :]
        self.prompt_length = len(self.tokens)
        self._early_bans = {*request.stop_token_ids, *job.vocabulary.eos}
        self._drafter = None
        if speculation:
            if not job.index or job.index[0] != which:
                job.index = which, index_of(self.tokens)
            self._drafter = PromptLookup(self.tokens, job.index[1])
        self._echo = job.echoes[which] if request.echo else None
        self._prompt_scores: list[TokenLogprob] | None = None
        if request.echo and request.logprobs is not None:
            self._prompt_scores = [TokenLogprob(job.vocabulary.pieces[self.tokens[0]], None)]

    @property
    def ended(self) -> bool:
        return self._turn.turn.ended

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_past_prompt(self) -> bool:
        return self.computed >= self.prompt_length

    @property
    def is_scoring_prompt(self) -> bool:
        """Then every prompt token needs logits, and a cached prefix is of no use."""
        return self._prompt_scores is not None

    def skip_to(self, position: int) -> None:
        """The cache already holds everything before a position."""
        if self._counts_cached:
            self.job.cached_tokens += max(0, min(position, self.prompt_length) - self.computed)
        self.computed = position

    def restart(self) -> None:
        self.computed, self._counts_cached = 0, False

    def drafts(self, least_chance: float, room: int) -> list[int]:
        """Tokens to run after the last one, in the hope that they come next."""
        room = min(room, self._turn.limit - self._turn.count - 1)
        if self._guide and self._guide.forced:
            return list(self._guide.forced)[: max(room, 0)]
        return self._drafter.draft(least_chance, room) if self._drafter else []

    def start(self) -> None:
        """Do whatever needs no logits."""
        if not self.is_scoring_prompt:
            self._begin_reply()

    def draws(self, segment: Segment, first_row: int) -> Iterable[Draw]:
        """What `record` is likely to ask for."""
        count = segment.start + len(segment.tokens) - len(self.tokens) + 1
        end = first_row + segment.wanted
        return self._chooser.first_draws(range(end - count, end), self._bans()) if count > 0 else ()

    def record(self, segment: Segment, logits: Logits, first_row: int) -> None:
        """Take in a step's result: a token for each row, for as long as the guesses were right."""
        end = segment.start + len(segment.tokens)
        first = end - segment.wanted
        if self._prompt_scores is not None:
            scores = self._prompt_scores
            for position in range(max(first + 1, len(scores)), min(end + 1, self.prompt_length)):
                scores.append(
                    self._score(logits, first_row + position - 1 - first, self.tokens[position])
                )
            if end >= self.prompt_length:
                self._begin_reply()
        self.computed = min(end, len(self.tokens))
        while not self.ended and first <= self.computed - 1 == len(self.tokens) - 1:
            row = first_row + self.computed - 1 - first
            self._accept(self._choose(logits, row), logits, row)
            self._take_forced()
            while self.computed < min(end, len(self.tokens)) and (
                self.tokens[self.computed] == segment.tokens[self.computed - segment.start]
            ):
                self.computed += 1

    def drop(self) -> None:
        self._turn.end(Cause.CANCELLED)

    def fail(self, error: RequestError) -> None:
        self._turn.end(Cause.ERROR, error=error)

    def _begin_reply(self) -> None:
        choice = self.choice
        if self._prompt_scores is not None:
            self.job.out.append(Logprobs(choice, tuple(self._prompt_scores)))
            self._prompt_scores = None
        if self._echo:
            self.job.out.append(Text(choice, self._echo))
        self._turn.check_limit()
        self._take_forced()

    def _take_forced(self) -> None:
        """Forced tokens need no logits, unless their logprobs are wanted."""
        if self._guide and self.job.request.logprobs is None:
            for _ in range(_MAX_FORCED):
                if self.ended or not self._guide.forced:
                    return
                self._accept(self._guide.forced[0])

    def _bans(self) -> set[int]:
        return set(self._early_bans) if self._turn.count < self.job.request.min_tokens else set()

    def _choose(self, logits: Logits, row: int) -> int:
        """Draw freely, and again under a mask only if the guide objects.

        So wherever it does not, the reply is token for token the unconstrained one.
        """
        guide = self._guide
        if guide and guide.forced:
            return guide.forced[0]
        banned = set() if self._healing else self._bans()
        mask = self._healing.mask() if self._healing else None
        for attempt in range(_MAX_REDRAWS):
            token = logits.draw(self._chooser.draw(row, banned, attempt, mask))
            if token is None:
                break
            if not guide or guide.permits(token):
                return token
            banned.add(token)
            if not attempt:
                if guide.steer(token):
                    return guide.forced[0]
                mask = mask or guide.mask(token)
        if guide:
            guide.check()
        raise RequestError(
            "no token is possible: the logits or the constraints rule out all", status=422
        )

    def _accept(self, token: int, logits: Logits | None = None, row: int = 0) -> None:
        turn, job, guide = self._turn, self.job, self._guide
        wants_score = logits is not None and job.request.logprobs is not None
        reasoning_before = turn.reasoning_count
        overlap = self._healing.take(token) if self._healing else 0
        if self._healing and self._healing.is_done:
            self._healing = None
        if overlap is None:
            self._append(token)
            return
        if guide:
            guide.before(token)
        turn.push(
            token, self._score(logits, row, token) if logits and wants_score else None, overlap
        )
        job.completion_tokens += 1
        job.reasoning_tokens += turn.reasoning_count - reasoning_before
        self._append(token)
        if guide and not self.ended and guide.after(token):
            turn.end(Cause.END_OF_TURN)
        turn.check_limit()

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self._chooser.note(token)
        if self._drafter:
            self._drafter.note()

    def _score(self, logits: Logits, row: int, token: int) -> TokenLogprob:
        pieces = self.job.vocabulary.pieces
        logprob, top = logits.scores(row, token, self.job.request.logprobs or 0)
        return TokenLogprob(pieces[token], logprob, tuple((pieces[t], value) for t, value in top))
