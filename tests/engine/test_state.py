"""Recurrent state and sliding windows, through the real engine and tiny random models."""

import random
from functools import cache
from itertools import count

import pytest

from lastword import Generator
from lastword.engine.drafts.acceptance import Acceptance
from lastword.engine.drafts.draft import Draft
from lastword.engine.drafts.lookahead import Lookahead
from lastword.engine.sequence import Sequence
from tests.conftest import load_model
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.scripted import make_tokenizer

pytestmark = pytest.mark.usefixtures("own_cache")
RECURRENT = ["qwen 3.5 MoE", "granite 4 H MoE", "nemotron 3", "lfm 2 MoE", "lfm 3"]
SLIDING = ["gemma 4 E2B", "gpt-oss", "mistral"]
OPTIONS = {"temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": 0}
SHARED = tiny.TOKENS[:130]
PROMPTS = [SHARED + tiny.TOKENS[130 + 40 * n : 133 + 55 * n] for n in range(3)] + [SHARED[:5]]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def source(family):
        folder, (model_type, config) = tmp_path_factory.mktemp("model"), FAMILIES[family]
        make_tokenizer([f"w{n}" for n in range(38)])._inner.save(str(folder / "tokenizer.json"))
        return tiny.save_tiny(folder, model_type, **config)

    return source


@pytest.fixture
def start(source, stack):
    """A generator, whose `segments` are all that its runner has been given."""

    def start(family, **settings):
        model = load_model(source(family), runner="cpu", threads=1, **settings)
        generator = stack.enter_context(Generator(model))
        generator.engine, generator.segments = model.engine, []
        forward = model.engine.runner.forward
        model.engine.runner.forward = lambda step: generator.segments.extend(step) or forward(step)
        return generator

    return start


def rows_of(generator):
    rows = sum(len(segment.tokens) - segment.drafts for segment in generator.segments)
    generator.segments.clear()
    return rows


@pytest.mark.parametrize("family", RECURRENT + SLIDING)
def test_no_batch_cache_hit_draft_or_preemption_changes_a_bit(
    start, family, free_drafts, monkeypatch
):
    plain = start(family, speculation=False, prefix_cache_tokens=0)
    expected = []
    for prompt in PROMPTS:
        plain.engine.scheduler.pool.forget()
        expected.append(plain.generate(prompt, max_tokens=70, **OPTIONS))
    replies = {tuple(p): each.token_ids for p, each in zip(PROMPTS, expected, strict=True)}
    chance = random.Random(0)

    def mostly_right(sequence, most):
        reply = replies[tuple(sequence.tokens[: sequence.prompt_length])]
        coming = reply[len(sequence.tokens) - sequence.prompt_length :][:most]
        tokens = [token if chance.random() < 0.8 else 7 for token in coming[:12]]
        return Draft(tokens, [1.0] * len(tokens))

    monkeypatch.setattr(Sequence, "own_draft", mostly_right)
    restart, restarted = Sequence.restart, []
    monkeypatch.setattr(Sequence, "restart", lambda self: restarted.append(self) or restart(self))
    busy = start(family)
    pool = busy.engine.scheduler.pool
    busy.engine._budget = None  # Or it would put the limit back.
    forward, steps = busy.engine.runner.forward, count()

    def squeezed_now_and_then(step):
        pool.limit = pool.in_use * 2 // 3 if next(steps) % 5 == 4 else pool.total
        return forward(step)

    for _ in range(2):
        results = busy.generate_many(PROMPTS, max_tokens=70, **OPTIONS)
        assert [each.logprobs for each in results] == [each.logprobs for each in expected]
        assert pool.in_use == 0 and not any(pool.held.values())
        busy.engine.runner.forward = squeezed_now_and_then
    assert restarted and any(segment.drafts for segment in busy.segments)
    assert results[0].usage.cached_tokens


@pytest.mark.parametrize("family", ["qwen 3.5", "lfm 3", "gemma 4 E2B"])
@pytest.mark.parametrize("keeps_replies", [True, False])
def test_each_turn_computes_little_more_than_its_new_tokens(start, family, keeps_replies):
    generator, prompt = start(family, speculation=False), tiny.TOKENS[:100]
    cold = start(family, speculation=False)
    for turn in range(6):
        result = generator.generate(prompt, max_tokens=35, **OPTIONS)
        assert rows_of(generator) - 34 <= (100 if turn == 0 else 25 + 40)
        before = prompt + result.token_ids if keeps_replies else prompt[:-4]
        last, prompt = prompt, before + tiny.TOKENS[100 + 25 * turn : 125 + 25 * turn]
    assert result.logprobs == cold.generate(last, max_tokens=35, **OPTIONS).logprobs


def test_a_shared_system_prompt_is_computed_twice_at_most(start):
    generator = start("qwen 3.5")
    tails = [[token] * 90 for token in (5, 6, 7, 8)]
    results = [generator.generate(SHARED + tail, max_tokens=1) for tail in tails]
    assert [each.usage.cached_tokens for each in results] == [0, 0, 128, 128]


def test_choices_share_one_prefill(start):
    generator = start("qwen 3.5")
    generator.generate(tiny.TOKENS, n=8, max_tokens=1)
    assert rows_of(generator) < 2 * 300 + 8 * 12


def test_forced_tokens_reach_the_state(start, free_drafts):
    pattern = {"regex": "([a-z] is followed by this constant, ){4}"}
    options = OPTIONS | {"structured_outputs": pattern, "ignore_eos": False}
    one_at_a_time = start("qwen 3.5", speculation=False).generate(SHARED, max_tokens=200, **options)
    generator = start("qwen 3.5")
    for logprobs in (0, None):
        result = generator.generate(SHARED, max_tokens=200, **options | {"logprobs": logprobs})
        assert result.text == one_at_a_time.text


def test_sliding_layers_keep_only_their_window(start):
    generator = start("gpt-oss", speculation=False)
    generator.generate([5] * 400, max_tokens=1)
    pool, used = generator.engine.scheduler.pool, []
    forward = generator.engine.runner.forward
    generator.engine.runner.forward = lambda step: used.append(pool.in_use) or forward(step)
    generator.generate([5] * 400, max_tokens=100, ignore_eos=True)
    assert max(used) <= 16 + 2  # The window of 20 spans two blocks at most.


def test_the_state_counts_against_the_budget(start):
    generator = start("qwen 3.5", kv_cache_mib=1)
    capacity = generator.engine.capacity
    assert capacity.block_count < 4 * capacity.state_blocks
    results = generator.generate_many([[n] * 50 for n in range(3, 11)], max_tokens=9, **OPTIONS)
    assert all(len(each.token_ids) == 9 for each in results)
    assert max(block for each in generator.segments for block in each.state) < capacity.block_count


def test_a_hybrid_can_be_drafted_for(start, source, free_drafts):
    alone = start("lfm 3").generate(SHARED, max_tokens=60, **OPTIONS)
    drafted = start("lfm 3", draft=source("gpt-oss"))
    assert drafted.generate(SHARED, max_tokens=60, **OPTIONS).logprobs == alone.logprobs
    assert any(segment.drafts for segment in drafted.segments)


@pytest.mark.parametrize("family", ["qwen 3.5 MoE", "lfm 3", "gpt-oss"])
def test_a_draft_model_takes_back_its_rejected_tokens(
    start, source, family, free_drafts, monkeypatch
):
    """A model drafts for itself, so it is wrong only where a mistake is planted."""
    choose, draws, mistakes, outcomes = Lookahead.choose, count(), [], []

    def sometimes_wrong(*arguments, **options):
        token = choose(*arguments, **options)
        mistakes.append(next(draws) % 7 == 3)
        return token ^ 1 if mistakes[-1] and token < 300 else token

    monkeypatch.setattr(Lookahead, "choose", sometimes_wrong)
    monkeypatch.setattr(Sequence, "own_draft", lambda *_: Draft())
    monkeypatch.setattr(Acceptance, "record", lambda *_, accepted: outcomes.append(accepted))
    drafted = start(family, draft=source(family)).generate(SHARED, max_tokens=120, **OPTIONS)
    assert drafted.token_ids == start(family).generate(SHARED, max_tokens=120, **OPTIONS).token_ids
    assert 0 < outcomes.count(False) <= sum(mistakes) and outcomes.count(True) > 50
