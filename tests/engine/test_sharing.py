"""One engine for many callers, and one process for many models."""

import asyncio
import threading
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from tokenizers import AddedToken

from lastword import Generator, ModelError, RequestError
from lastword.core.events import End, Text
from lastword.core.request import Control, Delivery, Envelope, Generation, Input, Request
from lastword.engine.sampling import Chooser
from lastword.engine.state.budget import Holding, KvBudget
from lastword.engine.tokenizer import Tokenizer
from lastword.runners.interface import Segment
from tests.conftest import SMALL, load_model
from tests.support.scripted import START, make_tokenizer, scripted
from tests.support.serving import eventually, serving, user

SCRIPT = "abcdefghijklmnopqrstuvwxyz"


def asking(prompt, caller="", *, stream=False, **generation):
    given, envelope = Input(prompts=(prompt,)), Envelope(caller=caller)
    return Request(given, Generation(**generation), Delivery(stream=stream), envelope)


async def batches_of(model, request):
    return [batch async for batch in model.generate(request, Control())]


def answers(model, *requests):
    """Each request's events. They are sent together, and then the model is closed."""

    async def run():
        replies = await asyncio.gather(*(batches_of(model, request) for request in requests))
        await model.close()
        return [[event for batch in reply for event in batch] for reply in replies]

    return asyncio.run(run())


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Text))


@pytest.mark.parametrize("runner", ["cpu", "torch"])
def test_over_http_another_key_is_answered_beside_a_hog_with_the_text_it_gets_alone(runner):
    model = load_model(SMALL, runner=runner, max_batch=4)
    short = {"messages": user("Capital of France?"), "temperature": 0, "max_tokens": 3}
    hog = {"prompt": "Once", "n": 8, "min_tokens": 4000, "stream": True}
    with serving(model, keys=["hog", "other"]) as server:

        def ask():
            _, reply = server.call("/v1/chat/completions", short, {"x-api-key": "other"})
            return reply["choices"][0]["message"]["content"]

        alone = ask()
        with server.open("/v1/completions", hog, {"x-api-key": "hog"}):
            eventually(lambda: len(model.engine.scheduler.running) == 4)
            assert ask() == alone
            assert model.engine.requests() == {"running": 1, "waiting": 0}


def test_pauses_and_preemptions_between_callers_change_no_bit():
    def replies(**settings):
        options = {"n": 3, "max_tokens": 24, "ignore_eos": True, "logprobs": 1}
        requests = [asking(f"Story {n}: " + "la " * 25 * n, "aab"[n], **options) for n in range(3)]
        everything = answers(load_model(SMALL, temperature=0, **settings), *requests)
        return [
            [[each for each in events if getattr(each, "choice", None) == n] for n in range(3)]
            for events in everything
        ]

    assert replies(max_batch=2, kv_cache_mib=3) == replies()


def test_a_full_queue_refuses_only_the_caller_that_filled_it():
    model = scripted(*SCRIPT, capacity=4, delay=0.005)

    async def run():
        held = [model.generate(asking(START, "hog"), Control()) for _ in range(4)]
        for stream in held:
            await anext(stream)
        with pytest.raises(RequestError, match="too many requests"):
            await batches_of(model, asking(START, "hog"))
        batches = await batches_of(model, asking(START, "other"))
        await model.close()
        return text_of(event for batch in batches for event in batch)

    assert asyncio.run(run()) == SCRIPT


def test_tokens_that_make_a_step_fail_end_only_their_own_request():
    model = scripted(*SCRIPT, delay=0.002, speculation=False)
    runner, forward = model.engine.runner, model.engine.runner.forward
    shared = "common " * 9

    def picky(segments):
        if any(ord("!") in segment.tokens for segment in segments):
            raise IndexError
        return forward(segments)

    runner.forward = picky
    prompts = [
        (shared + START, "a"),
        (shared + "!" + START, "a"),
        (shared + "?" + START, "a"),
        (START, "b"),
    ]
    first, bad, *rest = answers(model, *(asking(*each) for each in prompts))
    assert [text_of(events) for events in (first, *rest)] == [SCRIPT] * 3
    assert [event.error.status for event in bad if isinstance(event, End)] == [500]


def test_a_choice_that_cannot_be_set_up_fails_alone(monkeypatch):
    def picky(settings, choice, prompt):
        if len(prompt) == 1:
            raise ValueError
        return Chooser(settings, choice, prompt)

    monkeypatch.setattr("lastword.engine.sequence.Chooser", picky)
    bad, good = answers(scripted(*SCRIPT), asking(START), asking("a" + START))
    assert text_of(good) == SCRIPT
    assert [event.error.status for event in bad if isinstance(event, End)] == [500]


@pytest.mark.parametrize("stream", [False, True])
def test_no_choice_ends_twice_when_the_engine_dies(stream):
    model = scripted("a", max_batch=1, speculation=False)
    runner, forward = model.engine.runner, model.engine.runner.forward

    def dying(segments):
        if len(runner.steps) == 3:
            raise ModelError("the device has failed")
        return forward(segments)

    runner.forward = dying
    (events,) = answers(model, asking(START, n=3, stream=stream))
    ends = [(event.choice, bool(event.error)) for event in events if isinstance(event, End)]
    assert ends == [(0, False), (1, True)]


def test_a_token_that_the_model_lacks_is_plain_text_or_else_refused():
    inner = make_tokenizer()._inner
    size = inner.get_vocab_size()
    inner.add_special_tokens([AddedToken("<image_soft_token>"), AddedToken("€")])
    tokenizer = Tokenizer(inner, size, {})
    text = "a <image_soft_token> b"
    assert tokenizer.decode(tokenizer.encode_prompt([text, text], 99)) == text * 2
    with pytest.raises(
        RequestError, match=f"'€', whose token id {size + 1} the model does not have"
    ):
        tokenizer.encode_prompt(["€"], 99)


def test_a_large_echo_is_one_string_for_all_choices_and_goes_out_in_small_batches():
    word = "x" * (1 << 20)
    model = scripted(word)
    token = model.preparer.vocabulary.pieces.index(word.encode())

    async def run():
        batches = await batches_of(model, asking((token,) * 2, n=128, echo=True, max_tokens=0))
        await model.close()
        return [[event.text for event in batch if isinstance(event, Text)] for batch in batches]

    echoes = asyncio.run(run())
    assert max(map(len, echoes)) == 1
    assert list(Counter(id(text) for batch in echoes for text in batch).values()) == [128]


def test_a_context_cap_refuses_longer_prompts_and_ends_replies():
    with Generator(scripted(*SCRIPT, max_context=10)) as generator:
        result = generator.generate(START)
        assert (result.text, result.ending.cause) == (SCRIPT[:9], "context_full")
        with pytest.raises(RequestError, match="11 tokens > 10 maximum"):
            generator.generate("x" * 11)


def test_default_sampling_applies_where_a_request_sets_none():
    chosen = {"temperature": 1.5, "top_k": 20, "frequency_penalty": 1.0}
    asked = {"seed": 3, "max_tokens": 12}
    with Generator(SMALL) as plain, Generator(SMALL, **chosen) as tuned:
        text = tuned.generate("Once", **asked).text
        assert text == plain.generate("Once", **asked, **chosen).text
        greedy = {"temperature": 0, "frequency_penalty": 0, **asked}
        assert (
            text != tuned.generate("Once", **greedy).text == plain.generate("Once", **greedy).text
        )
    with pytest.raises(ModelError, match="top_p"):
        Generator(SMALL, top_p=2)


def test_a_budget_lends_what_is_not_wanted_and_takes_it_back():
    budget, woken = KvBudget(100), []
    first, second = (lambda: woken.append("first")), (lambda: woken.append("second"))
    assert budget.report(first, Holding(90, 100)) == (100, 100)
    assert budget.report(second, Holding(5, 5, wants_more=True)).use == 50
    assert woken == ["first"] and budget.report(first, Holding(90, 100)).use == 50
    budget.leave(second)
    assert budget.report(first, Holding(50, 95)) == (100, 100)


def test_an_idle_model_gives_its_cache_to_a_busy_one_and_both_stay_right():
    budget = KvBudget(120)
    models = [scripted(*SCRIPT, blocks=120, budget=budget) for _ in range(2)]
    pools = [model.engine.scheduler.pool for model in models]
    prompts = [f"{n:02}{'x' * 30}{START}" for n in range(24)]
    with Generator(models[0]) as first, Generator(models[1]) as second:
        first.generate_many(prompts)
        assert pools[0].resident > 100
        second.generate_many(prompts)
        eventually(lambda: pools[0].resident + pools[1].resident <= 120)
        assert pools[1].resident >= 60
        with ThreadPoolExecutor() as threads:
            both = threads.map(lambda each: each.generate_many(prompts), (first, second))
            assert {result.text for results in both for result in results} == {SCRIPT}
        eventually(lambda: pools[0].resident + pools[1].resident <= 120)


@pytest.mark.parametrize("runner", ["cpu", "torch"])
def test_discarded_blocks_leave_the_process_and_their_neighbours_stay(runner):
    model = load_model(SMALL, runner=runner, kv_cache_mib=64)
    running, process = model.engine.runner, psutil.Process()
    size, blocks = running.capacity.block_bytes, array("i", range(9))

    def best_after_first_block():
        return running.forward([Segment([7], 32, blocks, wanted=1)]).scores(0, 0, 3)

    with Generator(model):
        running.forward([Segment(range(255), 0, blocks, wanted=0)])
        expected, before = best_after_first_block(), process.memory_info().rss
        running.discard(blocks[1:8])
        assert before - process.memory_info().rss >= 6 * size
        assert best_after_first_block() == expected


def test_closing_gives_back_threads_and_mappings_though_the_model_is_still_referred_to():
    def held():
        maps = psutil.Process().memory_maps(grouped=False)
        weights = [each for each in maps if "/weights-" in each.path]
        threads = [each for each in threading.enumerate() if each.name.startswith("lastword")]
        return len(weights), len(threads), sum(each.size for each in maps) >> 30

    before = held()
    model = load_model(SMALL, threads=2, kv_cache_mib=1 << 14)
    with Generator(model) as generator:
        generator.generate(user("Hi"), max_tokens=2, response_format={"type": "json_object"})
        during = held()
    after = held()
    assert during[0] == before[0] + 1 and after[:2] == before[:2]
    assert after[2] <= during[2] - 15, "the KV cache is unmapped"
    with pytest.raises(RequestError, match="the engine has stopped"):
        asyncio.run(batches_of(model, asking("Hi")))
