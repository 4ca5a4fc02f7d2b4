"""The scheduler alone. Real sequences are driven step by step, with no runner and no thread."""

import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lastword.core.request import Envelope, Generation, Input, Request, Sampling
from lastword.core.token_turn import Vocabulary
from lastword.engine.drafts.drafter import Drafter
from lastword.engine.fairness import PATIENCE, TIME_SLICE
from lastword.engine.job import Job
from lastword.engine.scheduler import Scheduler
from lastword.engine.sequence import Sequence
from lastword.engine.state.blocks import BlockPool
from lastword.runners.interface import Capacity

VOCABULARY = Vocabulary([b"a"] * 1000, eos=set())
BLOCK = 4


class AlwaysSeven:
    def draw(self, _):
        return 7


class Bench:
    def __init__(self, *, blocks=100, max_batch=8, speculation=False, **capacity):
        capacity = {"context": blocks * BLOCK, "max_rows": 32, "prefill_chunk": 8} | capacity
        self.capacity = Capacity(block_size=BLOCK, block_count=blocks, **capacity)
        self.pool = BlockPool(self.capacity, blocks * BLOCK, copy=None)
        self.sequences, self.released, self.speculation = [], [], speculation
        self.rows, self.drafter = 0, Drafter()
        self.scheduler = Scheduler(
            self.pool, self.capacity, max_batch, self.start, self.released.append, self.drafter
        )

    def add(self, prompt, max_tokens, n=1, caller=""):
        generation = Generation(n=n, max_tokens=max_tokens)
        request = Request(
            Input(prompts=(tuple(prompt),)), generation, envelope=Envelope(caller=caller)
        )
        job = Job(
            request=request,
            prompts=[list(prompt)],
            sampling=Sampling(seed=0),
            vocabulary=VOCABULARY,
            deliver=print,
        )
        self.scheduler.add(job)
        return job

    def start(self, job):
        self.sequences.append(
            Sequence(job, job.started, self.capacity.context, speculation=self.speculation)
        )
        job.started += 1
        self.sequences[-1].start()
        return None if self.sequences[-1].ended else self.sequences[-1]

    def step(self):
        """Each scheduled sequence's segment, by the order in which the sequences started."""
        self.scheduler.remove_finished()
        step = self.scheduler.schedule()
        for sequence, segment in step:
            assert len(segment.blocks) * BLOCK >= segment.start + len(segment.tokens)
            self.rows += len(segment.tokens)
            sequence.record(segment, AlwaysSeven(), 0)
        self.scheduler.remove_finished()
        return {self.sequences.index(sequence): segment for sequence, segment in step}

    def sizes(self):
        return {index: len(segment.tokens) for index, segment in self.step().items()}

    def steps_until(self, job, tokens):
        for steps in range(1, 5000):
            self.step()
            if job.completion_tokens >= tokens:
                return steps
        raise AssertionError("it starved")

    def finish(self):
        steps = []
        while not self.scheduler.idle:
            steps.append(self.step())
            assert len(steps) < 5000
        return steps


def own(number, length):
    """A prompt that shares no block with another number's."""
    return [number % 1000, number // 1000, *[1] * length][:length]


def test_a_prompt_alone_takes_every_row_and_only_its_last_token_wants_logits():
    bench = Bench()
    bench.add(range(70), 2)
    steps = [(s[0].start, len(s[0].tokens), s[0].wanted) for s in bench.finish()]
    assert steps == [(0, 32, 0), (32, 32, 0), (64, 6, 1), (70, 1, 1)]


def test_prefill_is_chunked_while_another_sequence_decodes():
    bench = Bench()
    bench.add([1], 50)
    bench.step()
    bench.add(range(100, 120), 1)
    assert [bench.sizes() for _ in range(4)] == [{0: 1, 1: 8}, {0: 1, 1: 8}, {0: 1, 1: 4}, {0: 1}]


@pytest.mark.parametrize(("memory_ms", "row_ms"), [(6, 0.5), (12, 2), (40, 4)])
def test_a_chunk_is_as_long_as_measured_steps_allow(memory_ms, row_ms):
    bench = Bench(blocks=2000, max_rows=256, prefill_chunk=96, prefill_stretch=3)
    bench.add([1], 500)
    gaps = []
    for step in range(120):
        if step % 40 == 10:
            bench.add(own(step, 300), 1)
        segments = list(bench.step().values())
        rows = sum(0.8 * len(each.tokens) + 0.2 * each.wanted for each in segments)
        gaps.append(math.hypot(memory_ms, rows * row_ms))
        bench.drafter.step_time.record(segments, gaps[-1] / 1000)
    assert 2.5 < max(gaps[80:]) / min(gaps) < 3.3


def test_many_streams_take_turns_while_another_caller_has_few():
    bench = Bench(blocks=4000, max_batch=64, max_rows=256, prefill_stretch=3)
    bench.add([1], 100, n=60, caller="hog")
    while len(bench.step()) < 60:
        pass
    bench.add([2], 12, caller="other")
    steps = [bench.step() for _ in range(12)]
    assert all(60 in step and len(step) < 32 for step in steps)
    turns = Counter(index for step in steps for index in step if index != 60)
    assert len(turns) == 60 and max(turns.values()) - min(turns.values()) <= 1
    assert len(bench.step()) == 60


def test_a_short_prompt_does_not_wait_for_a_long_one():
    bench = Bench()
    bench.add(range(300), 1)
    bench.step()
    short = bench.add(range(500, 505), 1)
    bench.step(), bench.step()
    assert short.completion_tokens == 1 and not bench.sequences[0].is_past_prompt


def test_jobs_take_turns_for_slots():
    bench = Bench(max_batch=2)
    many, one = bench.add([1], 3, n=10), bench.add([2], 3)
    bench.step()
    assert {sequence.job for sequence in bench.scheduler.running} == {many, one}


def test_the_newest_sequence_is_preempted_and_resumes_from_its_cached_prefix():
    bench = Bench(blocks=6)
    bench.add(range(100, 108), 6)
    newest = bench.add(range(200, 208), 8)
    steps = bench.finish()
    gap = next(number for number, step in enumerate(steps) if 1 not in step)
    resumed = next(step[1] for step in steps[gap:] if 1 in step)
    assert all(0 in step for step in steps[:6])
    assert (resumed.start, list(resumed.tokens)) == (8, [7] * 5)
    assert bench.released == [bench.sequences[index].id for index in (1, 0, 1)]
    assert (newest.completion_tokens, newest.cached_tokens) == (8, 0)


def test_a_sequence_whose_variant_changes_starts_again_and_no_draft_crosses_the_change():
    bench = Bench(long_rope_after=12, speculation=True)
    bench.add([7] * 8, 12)
    segments = [step[0] for step in bench.finish()]
    short = [each for each in segments if not each.variant.long_rope]
    assert max(each.start + len(each.tokens) for each in short) == 12
    assert segments[len(short)].start == 0 and any(each.wanted > 1 for each in short)


def test_a_cancelled_job_frees_its_blocks_and_starts_no_more_choices():
    bench = Bench(max_batch=1)
    job = bench.add(range(10), 50, n=3)
    bench.step()
    job.cancelled = True
    assert (bench.step(), bench.pool.in_use, job.started, bench.scheduler.idle) == ({}, 0, 1, True)


@pytest.mark.parametrize("caller", ["hog", "other"])
@pytest.mark.parametrize("max_tokens", [1, None])
def test_many_choices_give_up_a_slot_at_once_and_lose_no_work(caller, max_tokens):
    bench = Bench(blocks=1000)
    hog = bench.add([1, 2], 100, n=8, caller="hog")
    bench.step()
    short = bench.add([3], max_tokens, caller=caller)
    assert bench.steps_until(short, 1) == 1
    short.cancelled = True
    bench.finish()
    assert (hog.completion_tokens, bench.rows) == (800, 8 * 101 + 1)


@pytest.mark.parametrize("callers", [["a"] * 9, ["a"] * 8 + ["b"], list("abcdefghi")])
def test_a_request_of_unknown_length_waits_one_time_slice_at_most(callers):
    bench = Bench(blocks=1000)
    for number, caller in enumerate(callers[:8]):
        bench.add([number], 400, caller=caller)
    bench.step()
    assert bench.steps_until(bench.add([99], None, caller=callers[8]), 1) <= TIME_SLICE + 4


@pytest.mark.parametrize("callers", [["a"] * 51, [str(number) for number in range(51)]])
def test_a_short_request_passes_a_backlog_of_long_ones(callers):
    bench = Bench(blocks=5000)
    for number, caller in enumerate(callers[:50]):
        bench.add([number], 400, caller=caller)
    for _ in range(5 * TIME_SLICE):
        bench.step()
    assert bench.steps_until(bench.add([99], 4, caller=callers[50]), 4) <= TIME_SLICE + 8


def test_slots_are_shared_between_callers_and_then_between_their_requests():
    bench = Bench(blocks=1000)
    first = bench.add([1], 100, n=8, caller="a")
    bench.step()
    second, other = bench.add([2], 100, n=8, caller="a"), bench.add([3], 100, n=8, caller="b")
    bench.step()
    assert [job.running for job in (first, second, other)] == [2, 2, 4]


@pytest.mark.parametrize("caller", ["hog", "other"])
def test_long_prompts_that_fill_the_cache_give_up_blocks_at_once(caller):
    bench = Bench(blocks=300)
    hogs = [bench.add(own(number, 399), 1, caller="hog") for number in range(10)]
    bench.step()
    assert bench.pool.available == 0
    assert bench.steps_until(bench.add(own(99, 10), 2, caller=caller), 2) <= 3
    bench.finish()
    assert [job.completion_tokens for job in hogs] == [1] * 10
    assert bench.rows == 3990 + 11, "the prompt that was preempted had not begun"


def test_blocks_are_shared_equally_between_callers_that_both_want_more():
    bench = Bench(blocks=100, max_batch=16)
    for caller in "ab":
        for number in range(10):
            bench.add(own(number, 36), 4, caller=caller)
        bench.step()
    assert bench.pool.held["a"] >= 45 and bench.pool.held["b"] >= 45


def test_prefill_is_shared_equally_between_callers_however_many_prompts_each_has():
    bench = Bench(blocks=1000)
    for number in range(6):
        bench.add(own(number, 200), 1, caller="a")
    bench.add(own(9, 300), 1, caller="b")
    for _ in range(10):
        bench.step()
    computed = Counter()
    for sequence in bench.sequences:
        computed[sequence.job.caller] += sequence.computed
    assert computed == {"a": 80, "b": 80}


def test_chunks_shrink_with_depth_so_that_steps_stay_short():
    bench = Bench(attention_parity=64)
    bench.add(range(300), 1)
    sizes = {step[0].start: len(step[0].tokens) for step in bench.finish()}
    assert (sizes[0], sizes[64], sizes[192]) == (32, 16, 8)


@pytest.mark.parametrize("caller", ["stream", "other"])
@pytest.mark.parametrize("prompt", [8, 360])
def test_a_long_request_is_not_starved_by_an_endless_stream_of_short_ones(caller, prompt):
    bench = Bench()
    shorts, long = [], None
    for step in range(6 * PATIENCE):
        shorts = [job for job in shorts if job.completion_tokens < 6]
        shorts += [
            bench.add(own(step * 20 + n, 10), 6, caller="stream") for n in range(len(shorts), 20)
        ]
        if step == 5:
            long = bench.add([5] * prompt, 30, caller=caller)
        bench.step()
    assert long.completion_tokens == 30


def test_one_callers_backlog_is_computed_once_and_holds_little_more_memory_than_a_batch():
    bench = Bench(blocks=2000)
    for number in range(40):
        bench.add(own(number, 4), 60)
    most = 0
    while not bench.scheduler.idle:
        bench.step()
        most = max(most, bench.pool.in_use)
    assert bench.rows == 40 * 63 and most <= (8 + 2) * 16


def test_a_lowered_limit_is_kept_but_a_sequence_alone_may_pass_it():
    bench = Bench()
    jobs = [bench.add(own(number, 20), 20) for number in range(4)]
    bench.step()
    bench.pool.limit = 3
    assert all(len(step) == 1 for step in bench.finish())
    assert [job.completion_tokens for job in jobs] == [20] * 4


ARRIVAL = st.tuples(
    st.integers(1, 30),
    st.integers(0, 40),
    st.integers(1, 5),
    st.sampled_from("aabcdef"),
    st.integers(0, 20),
)


@settings(max_examples=150)
@given(st.lists(ARRIVAL, max_size=12), st.booleans(), st.integers(18, 60), st.integers(1, 4))
def test_any_mix_finishes_within_the_rows_and_blocks_that_there_are(
    asked, speculation, blocks, slots
):
    bench = Bench(blocks=blocks, max_batch=slots, speculation=speculation)
    jobs, steps = [], []
    for length, limit, n, caller, pause in asked:
        jobs.append(bench.add([7] * length, limit, n, caller))
        steps += [bench.step() for _ in range(pause)]
        assert sum(sequence.is_paused for sequence in bench.sequences) <= slots
    for step in steps + bench.finish():
        assert len(step) <= slots and sum(len(segment.tokens) for segment in step.values()) <= 32
    assert [job.completion_tokens for job in jobs] == [limit * n for _, limit, n, *_ in asked]
    assert bench.pool.in_use == 0 and not any(bench.pool.held.values())
