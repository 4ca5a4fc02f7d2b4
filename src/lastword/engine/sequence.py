"""One choice inside the engine: its tokens, its blocks, and how logits become its next tokens.

`tokens` is the prompt and then the reply so far. The first `computed` of them have their keys and
values in the cache. Between steps at least one token is uncomputed, since the newest token has been
drawn but not yet run. A token is added only once it is certain, so nothing is ever rolled back: a
rejected draft token was only ever in a segment, and its keys and values are written over.

Say `tokens` ends in A, and the drafts are B C. The segment is A B C, with logits for each. If the
row of A draws B, then B is computed too and its row is read. If that row draws X, the sequence ends
in A B X, with X uncomputed, and the row of C is never read.
"""

from collections.abc import Iterable
from itertools import count

from lastword.core.errors import RequestError
from lastword.core.events import Cause, Ending, Failure, Logprobs, Text, TokenLogprob
from lastword.core.token_turn import TokenTurn
from lastword.engine.drafts.draft import MAX_DRAFT, Draft
from lastword.engine.drafts.lookahead import Lookahead
from lastword.engine.drafts.prompt_lookup import PromptLookup
from lastword.engine.grammar.channel_guide import guide_for
from lastword.engine.healing import Healing
from lastword.engine.job import Job
from lastword.engine.sampling import Chooser
from lastword.engine.state.blocks import BlockTable
from lastword.runners.interface import Draw, Logits, Segment

_MAX_REDRAWS = 64
_MAX_FORCED = 64
"""Tokens taken at once without logits, so that a long constant holds up no other stream."""
_IDS = count(1)


class Sequence:
    def __init__(self, job: Job, choice: int, context: int, *, speculation: bool) -> None:
        request = job.request
        prompt_number, sample_number = divmod(choice, request.generation.n)
        self.id = next(_IDS)
        self.job = job
        self.choice = choice
        self.tokens = list(job.prompts[prompt_number])
        self.computed = 0
        self.table = BlockTable(job.caller)
        self.is_running = False
        self.since_step = 0
        """When it last got or lost a slot."""
        self.last_turn = 0
        """Where a caller's sequences take turns, the lowest goes next."""

        self._generation = request.generation
        room = context - len(self.tokens)
        self._turn = TokenTurn(choice, request, job.markup, job.vocabulary, room, job.out)
        self._chooser = Chooser(job.sampling, sample_number, self.tokens)
        self._guide = guide_for(job.rules, self._turn.turn) if job.rules else None
        self._healing = self._start_healing()
        self.prompt_length = len(self.tokens)
        self._lookup = None
        if speculation and self._turn.limit > 1:
            self._lookup = PromptLookup(self.tokens, job.ngram_index(prompt_number, self.tokens))
        # A prompt is counted once in the usage, however many choices share it.
        self._reports_cached_tokens = sample_number == 0
        self._end_tokens = {*request.generation.stop_token_ids, *job.vocabulary.eos}
        self._echo = job.echoes[prompt_number] if request.generation.echo else None
        self._prompt_scores: list[TokenLogprob] | None = None
        if request.generation.echo and request.generation.logprobs is not None:
            self._prompt_scores = [TokenLogprob(job.vocabulary.pieces[self.tokens[0]], None)]

    @property
    def ended(self) -> bool:
        return self._turn.turn.ended

    @property
    def is_paused(self) -> bool:
        return not self.is_running and bool(self.table.blocks)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def tokens_written(self) -> int:
        return self._turn.count

    @property
    def tokens_left(self) -> int:
        return self._turn.limit - self._turn.count

    @property
    def is_past_prompt(self) -> bool:
        return self.computed >= self.prompt_length

    @property
    def is_scoring_prompt(self) -> bool:
        """Then every prompt token needs logits, and a cached prefix is of no use."""
        return self._prompt_scores is not None

    def set_running(self, step: int, *, running: bool) -> None:
        self.is_running, self.since_step = running, step
        self.job.running += 1 if running else -1

    def skip_to(self, position: int) -> None:
        """The cache already holds everything before a position."""
        if self._reports_cached_tokens:
            self.job.cached_tokens += max(0, min(position, self.prompt_length) - self.computed)
        self.computed = position

    def restart(self) -> None:
        """The sequence has lost its keys and values, as by preemption. All else stays as it is."""
        self.computed = 0
        self._reports_cached_tokens = False

    def own_draft(self, most: int) -> Draft:
        """What is likely to come next, as far as that can be told without a model."""
        if self._guide and self._guide.forced:
            forced = list(self._guide.forced)[:most]
            return Draft(forced, [1.0] * len(forced))
        return self._lookup.draft(min(most, MAX_DRAFT)) if self._lookup else Draft()

    def lookahead(self) -> Lookahead:
        grammar = self._guide.copy_grammar() if self._guide else None
        return Lookahead(self._chooser, self._bans(), grammar)

    def start(self) -> None:
        """Do whatever needs no logits."""
        if not self.is_scoring_prompt:
            self._begin_reply()

    def likely_draws(self, segment: Segment, first_row: int) -> Iterable[Draw]:
        """What `record` is likely to ask for: a draw for the last real token, and for each draft."""
        drawing_rows = segment.start + len(segment.tokens) - len(self.tokens) + 1
        if drawing_rows <= 0:
            return ()
        end = first_row + segment.wanted
        return self._chooser.first_draws(range(end - drawing_rows, end), self._bans())

    def record(self, segment: Segment, logits: Logits, first_row: int) -> None:
        """Take in a step's result: a token for each row, for as long as the drafts were right."""
        end = segment.start + len(segment.tokens)
        with_logits = range(end - segment.wanted, end)
        if self._prompt_scores is not None:
            self._score_prompt(self._prompt_scores, with_logits, logits, first_row)
        self.computed = min(end, len(self.tokens))
        while not self.ended and not self.uncomputed and self.computed - 1 in with_logits:
            row = first_row + with_logits.index(self.computed - 1)
            token = self._choose(logits, row)
            wants_scores = self._generation.logprobs is not None
            self._accept(token, self._score(logits, row, token) if wants_scores else None)
            self._take_forced()
            self._confirm_drafts(segment)

    def drop(self) -> None:
        self._turn.end(Ending(Cause.CANCELLED))

    def fail(self, error: RequestError) -> None:
        self._turn.end(Failure.of(error))

    def _start_healing(self) -> Healing | None:
        """Take a continued message's last tokens off the prompt, unless other tokens are forced."""
        prefixes = self.job.prefixes
        if not prefixes or (self._guide and self._guide.forced):
            return None
        if not (loose_end := prefixes.loose_end(self.tokens)):
            return None
        del self.tokens[-len(loose_end) :]
        return Healing(prefixes, loose_end)

    def _score_prompt(
        self, scores: list[TokenLogprob], positions: range, logits: Logits, first_row: int
    ) -> None:
        """The row of each position scores the token after it. After a preemption, some are known."""
        for row, position in enumerate(positions, first_row):
            if len(scores) == position + 1 < self.prompt_length:
                scores.append(self._score(logits, row, self.tokens[position + 1]))
        if positions.stop >= self.prompt_length:
            self._begin_reply()

    def _confirm_drafts(self, segment: Segment) -> None:
        """New tokens that the segment ran as drafts are already computed."""
        drafts = segment.tokens[self.computed - segment.start :]
        for drafted, real in zip(drafts, self.tokens[self.computed :], strict=False):
            if drafted != real:
                return
            self.computed += 1

    def _begin_reply(self) -> None:
        if self._prompt_scores is not None:
            self.job.out.append(Logprobs(self.choice, tuple(self._prompt_scores)))
            self._prompt_scores = None
        if self._echo:
            self.job.out.append(Text(self.choice, self._echo))
        self._turn.check_limit()
        self._take_forced()

    def _take_forced(self) -> None:
        """Forced tokens need no logits, unless their logprobs are wanted."""
        if self._guide and self._generation.logprobs is None:
            for _ in range(_MAX_FORCED):
                if self.ended or not self._guide.forced:
                    return
                self._accept(self._guide.forced[0], None)

    def _bans(self) -> set[int]:
        is_too_early = self._turn.count < self._generation.min_tokens
        return set(self._end_tokens) if is_too_early and not self._healing else set()

    def _choose(self, logits: Logits, row: int) -> int:
        """Draw freely, and again under a mask only if the guide objects.

        So wherever it does not, the reply is token for token the unconstrained one.
        """
        guide = self._guide
        if guide and guide.forced:
            return guide.forced[0]
        banned = self._bans()
        mask = self._healing.mask() if self._healing else None
        for attempt in range(_MAX_REDRAWS):
            token = logits.draw(self._chooser.draw(row, banned, attempt, mask))
            if token is None:
                break
            if not guide or guide.permits(token):
                return token
            banned.add(token)
            if attempt == 0:
                if guide.steer(token):
                    return guide.forced[0]
                mask = mask or guide.mask(token)
        if guide:
            guide.check()
        message = "no token is possible: the logits or the constraints rule out all"
        raise RequestError(message, status=422)

    def _accept(self, token: int, entry: TokenLogprob | None) -> None:
        overlap = self._healing.take(token) if self._healing else 0
        if self._healing and self._healing.is_done:
            self._healing = None
        self.tokens.append(token)
        self._chooser.note(token)
        if self._lookup:
            self._lookup.note()
        if overlap is not None:  # Otherwise healing has only put back a token of the prompt.
            self._write(token, entry, overlap)

    def _write(self, token: int, entry: TokenLogprob | None, overlap: int) -> None:
        """Put a token through the turn. On the last allowed token, any other ending comes first."""
        turn, guide = self._turn, self._guide
        reasoning_before = turn.reasoning_count
        if guide:
            guide.before(token)
            turn.turn.note_unenforced(guide.unenforced)
        turn.push(token, entry, overlap=overlap, from_grammar=bool(guide and guide.is_binding))
        self.job.completion_tokens += 1
        self.job.reasoning_tokens += turn.reasoning_count - reasoning_before
        if guide and not self.ended and guide.after(token):
            turn.end(Ending(Cause.END_OF_TURN))
        turn.check_limit()

    def _score(self, logits: Logits, row: int, token: int) -> TokenLogprob:
        pieces = self.job.vocabulary.pieces
        logprob, top = logits.scores(row, token, self._generation.logprobs or 0)
        return TokenLogprob(pieces[token], logprob, tuple((pieces[t], value) for t, value in top))
