"""The contract on SmolLM2-135M, through the official SDK."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import ON_EACH_RUNNER
from tests.support.serving import user

pytestmark = ON_EACH_RUNNER

CAPITAL = user("What is the capital of France?")


@pytest.fixture
def about(runner):
    """On torch, the last bits of a logit depend on the shape of its step."""
    return lambda value: value if runner == "cpu" else pytest.approx(value, abs=1e-3)


def test_the_limit_is_length_and_eos_on_the_last_token_is_stop(small):
    full = small.chat(CAPITAL, temperature=0)
    count, text = full.usage.completion_tokens, full.choices[0].message.content
    assert "Paris" in text
    exact, short = (small.choice(CAPITAL, temperature=0, max_tokens=n) for n in (count, count - 1))
    assert (exact.finish_reason, exact.message.content) == ("stop", text)
    assert (short.finish_reason, short.message.content) == ("length", text)


def test_a_stop_can_end_inside_a_token(small):
    choice = small.choice(CAPITAL, temperature=0, stop="ari", logprobs=True)
    assert choice.message.content.endswith(" P") and choice.logprobs.content[-1].token == " Paris"
    assert choice.ending == {"cause": "stop_sequence", "matched": "ari"}


def test_sixteen_requests_at_once_give_the_same_bytes_as_each_alone(small, runner, about):
    length = 24 if runner == "cpu" else 8

    def ask(index):
        messages = user(f"Write {index} facts about rivers. " + "Be brief. " * 3 * index)
        options = {"temperature": 0} if index % 2 else {"seed": index, "top_p": 0.9}
        create = small.openai.chat.completions.create
        reply = create(model="m", messages=messages, max_tokens=length, logprobs=True, **options)
        return reply.choices[0]

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    for batched, alone in zip(together, map(ask, range(16)), strict=True):
        assert (batched.message, batched.ending) == (alone.message, alone.ending)
        logprobs = [[entry.logprob for entry in each.logprobs.content] for each in (batched, alone)]
        assert logprobs[0] == about(logprobs[1])


def test_choices_differ_and_the_first_does_not_depend_on_n(small):
    options = {"seed": 3, "max_tokens": 16}
    texts = [c.message.content for c in small.chat(user("Tell a story."), n=4, **options).choices]
    assert len(set(texts)) == 4
    assert texts[0] == small.choice(user("Tell a story."), **options).message.content


def test_batched_text_and_token_prompts(small):
    prompts = ["1, 2, 3,", "a b c d"]
    ids = [small.call("/tokenize", {"prompt": prompt})[1]["tokens"] for prompt in prompts]
    assert small.call("/detokenize", {"tokens": ids[0]})[1] == {"prompt": prompts[0]}
    options = {"temperature": 0, "max_tokens": 2}
    alone = [small.complete(prompt, **options).choices[0].text for prompt in (prompts[0], ids[1])]
    assert alone[0] == " 4"
    for batch in (prompts, ids):
        reply = small.complete(batch, n=2, **options)
        assert [choice.text for choice in reply.choices] == [alone[0]] * 2 + [alone[1]] * 2
        assert reply.usage.prompt_tokens == sum(map(len, ids))


def test_echo_scores_every_prompt_token_and_exactly_one_more(small, about):
    text = "<|im_start|>user\n" + "Say hi. " * 100 + "<|im_end|>\n<|im_start|>assistant\n"
    made = small.complete(text, temperature=0, max_tokens=6, logprobs=0).choices[0]
    ids = small.call("/tokenize", {"prompt": text + made.text})[1]["tokens"]
    choice = small.complete([ids], echo=True, logprobs=1, max_tokens=1, temperature=0).choices[0]
    scores = choice.logprobs
    assert choice.text.startswith(text + made.text)
    assert len(scores.token_logprobs) == len(ids) + 1 and scores.token_logprobs[0] is None
    generated = made.logprobs.token_logprobs
    assert scores.token_logprobs[-1 - len(generated) : -1] == about(generated)
    assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
    only = small.complete(ids, echo=True, logprobs=1, max_tokens=0).choices[0]
    assert only.logprobs.token_logprobs == about(scores.token_logprobs[:-1])


def test_echo_has_an_entry_for_the_end_token(small):
    eos = small.call("/tokenize", {"prompt": small.call("/tokenizer_info")[1]["eos_token"]})[1][
        "tokens"
    ]
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {eos[0]: 100}}
    choice = small.complete("Hi", **options).choices[0]
    assert (choice.text, choice.logprobs.tokens) == ("Hi", ["Hi", "<|im_end|>"])


def test_penalties_break_a_loop_and_logprobs_stay_the_models_own(small, about):
    prompt, options = (
        "Sing this: la" + " la" * 12,
        {"temperature": 0, "max_tokens": 12, "logprobs": 5},
    )
    plain = small.complete(prompt, **options).choices[0]
    assert plain.text == " la" * 12
    assert sum(map(math.exp, plain.logprobs.top_logprobs[0].values())) <= 1
    for penalty in ({"frequency_penalty": 2}, {"repetition_penalty": 2}):
        choice = small.complete(prompt, **options, **penalty).choices[0]
        assert choice.text != plain.text
        assert choice.logprobs.top_logprobs[0][" la"] == about(plain.logprobs.token_logprobs[0])


def test_a_last_assistant_message_can_be_continued(small):
    messages = [*CAPITAL, {"role": "assistant", "content": "It is the city of"}]
    options = {"continue_final_message": True, "add_generation_prompt": False, "temperature": 0}
    assert small.choice(messages, max_tokens=1, **options).message.content == " Paris"
