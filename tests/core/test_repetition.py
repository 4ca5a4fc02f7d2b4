"""Which texts are loops, and where they are cut."""

import json
import random
import string

import pytest

from lastword.core.events import Cause, End, Ending, Text
from lastword.core.markup import Markup
from lastword.core.repetition.settings import RepetitionDetection, Rule
from lastword.core.request import Constraint, Generation, Input, Message, Request, Tool
from lastword.core.turn import Turn
from lastword.formats.records import format_named
from tests.support.turns import cut, read

LEAST = Rule().min_characters
SENTENCE = "The ferry leaves at dawn, and nobody is on it. "


def lines(template, count=600):
    return "".join(template.format(n=n, square=n * n) + "\n" for n in range(1, count + 1))


def shown(text, prompt="Hi", **generation):
    """The characters of a reply that are shown, or None if it is not cut."""
    events = []
    request = Request(Input(messages=(Message("user", (prompt,)),)), Generation(**generation))
    turn = Turn(0, request, Markup(), events)
    turn.write(text)
    turn.end(Ending(Cause.END_OF_TURN))
    kept = "".join(event.text for event in events if isinstance(event, Text))
    is_cut = events[-1] == End(0, Ending(Cause.REPETITION))
    assert text.startswith(kept) if is_cut else kept == text
    return len(kept) if is_cut else None


LOOPS = {
    "letter": "a" * 9000,
    "newlines": "\n" * 9000,
    "sentence": SENTENCE * 200,
    "chinese": "我不知道你在说什么。" * 900,
    "numbered": lines("{n}. Collection: a group of things"),
    "bold": lines("**{n}) Collection**\r\n   - a group of things\r"),
    "steps": lines("### Step {n}: Stir the pot."),
    "escaped": json.dumps(lines("{n}. Collection: a group of things")),
    "nested": lines("{n}. Rome\n   1. Old\n   2. Large"),
    "with a run inside": ("ha" * 200 + SENTENCE) * 30,
}


@pytest.mark.parametrize("text", LOOPS.values(), ids=LOOPS)
def test_a_loop_is_cut_after_a_long_run(text):
    assert LEAST <= shown(text) <= 2 * LEAST + 1400


def test_a_list_may_reach_a_round_number_but_long_numbers_are_cut_sooner():
    assert shown(lines("{n}. Host: a device that connects to a network", 100)) is None
    assert shown(lines("{n}. New Jersey")) < LEAST + 1400
    assert shown("1" + "0" * 9000) < LEAST / 2
    assert shown("1548086656533, 2505975656533, " * 300) < LEAST / 2
    assert shown("0," * 9000) >= LEAST
    assert shown("0." + "142857" * 400, "One seventh to 2,400 places") is None


@pytest.mark.parametrize(
    "template",
    [
        "{n}",
        "{n}.  ",
        "| {n} | pending | none |",
        "{n},user,active",
        "7 x {n} = {square}",
        '{{"id": {n}, "active": true}},',
        "def test_{n}():\n    assert square({n}) == {square}\n",
        "    assert is_valid({n})",
        "{n}. Item number {n}",
        "    case {n}: return true;",
    ],
)
def test_tables_records_and_test_cases_are_spared(template):
    assert shown(lines(template, 3000)) is None


def test_any_long_cycle_is_cut_in_one_place_however_the_text_arrives():
    rng = random.Random(0)
    for _ in range(60):
        letters = rng.choice(["ab", string.ascii_letters + " \n\\n.1"])
        opening, cycle = ("".join(rng.choices(letters, k=rng.randint(1, 3000))) for _ in range(2))
        text = opening + cycle * (6 + 6000 // len(cycle))
        whole = read([text], Markup())
        assert whole[3].cause is Cause.REPETITION
        assert len(whole[1]) >= max(LEAST, 4 * len(cycle))
        points = [rng.randrange(len(text)) for _ in range(rng.choice([3, 3000]))]
        assert read(cut(text, points), Markup()) == whole
        assert shown(opening + cycle * 3 + "!") is None or len(cycle) < 4


def test_short_runs_do_not_add_up():
    assert shown("".join(f"{SENTENCE * (LEAST // 50)}{n}" for n in range(20))) is None


def test_repetition_may_be_copied_from_the_prompt_but_not_for_ever():
    rows = 'say("nothing to see")\n' * 400
    numbered = "".join(f"{n}\t{row}\n" for n, row in enumerate(rows.splitlines()))
    prompt = f"Copy this file. {'.' * 400}\n{numbered}\n{'.' * 400}"
    assert shown(rows) and shown(rows, prompt) is None
    for shift in range(30):
        assert shown(" " * shift + json.dumps(rows), prompt) is None
    assert len(rows) < shown(rows * 3, prompt) < 1.5 * len(rows)


def test_like_rows_may_be_converted():
    table = "As JSON:\nname,state\n" + "unknown,idle\n" * 300
    records = json.dumps([{"name": "unknown", "state": "idle"}] * 300)
    for shift in range(40):
        assert shown(records) and shown(" " * shift + records, table) is None
    assert shown(json.dumps([0] * 2000), f"As JSON:{' ' * 400}{' 0' * 2000}") is None
    assert shown("unknown,idle\n" * 300, records) is None


@pytest.mark.parametrize("count", ["300", "1,000", "2000"])
def test_a_count_that_was_asked_for_is_allowed(count):
    text, prompt = SENTENCE * int(count.replace(",", "")), f"Write that {count} times."
    assert shown(text, prompt) is None
    assert shown(text * 2, prompt)


def test_the_count_of_a_series_is_of_its_terms():
    terms = "".join(f"{7**n}, " for n in range(20, 30))
    assert shown(terms * 30, "The first 30 powers of 7?") < 8 * len(terms)
    assert shown(terms * 30, f"Write this 30 times: {terms}") is None


@pytest.mark.parametrize("prompt", ["What happened in 1789?", "Pi is 3.14159", "See 2031-10-12"])
def test_other_numbers_allow_nothing(prompt):
    assert shown(SENTENCE * 200, prompt) == shown(SENTENCE * 200)


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        (Constraint("json", {"type": "array", "minItems": 3000}), json.dumps([0] * 3000)),
        (Constraint("json", {"type": "string", "minLength": 9000}), json.dumps("a" * 9000)),
        (Constraint("json", {"const": "ab" * 4000}), json.dumps("ab" * 4000)),
        (Constraint("regex", "(a{100}){90}"), "a" * 9000),
        (Constraint("choice", ["-" * 9000]), "-" * 9000),
    ],
    ids=["minItems", "minLength", "const", "regex", "choice"],
)
def test_what_a_schema_requires_is_allowed(constraint, text):
    assert shown(text) and shown(text, constraint=constraint) is None


def test_a_stop_before_the_cut_wins():
    text = "a" * shown("a" * 9000)
    assert read([f"b{text}"], Markup(), stop=("ba",))[3].cause is Cause.STOP_SEQUENCE
    _, kept, _, ending = read([text * 2], Markup(), stop=("aab",))
    assert (kept, ending.cause) == (text, Cause.REPETITION)


@pytest.mark.parametrize(
    "start",
    [
        "<think>a</think>",
        '<think><tool_call>{"name": "f", "arguments": {"a": "',
        '<tool_call>{"arguments": {',
        '<tool_call>{"name": "f", "arguments": {',
    ],
)
def test_a_loop_is_found_in_text_that_is_held_back(start):
    request = Request(Input(tools=(Tool("f"),)))
    markup = Markup.of(request, format_named("hermes"), may_reason=True, starts_open=False)
    filler = "x" if start.endswith('"') else "\n"
    assert read([start, filler * 9000], markup)[3].cause is Cause.REPETITION


def test_it_can_be_tuned_or_turned_off():
    text = SENTENCE * 200
    assert shown(text, repetition_detection=False) is None
    assert shown(text, ignore_eos=True) is None
    assert shown(text, repetition_detection=RepetitionDetection(min_characters=200)) < 400
    assert shown(text, repetition_detection=RepetitionDetection(min_repeats=201)) is None
    assert shown(text, repetition_detection=RepetitionDetection(max_cycle_characters=9)) is None


def test_pattern_sizes_apply_whatever_was_asked_for():
    text, sizes = SENTENCE * 200, RepetitionDetection(max_pattern_size=20, min_count=3)
    assert 3 <= shown(text, "200 times", repetition_detection=sizes) / len(SENTENCE) < 4
    assert shown(text, repetition_detection=RepetitionDetection(max_pattern_size=0)) is None
