import json
import math
import string

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lastword import Generator
from lastword.core.errors import ModelError
from lastword.engine.drafts.draft import Room
from lastword.engine.drafts.step_time import StepTime
from lastword.runners.interface import Segment
from lastword.settings import DEFAULT_MODEL
from tests.conftest import SMALL, load_model
from tests.support.scripted import START, scripted

TEXT = string.ascii_letters
"""No pair of letters comes twice, so prompt lookup has nothing to offer."""


def trained(weights, row):
    time = StepTime()
    for rows in [200, 1, 2, 1, 4] * 30:
        time.record([Segment([0] * rows, 0, None, rows)], math.hypot(weights, rows * row))
    return time


def draft_runner(model):
    return model.engine._drafter._model.runner


@pytest.mark.parametrize(("weights", "row"), [(0.043, 0.004), (0.045, 0.012), (0.003, 0.00002)])
def test_the_time_of_a_step_is_learnt(weights, row):
    time = trained(weights, row)
    for rows in (1, 6, 16, 200):
        assert time.of(rows) == pytest.approx(math.hypot(weights, rows * row), rel=0.05)


def test_the_likeliest_tokens_get_the_rows_that_are_cheap():
    time, chances = trained(0.04, 0.005), [0.9, 0.7, 0.5, 0.3, 0.1]
    assert Room(1, 64, time).size([chances]).counts == [4]
    assert Room(2, 3, time).size([chances, [0.8, 0.2]]).counts == [2, 1]
    assert Room(32, 64, time).size([chances] * 32).counts == [0] * 32


def test_a_good_draft_model_saves_most_steps(free_drafts):
    model = scripted(*TEXT, draft=TEXT)
    with Generator(model) as generator:
        assert generator.generate(START).text == TEXT
    assert len(model.engine.runner.steps) <= 8


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sets(st.integers(0, len(TEXT) - 1)), st.integers(36, 100), st.integers(1, 60))
def test_no_draft_model_changes_a_reply_or_keeps_a_block(free_drafts, wrong, blocks, limit):
    draft = ["?" if at in wrong else letter for at, letter in enumerate(TEXT)]
    model = scripted(*TEXT, draft=draft, blocks=blocks, context=68)
    with Generator(model) as generator:
        prompts = ["x" * length + START for length in (0, 5, 9)]
        results = generator.generate_many(prompts, n=2, max_tokens=limit)
        assert {choice.text for result in results for choice in result.choices} == {TEXT[:limit]}
        assert model.engine._drafter._model._pool.in_use == 0


def test_a_draft_model_goes_on_after_its_mistakes(free_drafts):
    model = scripted(*TEXT, draft=TEXT.replace("f", "?").replace("F", "?"))
    with Generator(model) as generator:
        generator.generate(START)
    assert len(model.engine.runner.steps) <= 10


def test_drafts_keep_to_the_grammar(free_drafts):
    """The draft model prefers what the grammar forbids, and is right with its second choice."""
    favourites = {"a": 20}
    model = scripted(*"a" * 40, draft="?" * 40, favourites=favourites, speculation=False)
    with Generator(model) as generator:
        assert generator.generate(START, structured_outputs={"regex": "[ab]{40}"}).text == "a" * 40
    assert len(model.engine.runner.steps) <= 8


def test_tokens_that_the_grammar_forces_are_drafted_too(free_drafts):
    answer = json.dumps({"first": 1, "second": 2, "third": 3})
    properties = {key: {"type": "integer"} for key in json.loads(answer)}
    schema = {"properties": properties, "required": [*properties], "type": "object"}
    model = scripted(*answer, draft=answer)
    with Generator(model) as generator:
        assert generator.generate(START, structured_outputs={"json": schema}).text == answer
    assert len(model.engine.runner.steps) <= 6


def test_choices_share_the_draft_models_work_on_their_prompt(free_drafts):
    model = scripted(*TEXT, draft=TEXT)
    with Generator(model) as generator:
        generator.generate("x" * 400 + START, n=4)
    assert 400 < sum(map(sum, draft_runner(model).steps)) < 400 + 4 * 100


def test_under_load_the_draft_model_does_nothing(monkeypatch):
    monkeypatch.setattr(StepTime, "record", lambda *_: None)
    model = scripted(*TEXT, draft=TEXT)
    with Generator(model) as generator:
        generator.generate(START, n=32)
    assert draft_runner(model).steps == []


def test_a_draft_model_that_fails_costs_no_reply(free_drafts):
    model = scripted(*TEXT, draft=TEXT)
    draft_runner(model).failure = RuntimeError()
    with Generator(model) as generator:
        assert generator.generate(START).text == TEXT
        steps = len(model.engine.runner.steps)
        assert generator.generate(START).text == TEXT
    assert len(model.engine.runner.steps) - steps <= 8


def test_a_wrong_pairing_is_refused_by_name():
    with pytest.raises(ModelError, match=f"{SMALL} cannot draft for {DEFAULT_MODEL}: their vocab"):
        load_model(DEFAULT_MODEL, draft=SMALL)
    with pytest.raises(ModelError, match="speculation is off"):
        load_model(SMALL, draft=SMALL, speculation=False)
