import random

import pytest

from lastword import Generator
from lastword.engine.drafts.acceptance import Acceptance
from lastword.engine.state.blocks import BlockPool, BlockTable
from lastword.runners.interface import Capacity
from tests.conftest import SMALL, load_model
from tests.support.scripted import START, scripted
from tests.support.serving import user

STORY = "The keeper lit the lamp, wound the clock and wrote the log. " * 6
PROMPTS = [user(f"{STORY}Repeat that with {n} changes.") for n in range(6)]


def replies(repeats=1, **settings):
    model = load_model(SMALL, **settings)
    with Generator(model) as generator:
        for _ in range(repeats):
            results = generator.generate_many(
                PROMPTS, seed=5, temperature=0.5, max_tokens=70, logprobs=True
            )
    assert model.engine.scheduler.pool.in_use == 0
    return [(r.text, r.token_ids, r.logprobs, r.ending) for r in results], results


@pytest.fixture(scope="module")
def plain():
    return replies(speculation=False, max_batch=1, threads=1)[0]


@pytest.mark.parametrize("settings", [{}, {"threads": 3}, {"speculation": False}])
def test_batching_threads_and_speculation_change_no_bit(plain, settings):
    assert replies(**settings)[0] == plain


@pytest.mark.parametrize("settings", [{}, {"kv_cache_mib": 16}])
def test_a_draft_model_changes_no_bit(plain, free_drafts, settings):
    assert replies(draft=SMALL, **settings)[0] == plain


def test_a_draft_model_draws_with_the_keys_of_the_real_draws(free_drafts, monkeypatch):
    outcomes = []
    monkeypatch.setattr(Acceptance, "record", lambda *_, accepted: outcomes.append(accepted))
    with Generator(load_model(SMALL, draft=SMALL)) as generator:
        generator.generate(user("Tell me a story."), temperature=1, max_tokens=40, min_tokens=40)
    assert len(outcomes) > 20 and all(outcomes)


def test_a_warm_cache_changes_no_bit(plain):
    gist, results = replies(repeats=2)
    assert gist == plain
    assert all(r.usage.prompt_tokens - r.usage.cached_tokens <= 32 for r in results)


def test_preemption_changes_no_bit(plain, monkeypatch):
    from lastword.engine.sequence import Sequence

    restarts, restart = [], Sequence.restart
    monkeypatch.setattr(Sequence, "restart", lambda self: (restarts.append(self), restart(self)))
    assert replies(kv_cache_mib=8)[0] == plain
    assert restarts


def test_requests_and_choices_that_arrive_together_share_their_prefix():
    model = scripted("a", "b", speculation=False)
    with Generator(model) as generator:
        generator.generate_many([f"{'x' * 400}{n}{START}" for n in range(4)], n=4)
    assert sum(map(sum, model.engine.runner.steps)) < 400 + 16 * 8


def test_a_long_prompt_is_read_in_chunks_while_others_keep_writing():
    model = scripted(*"abcdefghij" * 5, speculation=False, delay=0.002)
    with Generator(model) as generator:
        generator.generate_many([START, "x" * 600 + START])
    chunks = [step for step in model.engine.runner.steps if max(step) > 1]
    assert len(chunks) >= 9 and all(1 in step for step in chunks)


def test_a_small_cache_serves_any_mix_of_lengths():
    script, rng = "abcdefghijklmnopqrstuvwxyz", random.Random(1)
    model = scripted(*script, blocks=16, context=64)
    with Generator(model) as generator:
        prompts = ["".join(rng.choices("ab", k=rng.randrange(36))) + START for _ in range(60)]
        assert {c.text for r in generator.generate_many(prompts, n=2) for c in r.choices} == {
            script
        }
    assert model.engine.scheduler.pool.in_use == 0


def test_a_cached_prefix_belongs_to_its_caller_and_the_cache_stays_small():
    capacity = Capacity(context=200, block_size=2, block_count=100, max_rows=8)
    pool, tokens = BlockPool(capacity, cached_tokens=8, copy=None), list(range(7))

    def run(scope):
        table = BlockTable(scope)
        cached = pool.adopt(table, tokens)
        pool.grow(table, len(tokens))
        pool.publish(table, tokens, len(tokens))
        blocks = list(table.blocks)
        pool.release(table)
        return cached, blocks

    assert [run(scope)[0] for scope in "aab"] == [0, 6, 0]
    assert max(max(run(str(n))[1]) for n in range(50)) < 12
