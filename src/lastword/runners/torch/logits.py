"""Logits that stay on their device. Only token ids and a few scores cross to the host."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastword.runners.interface import LOWEST_LOGPROB, Draw, Sampler, Scores
from lastword.runners.torch.devices import working_on

_LIKELY = 256
"""Nearly every nucleus is within this many tokens, and then a row need not be sorted."""
_STRETCH = 512
_RULED_OUT, _TOO_WIDE = -1, -2


class DeviceLogits:
    """Implements `Logits`."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self._prefetch_drawsn: dict[int, tuple[Draw, int]] = {}
        self._tops: dict[int, tuple[list[list[float]], list[list[int]]]] = {}

    def prefetch_draws(self, draws: Iterable[Draw]) -> None:
        with working_on(self.rows.device):
            if listed := list(draws):
                tokens = self._select(listed, _LIKELY)
                self._prefetch_drawsn = {
                    pair[0].row: pair for pair in zip(listed, tokens, strict=True)
                }
            elif self.rows.is_cuda:
                torch.cuda.current_stream().synchronize()

    def draw(self, draw: Draw) -> int | None:
        prefetch_drawsn, token = self._prefetch_drawsn.get(draw.row, (None, _RULED_OUT))
        if prefetch_drawsn != draw:
            (token,) = self._select([draw], _LIKELY)
        if token == _TOO_WIDE:
            (token,) = self._select([draw], self.rows.shape[1])
        return None if token == _RULED_OUT else token

    def scores(self, row: int, token: int, top: int) -> Scores:
        if top not in self._tops:
            values, ids = self._logprobs.topk(min(top, self.rows.shape[1]))
            self._tops[top] = values.tolist(), ids.tolist()
        best = zip(self._tops[top][1][row], self._tops[top][0][row], strict=True)
        return Scores(self._logprobs[row, token].item(), sorted(best, key=lambda p: (-p[1], p[0])))

    @cached_property
    def _logprobs(self) -> Tensor:
        logprobs = self.rows.log_softmax(-1, dtype=torch.float32)
        return logprobs.nan_to_num_(LOWEST_LOGPROB).clamp_(LOWEST_LOGPROB, 0)

    def _select(self, draws: Sequence[Draw], width: int) -> list[int]:
        indexes = [draw.row for draw in draws]
        rows = self.rows[indexes[0] : indexes[-1] + 1]
        if len(rows) != len(draws):
            rows = self.rows[_sent(indexes, np.int64, rows)]
        if any(draw.adjustment or draw.mask for draw in draws):
            rows = _adjusted(rows, draws)
        peaks, tokens = rows.max(-1)
        if not all(_is_greedy(draw.sampler) for draw in draws):
            tokens = _sample(rows.float() - peaks[:, None], tokens, draws, width)
        return list(tokens.where(peaks > -torch.inf, _RULED_OUT).tolist())


def _sent(values: Any, dtype: type[np.generic], beside: Tensor) -> Tensor:
    """Without waiting for the work that the device has in hand."""
    return torch.from_numpy(np.array(values, dtype)).to(beside.device, non_blocking=beside.is_cuda)


def _is_greedy(sampler: Sampler) -> bool:
    return sampler.temperature == 0 or sampler.top_k == 1 or sampler.top_p == 0


def _adjusted(rows: Tensor, draws: Sequence[Draw]) -> Tensor:
    rows = rows.to(torch.float32, copy=True)
    flat, size = rows.view(-1), rows.shape[1]
    changes = [(i * size, draw.adjustment) for i, draw in enumerate(draws) if draw.adjustment]
    if repeats := [
        (np.asarray(c.repeated, np.int64) + at, c.penalty) for at, c in changes if c.repeated
    ]:
        places = _sent(np.concatenate([tokens for tokens, _ in repeats]), np.int64, rows)
        each = [np.full(len(tokens), penalty) for tokens, penalty in repeats]
        seen, penalties = flat[places], _sent(np.concatenate(each), np.float32, rows)
        flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties)
    if added := {at + token: bias for at, c in changes for token, bias in c.added.items()}:
        flat[_sent(list(added), np.int64, rows)] += _sent(list(added.values()), np.float32, rows)
    for row, draw in zip(rows, draws, strict=True):
        if draw.mask:
            mask = _sent(
                np.frombuffer(draw.mask.ljust(-(-size // 8), b"\0"), np.uint8), np.uint8, rows
            )
            bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=rows.device) & 1
            row.masked_fill_(bits.flatten()[:size] == 0, -torch.inf)
    return rows


def _uniform(key: int) -> float:
    return int.from_bytes(hashlib.blake2b(key.to_bytes(8), digest_size=3).digest()) / 2**24


def _sample(below_peak: Tensor, best: Tensor, draws: Sequence[Draw], width: int) -> Tensor:
    """Each filter is a floor on a token's weight. `width` tokens are ranked to find the floors."""
    size = below_peak.shape[1]
    samplers = [Sampler() if _is_greedy(draw.sampler) else draw.sampler for draw in draws]
    settings = [
        (
            min(1 / sampler.temperature, 1e30),
            sampler.top_k * (sampler.top_k < size),
            sampler.top_p,
            max(sampler.min_p, 1e-30),
            _uniform(draw.key),
            _is_greedy(draw.sampler),
        )
        for sampler, draw in zip(samplers, draws, strict=True)
    ]
    sent = _sent(settings, np.float32, below_peak)
    sharpness, top_k, top_p, floor, uniform, greedy = sent.T[:, :, None]
    weights = (below_peak * sharpness).exp_()
    known = None
    if any(sampler.top_k or sampler.top_p < 1 for sampler in samplers):
        ranked = weights.topk(width := min(width, size)).values
        kth = ranked.gather(1, (top_k.long() - 1).clamp(0, width - 1)) * (top_k > 0)
        nucleus = top_p * weights.where(weights >= kth, 0).sum(-1, keepdim=True)
        # A token is in the nucleus if the likelier ones fall short of top_p.
        last = (ranked.cumsum(-1) < nucleus).sum(-1, keepdim=True)
        edge = ranked.gather(1, last.clamp(max=width - 1)) * (top_p < 1)
        floor = floor.maximum(kth).maximum(edge)
        if width < size:
            known = (top_k <= width) & ((top_k > 0) | (top_p >= 1) | (last < width))
    tokens, weight = _find(weights.where(weights >= floor, 0), uniform)
    tokens = tokens.where((weight > 0) & (greedy == 0), best[:, None])  # Rounding can overshoot.
    return (tokens if known is None else tokens.where(known, _TOO_WIDE))[:, 0]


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
