"""The scheduler alone. Real sequences are driven step by step, with no runner and no thread."""

from hypothesis import given, settings
from hypothesis import strategies as st

from lastword.core.request import Generation, Input, Request, Sampling
from lastword.core.token_turn import Vocabulary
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
        self.pool = BlockPool(blocks, BLOCK, keep=blocks)
        self.sequences, self.released, self.speculation = [], [], speculation
        self.scheduler = Scheduler(
            self.pool, self.capacity, max_batch, self.start, self.released.append
        )

    def add(self, prompt, max_tokens, n=1):
        request = Request(Input(prompts=(tuple(prompt),)), Generation(n=n, max_tokens=max_tokens))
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
        return self.sequences[-1]

    def step(self):
        """Each scheduled sequence's segment, by the order in which the sequences started."""
        self.scheduler.remove_finished()
        step = self.scheduler.schedule(draft_threshold=0.1)
        for sequence, segment in step:
            assert len(segment.blocks) * BLOCK >= segment.start + len(segment.tokens)
            sequence.record(segment, AlwaysSeven(), 0)
        self.scheduler.remove_finished()
        return {self.sequences.index(sequence): segment for sequence, segment in step}

    def sizes(self):
        return {index: len(segment.tokens) for index, segment in self.step().items()}

    def finish(self):
        steps = []
        while not self.scheduler.idle:
            steps.append(self.step())
            assert len(steps) < 5000
        return steps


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
    assert [sequence.job for sequence in bench.scheduler.running] == [many, one]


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


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(0, 12), st.integers(1, 3)), max_size=8),
    st.booleans(),
)
def test_any_mix_finishes_within_the_rows_and_blocks_that_there_are(asked, speculation):
    bench = Bench(blocks=12, max_batch=4, speculation=speculation)
    jobs = [bench.add([7] * length, limit, n) for length, limit, n in asked]
    for step in bench.finish():
        assert len(step) <= 4 and sum(len(segment.tokens) for segment in step.values()) <= 32
    assert [job.completion_tokens for job in jobs] == [limit * n for _, limit, n in asked]
    assert bench.pool.in_use == 0
