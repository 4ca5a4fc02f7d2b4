"""The draft tokens of one step, for all its decoding sequences together.

A draft token only adds a row. The token at each position is still drawn from that position's own
logits with its own key, so nothing here can change a reply, however wrong it is.
"""

from lastword import logs
from lastword.engine.drafts.draft import Room
from lastword.engine.drafts.passes import PassDrafter
from lastword.engine.drafts.step_time import StepTime
from lastword.engine.sequence import Sequence


class Drafter:
    def __init__(self, model: PassDrafter | None = None) -> None:
        self._model = model
        self._failed: set[int] = set()
        """Sequences that the draft model failed on, and is not asked about again."""
        self.step_time = StepTime()
        """Of the model that is drafted for. The engine records each step in it."""

    def propose(self, limits: dict[Sequence, int], rows: int, spare_rows: int) -> list[list[int]]:
        """For each sequence, at most its limit. The step has `rows` without them."""
        drafts = {sequence: sequence.own_draft(limit) for sequence, limit in limits.items()}
        room, spent = Room(rows, spare_rows, self.step_time), 0.0
        if self._model:
            limits = {s: 0 if s.id in self._failed else limit for s, limit in limits.items()}
            try:
                spent = self._model.improve(drafts, limits, room)
            except Exception:
                logs.exception("the draft model failed")
                self._failed.update(sequence.id for sequence in limits)
                self._model.forget()
        chances = [draft.chances for draft in drafts.values()]
        if not any(chances):
            return [[] for _ in drafts]
        counts = room.size(chances, spent).counts
        return [draft.tokens[:count] for draft, count in zip(drafts.values(), counts, strict=True)]

    def release(self, sequence_id: int) -> None:
        self._failed.discard(sequence_id)
        if self._model:
            self._model.release(sequence_id)

    def trim(self, tokens: int) -> None:
        """The engine has given memory back, and keeps enough for this many tokens."""
        if self._model:
            self._model.trim(tokens)

    def close(self) -> None:
        if self._model:
            self._model.close()
