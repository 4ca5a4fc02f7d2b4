"""A model whose state does not fit blocks: each sequence has the model's own cache, and runs alone."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.generation.utils import ALL_CACHE_NAMES

from lastword.core.errors import ModelError
from lastword.runners.interface import CPU_ATTENTION_PARITY, Capacity, Segment, blocks_within
from lastword.runners.torch.attention import BLOCK
from lastword.runners.torch.devices import give_back, working_on
from lastword.runners.torch.logits import DeviceLogits
from lastword.runners.torch.model import Model

_MAX_ROWS = 256


class StatefulRunner:
    """Implements `Runner`. Blocks hold nothing here, but they still ration the KV budget."""

    predict = None

    def __init__(self, model: Model, kv_bytes: int, *, resumes: bool) -> None:
        """`resumes` says that the model can add several tokens at once to a cache in use."""
        self._model, self._resumes = model, resumes
        self._states: dict[int, dict[str, Any]] = {}
        block_bytes = BLOCK * self._token_bytes()
        count = blocks_within(kv_bytes, block_bytes)
        on_cpu = model.device.type == "cpu"
        self.capacity = Capacity(
            context=min(model.long_rope_after or model.context, count * BLOCK),
            block_size=BLOCK,
            block_count=count,
            block_bytes=block_bytes,
            max_rows=_MAX_ROWS,
            attention_parity=CPU_ATTENTION_PARITY if on_cpu else None,
            reserved=not on_cpu,
            paged=False,
        )

    def forward(self, segments: Sequence[Segment]) -> DeviceLogits:
        with working_on(self._model.device):
            return DeviceLogits(torch.cat([self._run(segment) for segment in segments]))

    def _run(self, segment: Segment) -> torch.Tensor:
        if not segment.start:
            self._states[segment.sequence_id] = {}
        state = self._states[segment.sequence_id]
        size = len(segment.tokens)
        all_at_once = self._resumes or not segment.start
        stride = size if all_at_once else 1
        parts = []
        for at in range(0, size, stride):
            tokens = segment.tokens[at : at + stride]
            skipped = min(max(size - segment.wanted - at, 0), stride)
            parts.append(self._feed(state, tokens, segment.start + at, skipped))
        return torch.cat(parts)

    def _feed(
        self, state: dict[str, Any], tokens: Sequence[int], start: int, skipped: int
    ) -> torch.Tensor:
        """Extend the cache in `state`, and return the logits of all but the first `skipped` rows."""
        device = self._model.device
        rows = torch.arange(len(tokens), device=device)
        logits, output = self._model.run(
            torch.tensor(tokens, device=device),
            rows + start,
            rows[skipped:],
            use_cache=True,
            **state,
        )
        state.update({name: output[name] for name in ALL_CACHE_NAMES if name in output})
        if not state:
            raise ModelError("the model returns no cache")
        return logits

    def _token_bytes(self) -> int:
        """The size of one token's keys and values, found by running one; or 1 if there are none."""
        state: dict[str, Any] = {}
        self._feed(state, [0], 0, 0)
        layers = [layer for cache in state.values() for layer in getattr(cache, "layers", ())]
        held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return int(sum(each.nbytes for each in held if each is not None)) or 1

    def release(self, sequence_id: int) -> None:
        self._states.pop(sequence_id, None)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """It has no state blocks."""

    def discard(self, blocks: Sequence[int]) -> None:
        """A sequence's cache went when it was released."""

    def close(self) -> None:
        self._states.clear()
        device = self._model.device
        del self._model
        give_back(device)
