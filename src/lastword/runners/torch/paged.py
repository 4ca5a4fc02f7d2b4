"""Continuous batching: one pass of the model for all of a step's segments."""

import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lastword.runners import memory
from lastword.runners.interface import CPU_ATTENTION_PARITY, Capacity, Segment, blocks_within
from lastword.runners.torch.attention import BLOCK, Pages, Paging, Tile
from lastword.runners.torch.devices import give_back, working_on
from lastword.runners.torch.logits import DeviceLogits
from lastword.runners.torch.model import Model
from lastword.runners.torch.survey import AttentionShape


class Rows(NamedTuple):
    """Segments laid end to end."""

    tokens: list[int]
    positions: list[int]
    slots: list[int]
    """Where each row's keys and values go in a layer's cache."""
    wanted: list[int]
    """The rows that need logits."""
    tiles: list[Tile]
    tables: bytes
    """The segments' block tables, end to end, as int32."""


def lay_out(segments: Sequence[Segment], tile_size: int) -> Rows:
    tables = b"".join(segment.blocks for segment in segments)
    rows = Rows(tokens=[], positions=[], slots=[], wanted=[], tiles=[], tables=tables)
    table = 0
    for segment in segments:
        tokens, start, blocks = segment.tokens, segment.start, segment.blocks
        first, size = len(rows.tokens), len(tokens)
        positions = range(start, start + size)
        rows.tokens.extend(tokens)
        rows.positions.extend(positions)
        rows.slots.extend([blocks[at // BLOCK] * BLOCK + at % BLOCK for at in positions])
        rows.wanted.extend(range(first + size - segment.wanted, first + size))
        for at in range(0, size, tile_size):
            rows.tiles.append(Tile(first + at, min(tile_size, size - at), start + at, table))
        table += len(blocks)
    return rows


class PagedRunner:
    """Implements `Runner`. Each cache has a spare block at its end, to which padding rows write."""

    predict = None

    def __init__(
        self, model: Model, shapes: Mapping[Any, AttentionShape], kv_bytes: int, max_batch: int
    ) -> None:
        self._model, self._shapes = model, shapes
        self._host_memory: list[mmap.mmap] = []
        block_bytes = BLOCK * sum(shape.token_bytes for shape in shapes.values())
        count = blocks_within(kv_bytes, block_bytes)
        # Take no more than twice what a full batch of the longest sequences could use.
        count = min(count, 2 * max_batch * -(-model.context // BLOCK))
        on_cpu = model.device.type == "cpu"
        max_rows = 256 if on_cpu else 2048
        if model.long_rope_after:
            max_rows -= 1  # `_pad` needs a row with which to select the long encoding.
        self.capacity = Capacity(
            context=min(model.context, count * BLOCK),
            block_size=BLOCK,
            block_count=count,
            block_bytes=block_bytes,
            max_rows=max_rows,
            attention_parity=CPU_ATTENTION_PARITY if on_cpu else None,
            prefill_chunk=96 if on_cpu else 2048,
            long_rope_after=model.long_rope_after,
            reserved=not on_cpu,
        )
        self._spare_slot = count * BLOCK
        for layer, shape in shapes.items():
            keys, values = (self._cache(shape, size) for size in (shape.key_size, shape.value_size))
            layer.pages = Pages(keys, values, shape.window)

    def _cache(self, shape: AttentionShape, size: int) -> torch.Tensor:
        """One layer's keys or values. On the host, they lie in memory that can be given back."""
        slots, device = self._spare_slot + BLOCK, self._model.device
        if device.type != "cpu":
            return torch.empty(slots, shape.kv_heads, size, dtype=shape.dtype, device=device)
        reserved = memory.reserve(slots * shape.kv_heads * size * shape.dtype.itemsize)
        self._host_memory.append(reserved)
        return torch.frombuffer(reserved, dtype=shape.dtype).view(slots, shape.kv_heads, size)

    def forward(self, segments: Sequence[Segment]) -> DeviceLogits:
        with working_on(self._model.device):
            if not any(segment.variant.long_rope for segment in segments):
                return DeviceLogits(self._run(segments))
            # The model picks its position encoding by a pass's highest position, so short and long
            # sequences need separate passes. Their logits are then put back in the segments' order.
            parts = {}
            for long_rope in {segment.variant.long_rope for segment in segments}:
                group = [segment for segment in segments if segment.variant.long_rope == long_rope]
                logits = self._run(group).clone()  # The next pass may use the same memory.
                parts[long_rope] = iter(logits.split([segment.wanted for segment in group]))
            return DeviceLogits(
                torch.cat([next(parts[segment.variant.long_rope]) for segment in segments])
            )

    def _run(self, segments: Sequence[Segment]) -> torch.Tensor:
        rows = lay_out(segments, self.capacity.max_rows)
        if segments[0].variant.long_rope:
            self._pad(rows, len(rows.tokens) + 1, long_rope=True)
        blocks = np.frombuffer(rows.tables, np.int32)
        lists = rows.tokens, rows.positions, rows.slots, rows.wanted, blocks
        tokens, positions, slots, wanted, tables = (
            torch.tensor(each, dtype=torch.long, device=self._model.device) for each in lists
        )
        paging = Paging(slots, tables, rows.tiles)
        logits, _ = self._model.run(tokens, positions, wanted, use_cache=False, paging=paging)
        return logits

    def _pad(self, rows: Rows, size: int, *, long_rope: bool) -> None:
        """Add rows up to `size`. With `long_rope`, their position selects the long encoding."""
        position = (self._model.long_rope_after or 0) if long_rope else 0
        lacking = size - len(rows.tokens)
        rows.tokens.extend([0] * lacking)
        rows.positions.extend([position] * lacking)
        rows.slots.extend([self._spare_slot] * lacking)

    def release(self, sequence_id: int) -> None:
        """The blocks hold all of a sequence's state, so there is nothing else to free."""

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """It has no state blocks."""

    def discard(self, blocks: Sequence[int]) -> None:
        for each in self._host_memory:
            memory.discard(each, len(each) // (self.capacity.block_count + 1), blocks)

    def close(self) -> None:
        for layer in self._shapes:
            layer.pages = None
        device = self._model.device
        del self._model, self._shapes, self._host_memory
        give_back(device)
