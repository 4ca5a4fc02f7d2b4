"""The sampling rules, on the host's kernels and on each of torch's devices."""

import numpy as np
import pytest
import torch

from lastword.runners.cpu import instructions
from lastword.runners.cpu.logits import HostLogits
from lastword.runners.cpu.native import kernels_for
from lastword.runners.interface import Adjustment, Draw, Sampler
from lastword.runners.torch.logits import DeviceLogits
from tests.support.tiny import DEVICES

VALUES = np.random.default_rng(1).normal(0, 2.5, 1001).astype(np.float32)
SAMPLERS = [
    Sampler(),
    Sampler(0),
    Sampler(0.5),
    Sampler(top_k=7),
    Sampler(top_k=700),
    Sampler(top_p=0.5),
    Sampler(9, top_p=0.8),
    Sampler(min_p=0.1),
    Sampler(1.5, top_k=40, top_p=0.7, min_p=0.05),
    Sampler(1e-30),
]


@pytest.fixture(params=["kernels", *DEVICES])
def logits_of(request):
    def make(values, count=1):
        rows = np.full((count, 1024), -np.inf, np.float32)
        rows[:, : len(values)] = values
        if request.param == "kernels":
            return HostLogits(kernels_for(instructions.choose()), rows)
        return DeviceLogits(torch.tensor(rows[:, : len(values)], device=request.param))

    return make


def softmax(values):
    return torch.tensor(values, dtype=torch.float64).softmax(0).numpy()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_draws_follow_the_filtered_distribution(logits_of, sampler):
    order = np.argsort(-VALUES)
    chances = softmax(VALUES[order].astype(float) / (sampler.temperature or 1e-30))
    chances[sampler.top_k or len(VALUES) :] = 0
    chances[chances.cumsum() - chances >= sampler.top_p * chances.sum()] = 0
    chances[chances < sampler.min_p * chances[0]] = 0
    chances /= chances.sum()
    draws = [Draw(row, sampler, row * 7919) for row in range(8000)]
    logits = logits_of(VALUES, len(draws))
    logits.prefetch_draws(draws)
    counts = np.bincount(list(map(logits.draw, draws)), minlength=1001)
    assert not counts[order][chances == 0].any()
    assert np.abs(counts[order].cumsum() / len(draws) - chances.cumsum()).max() < 0.022


def test_a_draw_is_the_same_alone_and_among_others(logits_of):
    changes = [None, Adjustment(range(500), 3, {}), Adjustment([], 1, {9: 12, 10: -np.inf})]
    draws = [Draw(2 * n, SAMPLERS[n % len(SAMPLERS)], n, changes[n % 3]) for n in range(90)]
    together, alone = (logits_of(VALUES, 180) for _ in range(2))
    together.prefetch_draws(draws)
    draws += [draw._replace(key=draw.key + 1) for draw in draws]
    assert list(map(together.draw, draws)) == list(map(alone.draw, draws))


def test_scores_are_the_log_softmax(logits_of):
    logprob, top = logits_of(VALUES).scores(0, 5, 20)
    assert logprob == pytest.approx(np.log(softmax(VALUES))[5], abs=1e-4)
    assert [token for token, _ in top] == np.argsort(-VALUES)[:20].tolist()


def test_adjustments_and_masks_steer_a_draw_and_leave_the_row_alone(logits_of):
    draw, greedy = logits_of([4, 3, -1, -1.5]).draw, Sampler(0)
    assert draw(Draw(0, greedy, 0, Adjustment([0], 2, {}))) == 1
    assert draw(Draw(0, greedy, 0, Adjustment([], 1, {3: 6}))) == 3
    assert draw(Draw(0, greedy, 0, Adjustment([2], 2, {}), mask=b"\x0c")) == 3
    assert draw(Draw(0, greedy, mask=b"\x00")) is draw(Draw(0, Sampler(), mask=b"\x00")) is None
    assert draw(Draw(0, greedy)) == 0
    assert logits_of([np.nan] * 4).draw(Draw(0, Sampler(top_p=0.5))) is None
