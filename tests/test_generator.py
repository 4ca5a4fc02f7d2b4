import asyncio
import subprocess
import sys
import threading

import msgspec
import pydantic
import pytest

from lastword import End, Generator, LastwordError, ModelError, RequestError, Text, Usage
from tests.conftest import SMALL
from tests.support.scripted import START, scripted
from tests.support.serving import HI, eventually, user


@pytest.fixture(scope="module")
def real():
    with Generator(SMALL) as generator:
        yield generator


def test_on_text_is_trimmed_and_on_token_is_not():
    model, texts, tokens = scripted("hello"), [], []
    tokenizer = model.preparer.tokenizer
    with Generator(model) as generator:
        result = generator.generate(
            START, stop=["lo"], on_text=texts.append, on_token=tokens.append
        )
    assert (texts, result.text, tokenizer.decode(tokens)) == (["hel"], "hel", "hello")


def test_on_text_joins_to_the_result_in_every_form(real):
    options, pieces = {"stop": ("7",), "max_tokens": 32, "temperature": 0}, []
    result = real.generate("Count: 1, 2,", on_text=pieces.append, **options)
    assert "".join(pieces) == result.text == " 3, 4, 5, 6, "
    assert (result.ending.cause, result.usage.completion_tokens) == (
        "stop_sequence",
        len(result.token_ids),
    )

    async def asynchronous():
        whole = await real.agenerate("Count: 1, 2,", **options)
        return whole, [event async for event in real.astream("Count: 1, 2,", **options)]

    events = list(real.stream("Count: 1, 2,", **options))
    assert asyncio.run(asynchronous()) == (result, events)
    assert [event.text for event in events if isinstance(event, Text)] == pieces
    assert [type(event) for event in events[-2:]] == [End, Usage]


def test_generate_many_keeps_order_beyond_the_waiting_limit():
    with Generator(scripted("a", capacity=300)) as generator:
        results = generator.generate_many("x" * (n % 9) + START for n in range(700))
    assert [r.usage.prompt_tokens for r in results] == [n % 9 + 1 for n in range(700)]


def test_generate_many_hands_over_each_result_as_it_comes():
    seen = []
    with Generator(scripted("a", "b", "c", delay=0.002)) as generator:
        results = generator.generate_many(
            ["x" * 900 + START, START],
            progress=True,
            on_result=lambda index, result: seen.append((index, result, threading.get_ident())),
        )
    here = threading.get_ident()
    assert seen == [(1, results[1], here), (0, results[0], here)]


@pytest.mark.parametrize("bad", ["x" * 3000, None, [{"role": "nobody"}], {"role": "user"}])
def test_a_failure_among_many_names_its_index_or_takes_its_place(bad):
    with Generator(scripted("a")) as generator:
        with pytest.raises(RequestError, match=r"^prompts\[1\]: ") as raised:
            generator.generate_many([START, bad, START])
        first, failure, last = generator.generate_many([START, bad, START], return_errors=True)
    assert (first.text, last.text) == ("a", "a")
    assert (raised.value.index, failure.index, failure.status) == (1, 1, 400)
    assert str(failure) == str(raised.value)


class Struct(msgspec.Struct):
    name: str
    age: int


class Even(pydantic.RootModel[int]):
    def model_post_init(self, _):
        if self.root % 2:
            raise ValueError("odd")


class Model(pydantic.BaseModel):
    name: str
    age: int


@pytest.mark.parametrize("kind", [Struct, Model])
def test_a_type_gives_a_parsed_value_unless_the_answer_was_cut(real, kind):
    ask = user("Ada is 36. Give her name and age as JSON.")
    assert real.generate(ask, response_format=kind, temperature=0).parsed == kind(
        name="Ada", age=36
    )
    assert real.generate(ask, response_format=kind, max_tokens=3).parsed is None


def leave_stream(generator):
    for _ in generator.stream(HI):
        break


def leave_astream(generator):
    async def run():
        async for _ in generator.astream(HI):
            break

    asyncio.run(run())


def fail_in_callback(generator):
    with pytest.raises(ZeroDivisionError):
        generator.generate(HI, on_text=lambda _: 1 / 0)


@pytest.mark.parametrize("leave", [leave_stream, leave_astream, fail_in_callback])
def test_leaving_early_cancels(leave):
    model = scripted(*"x" * 1500, delay=0.01, speculation=False)
    with Generator(model) as generator:
        leave(generator)
        eventually(lambda: model.engine.scheduler.idle)
    assert len(model.engine.runner.steps) < 200


def test_closing_fails_running_calls_and_leaves_no_thread():
    before = threading.active_count()
    generator = Generator(scripted(*"x" * 1500, delay=0.01, speculation=False))
    events = generator.stream(HI)
    next(events)
    generator.close()
    with pytest.raises(RequestError, match="stopped"):
        list(events)
    with pytest.raises(LastwordError, match="closed"):
        generator.generate(HI)
    eventually(lambda: threading.active_count() <= before)


def test_mistakes_are_named(real, tmp_path):
    with pytest.raises(RequestError, match="max_token is not an option"):
        real.generate("a", max_token=3)
    with pytest.raises(RequestError, match="temperature"):
        real.generate("a", temperature="hot")
    with pytest.raises(ModelError, match="thread"):
        Generator(SMALL, thread=2)
    with pytest.raises(ModelError, match=r"no config\.json"):
        Generator(tmp_path)
    with pytest.raises(ModelError, match="neither a folder nor"):
        Generator(tmp_path / "absent")


def test_a_warm_start_imports_neither_torch_nor_the_compiler(real):
    script = f"""
import sys, lastword
assert "numpy" not in sys.modules
lastword.Generator({SMALL!r}).generate("a", max_tokens=1)
assert not {{"torch", "transformers", "numba"}} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_an_answer_that_a_validator_refuses_keeps_its_result():
    with Generator(scripted("7")) as generator:
        result = generator.generate(HI, response_format=Even)
    assert (result.text, result.parsed, "odd" in str(result.parse_error)) == ("7", None, True)
