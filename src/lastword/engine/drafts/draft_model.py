"""A small model that drafts for all of a step's sequences together.

It has KV blocks and a prefix cache of its own, and follows a sequence only while that pays. So it
can be any number of tokens behind one, and costs nothing under load. It publishes only tokens that
the sequence really has. The keys and values of rejected drafts are written over.
"""

from lastword.engine.drafts.passes import Follower, PassDrafter
from lastword.engine.state.blocks import BlockPool, BlockTable
from lastword.runners.interface import Runner, Segment


class DraftModel(PassDrafter):
    def __init__(self, runner: Runner, vocabulary_size: int, cached_tokens: int) -> None:
        """Token ids below `vocabulary_size` mean the same to both models."""
        super().__init__(lambda segments: runner.forward(segments), runner.capacity)
        self.runner = runner
        self._pool = BlockPool(runner.capacity, cached_tokens, runner.copy)
        self._vocabulary_size = vocabulary_size
        self._tables: dict[int, BlockTable] = {}

    def release(self, sequence_id: int) -> None:
        super().release(sequence_id)
        if table := self._tables.pop(sequence_id, None):
            self._pool.release(table)
            self.runner.release(sequence_id)

    def trim(self, tokens: int) -> None:
        self.runner.discard(self._pool.trim(tokens // self._pool.size))

    def close(self) -> None:
        super().close()
        self.runner.close()

    def _resume(self, follower: Follower) -> None:
        sequence = follower.sequence
        if sequence.id not in self._tables:
            self._tables[sequence.id] = BlockTable(sequence.job.caller)
        table = self._tables[sequence.id]
        self._pool.publish(table, sequence.tokens, follower.computed)
        follower.computed = max(follower.computed, self._pool.adopt(table, sequence.tokens))

    def _segment(self, follower: Follower, most: int) -> Segment | None:
        sequence, start, drafts = follower.sequence, follower.computed, 0
        if follower.draft.tokens:
            # A recurrent state can go back only within its last segment, so that holds every draft.
            if self.runner.capacity.state_blocks:
                start = follower.known
            tokens = follower.draft.tokens[start - follower.known :]
            drafts = len(tokens)
        else:
            tokens = sequence.tokens[start : start + most]
        table, end = self._tables[sequence.id], start + len(tokens)
        kept = min(start, follower.known - 1)  # Its window may go back to here.
        if len(tokens) > most or not self._pool.grow(table, end, kept):
            return None
        tokens = [token if self._is_shared(token) else 0 for token in tokens]
        return table.segment(tokens, start, 1 if end >= follower.known else 0, sequence.id, drafts)

    def _is_shared(self, token: int) -> bool:
        return token < self._vocabulary_size
