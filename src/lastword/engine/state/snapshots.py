"""Where a sequence's recurrent state is copied for the prefix cache.

A state cannot be cut back to a shorter prefix as keys and values can, so a later request resumes
only where a snapshot was made. These last, and a prefill chunk ends at each:

- near the end of the prompt, for the next turn, a retry, and the request's other choices;
- where the prompt parts from a cached one, as after a system prompt that many requests share;
- at regular steps, for the first prompt that parts from a long one.

In a reply, there is also one at the latest block's edge, which the next replaces. It serves a next
turn that repeats the reply, and the sequence itself after a preemption.
"""

from lastword.engine.sequence import Sequence
from lastword.engine.state.blocks import BlockPool
from lastword.runners.interface import Segment

_INTERVAL = 2048
_PROMPT_TAIL = 8
"""Tokens at a prompt's end that the next turn may not repeat, such as an opened thinking block."""


def next_snapshot(sequence: Sequence, position: int, block_size: int) -> int:
    """The first position after this one that gets a lasting snapshot."""
    near_end = (sequence.prompt_length - _PROMPT_TAIL) // block_size * block_size
    regular = position // _INTERVAL * _INTERVAL + _INTERVAL
    return min(each for each in (near_end, sequence.table.branch, regular) if each > position)


def take_snapshot(pool: BlockPool, sequence: Sequence, segment: Segment) -> None:
    """Call this once a segment is recorded. Its state can resume at any draft that was accepted."""
    edge = sequence.computed // pool.size * pool.size
    if edge < segment.start + len(segment.tokens) - segment.drafts:
        return
    lasting = next_snapshot(sequence, edge - 1, pool.size) == edge
    if lasting or edge > sequence.prompt_length:
        pool.publish(sequence.table, sequence.tokens, edge)
        pool.snapshot(sequence.table, edge, lasting=lasting)
