"""A model's own multi-token prediction head, as a source of drafts.

The head's state is in each sequence's own blocks, and the model's steps keep it up to date. So it is
never behind, and there is nothing to catch up with, to cache or to release.
"""

from lastword.engine.drafts.passes import Follower, PassDrafter
from lastword.engine.state.blocks import BlockPool
from lastword.runners.interface import Capacity, Predict, Segment


class PredictionHead(PassDrafter):
    def __init__(self, predict: Predict, capacity: Capacity, pool: BlockPool) -> None:
        super().__init__(predict, capacity)
        self._pool = pool

    def _resume(self, follower: Follower) -> None:
        follower.computed = follower.known - 1

    def _segment(self, follower: Follower, most: int) -> Segment | None:
        """A pass takes one token, since each needs the hidden row of the one before."""
        sequence, start = follower.sequence, follower.computed
        if follower.behind > 1 or not self._pool.grow(sequence.table, start + 1, sequence.computed):
            return None
        last_token = follower.draft.tokens[-1:] or sequence.tokens[-1:]
        return sequence.table.segment(last_token, start, 1, sequence.id)
