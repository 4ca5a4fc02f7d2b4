"""Logits that stay on their device. Only token ids and a few scores cross to the host.

Each read from the device makes the host wait, so a step's likely draws are made together and read
back at once. A prefetched token is used only if the draw that is later asked for equals its own.

A token's *weight* is its probability relative to the best token's. top_k, top_p and min_p each come
down to a floor on the weight, so sampling needs no sort of the whole row.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastword.runners.interface import LOWEST_LOGPROB, Adjustment, Draw, Sampler, Scores
from lastword.runners.torch.devices import working_on

_CANDIDATES = 256
"""Nearly every nucleus is within this many tokens, and then a row need not be sorted."""
_STRETCH = 512
_RULED_OUT = -1
"""In place of a token: every one is ruled out."""
_TOO_WIDE = -2
"""In place of a token: the filters keep more tokens than were ranked."""


class DeviceLogits:
    """Implements `Logits`."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self._prefetched: dict[int, tuple[Draw, int]] = {}
        """By row: a draw, and its token."""
        self._tops: dict[int, tuple[list[list[float]], list[list[int]]]] = {}
        """By how many were asked for: every row's best log probabilities, and their tokens."""

    def prefetch_draws(self, draws: Iterable[Draw]) -> None:
        with working_on(self.rows.device):
            if listed := list(draws):
                drawn = zip(listed, self._select(listed, _CANDIDATES), strict=True)
                self._prefetched = {draw.row: (draw, token) for draw, token in drawn}
            elif self.rows.is_cuda:
                torch.cuda.current_stream().synchronize()

    def draw(self, draw: Draw) -> int | None:
        prefetched, token = self._prefetched.get(draw.row, (None, _RULED_OUT))
        if prefetched != draw:
            (token,) = self._select([draw], _CANDIDATES)
        if token == _TOO_WIDE:
            (token,) = self._select([draw], self.rows.shape[1])
        return None if token == _RULED_OUT else token

    def scores(self, row: int, token: int, top: int) -> Scores:
        if top not in self._tops:
            values, ids = self._logprobs.topk(min(top, self.rows.shape[1]))
            self._tops[top] = values.tolist(), ids.tolist()
        logprobs, tokens = self._tops[top]
        best = zip(tokens[row], logprobs[row], strict=True)
        ranked = sorted(best, key=lambda pair: (-pair[1], pair[0]))
        return Scores(self._logprobs[row, token].item(), ranked)

    @cached_property
    def _logprobs(self) -> Tensor:
        logprobs = self.rows.log_softmax(-1, dtype=torch.float32)
        return logprobs.nan_to_num_(LOWEST_LOGPROB).clamp_(LOWEST_LOGPROB, 0)

    def _select(self, draws: Sequence[Draw], width: int) -> list[int]:
        """A token for each draw, ranking `width` tokens of its row. The rows must be in order."""
        indexes = [draw.row for draw in draws]
        rows = self.rows[indexes[0] : indexes[-1] + 1]
        consecutive = len(rows) == len(draws)
        if not consecutive:
            rows = self.rows[_to_device(indexes, np.int64, rows)]
        if any(draw.adjustment or draw.mask for draw in draws):
            rows = _adjusted(rows, draws)
        peaks, tokens = rows.max(-1)
        if not all(_is_greedy(draw.sampler) for draw in draws):
            tokens = _sample(rows.float() - peaks[:, None], tokens, draws, width)
        return list(tokens.where(peaks > -torch.inf, _RULED_OUT).tolist())


def _to_device(values: Any, dtype: type[np.generic], beside: Tensor) -> Tensor:
    """Copy values to a tensor's device, without waiting for the work that it has in hand."""
    return torch.from_numpy(np.array(values, dtype)).to(beside.device, non_blocking=beside.is_cuda)


def _is_greedy(sampler: Sampler) -> bool:
    return sampler.temperature == 0 or sampler.top_k == 1 or sampler.top_p == 0


def _adjusted(rows: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A float32 copy of the rows, with each draw's penalty, biases and mask applied."""
    rows = rows.to(torch.float32, copy=True)
    flat, size = rows.view(-1), rows.shape[1]
    adjustments = {i * size: draw.adjustment for i, draw in enumerate(draws) if draw.adjustment}
    _penalize(flat, adjustments)
    _add_biases(flat, adjustments)
    for row, draw in zip(rows, draws, strict=True):
        if draw.mask:
            _restrict(row, draw.mask)
    return rows


def _penalize(flat: Tensor, adjustments: Mapping[int, Adjustment]) -> None:
    """All rows at once. `adjustments` is keyed by where each row starts in `flat`."""
    places, penalties = [], []
    for start, adjustment in adjustments.items():
        if adjustment.repeated:
            places.append(np.asarray(adjustment.repeated, np.int64) + start)
            penalties.append(np.full(len(adjustment.repeated), adjustment.penalty))
    if places:
        index = _to_device(np.concatenate(places), np.int64, flat)
        seen, penalty = flat[index], _to_device(np.concatenate(penalties), np.float32, flat)
        flat[index] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _add_biases(flat: Tensor, adjustments: Mapping[int, Adjustment]) -> None:
    biases = {
        start + token: bias
        for start, adjustment in adjustments.items()
        for token, bias in adjustment.added.items()
    }
    if biases:
        index = _to_device(list(biases), np.int64, flat)
        flat[index] += _to_device(list(biases.values()), np.float32, flat)


def _restrict(row: Tensor, mask: bytes) -> None:
    size = len(row)
    padded = mask.ljust(-(-size // 8), b"\0")
    packed = _to_device(np.frombuffer(padded, np.uint8), np.uint8, row)
    bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=row.device) & 1
    row.masked_fill_(bits.flatten()[:size] == 0, -torch.inf)


def _uniform(key: int) -> float:
    """A number in [0, 1) that depends on the key alone."""
    return int.from_bytes(hashlib.blake2b(key.to_bytes(8), digest_size=3).digest()) / 2**24


def _sample(below_peak: Tensor, best: Tensor, draws: Sequence[Draw], width: int) -> Tensor:
    """A token for each row of logits, from which the row's highest has been subtracted.

    `width` tokens are ranked to find the floors. A greedy draw goes through the same arithmetic
    with default settings, and then takes its row's `best`.
    """
    size = below_peak.shape[1]
    samplers = [Sampler() if _is_greedy(draw.sampler) else draw.sampler for draw in draws]
    settings = [
        (
            min(1 / sampler.temperature, 1e30),
            sampler.top_k if sampler.top_k < size else 0,
            sampler.top_p,
            max(sampler.min_p, 1e-30),
            _uniform(draw.key),
            _is_greedy(draw.sampler),
        )
        for sampler, draw in zip(samplers, draws, strict=True)
    ]
    # The settings cross in one copy, and each becomes a column with an entry for each row.
    columns = _to_device(settings, np.float32, below_peak).T[:, :, None]
    inverse_temperature, top_k, top_p, floor, uniform, greedy = columns
    weights = (below_peak * inverse_temperature).exp_()
    ranked_enough = None
    if any(sampler.top_k or sampler.top_p < 1 for sampler in samplers):
        width = min(width, size)
        ranked = weights.topk(width).values
        # Multiplying by a condition zeroes the floor in the rows that do not use that filter.
        top_k_floor = ranked.gather(1, (top_k.long() - 1).clamp(0, width - 1)) * (top_k > 0)
        nucleus = top_p * weights.where(weights >= top_k_floor, 0).sum(-1, keepdim=True)
        # A token is in the nucleus if the likelier ones fall short of top_p.
        last = (ranked.cumsum(-1) < nucleus).sum(-1, keepdim=True)
        top_p_floor = ranked.gather(1, last.clamp(max=width - 1)) * (top_p < 1)
        floor = floor.maximum(top_k_floor).maximum(top_p_floor)
        if width < size:
            ranked_enough = (top_k <= width) & ((top_k > 0) | (top_p >= 1) | (last < width))
    tokens, weight = _find(weights.where(weights >= floor, 0), uniform)
    # Rounding can carry the search on to a token with no weight. The best one then stands in.
    tokens = tokens.where((weight > 0) & (greedy == 0), best[:, None])
    if ranked_enough is not None:
        tokens = tokens.where(ranked_enough, _TOO_WIDE)
    return tokens[:, 0]


def _find(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The token at which the running sum passes a share of the whole, and its weight.

    It finds the stretch first, since one running sum over a whole row is slow on a GPU.
    """
    padded = torch.nn.functional.pad(weights, (0, -weights.shape[1] % _STRETCH))
    stretches = padded.unflatten(1, (-1, _STRETCH))
    sums = stretches.sum(-1)
    running = sums.cumsum(-1)
    target = uniform * running[:, -1:]
    stretch = (running[:, :-1] <= target).sum(-1, keepdim=True)
    within = stretches.take_along_dim(stretch[:, :, None], 1)[:, 0]
    left = (target - (running - sums).gather(1, stretch)).clamp(min=0)
    offset = (within.cumsum(-1)[:, :-1] <= left).sum(-1, keepdim=True)
    return stretch * _STRETCH + offset, within.gather(1, offset)
