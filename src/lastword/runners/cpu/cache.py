"""Where each layer's state lies in the cache's blocks.

All blocks have one size, so one pool and one budget cover three kinds of state:

- A *KV block* has the keys and values of `BLOCK` positions, for all layers that see every position.
  That sets the size. If every layer slides, the first is kept whole here.
- Sliding layers fill `window_blocks` more for each `BLOCK` positions, which go once they are behind
  the window.
- Recurrent layers fill `state_blocks` for each sequence, whatever its length.

A *place* is an offset into a kind's blocks, as if they lay end to end. Nothing straddles two blocks.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lastword.runners.cpu.layout import LINE


class KvState(NamedTuple):
    block_bytes: int
    window: int


class RecurrentState(NamedTuple):
    pieces: tuple[int, ...]
    """The bytes of each part that one task works on."""


State: TypeAlias = KvState | RecurrentState


class CacheLayout:
    def __init__(self, states: Mapping[int, State]) -> None:
        """`states` is by layer, and leaves out those that keep none."""
        self.last_layer = max(states, default=None)
        kv = {layer: state for layer, state in states.items() if isinstance(state, KvState)}
        whole = [layer for layer in kv if not kv[layer].window] or list(kv)[:1]
        self.sliding = [layer for layer in kv if layer not in whole]
        self.window = max((kv[layer].window for layer in self.sliding), default=0)
        pieces = {
            layer: state.pieces if isinstance(state, RecurrentState) else (state.block_bytes,)
            for layer, state in states.items()
        }
        largest = max((max(sizes) for sizes in pieces.values()), default=LINE)
        self.block_bytes = max(sum(kv[layer].block_bytes for layer in whole), largest)
        self.places: dict[int, list[int]] = {}
        self._place(whole, pieces)
        self.window_blocks = self._place(self.sliding, pieces)
        self.state_blocks = self._place([layer for layer in states if layer not in kv], pieces)

    def _place(self, layers: Sequence[int], pieces: Mapping[int, tuple[int, ...]]) -> int:
        """Lay the layers' pieces one after another, and return how many blocks that takes."""
        end = 0
        for layer in layers:
            self.places[layer] = []
            for size in pieces[layer]:
                left = -end % self.block_bytes
                start = end if size <= left else end + left
                self.places[layer].append(start)
                end = start + size
        return -(-end // self.block_bytes)
