import ast
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lastword.core.errors import RequestError
from lastword.core.events import Cause, EmptyBecause, Ending, Failure
from lastword.core.request import Tool, ToolCall
from lastword.formats.records import FORMATS
from tests.support.turns import CUTS, RECORDS, cut, markup_of, read, read_any_way

SCHEMA = {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [Tool("f", parameters=SCHEMA), Tool("fix"), Tool("exact", strict=True)]


def layout(name="hermes", **more):
    return markup_of(FORMATS[name], TOOLS, **more)


HERMES, OPEN = layout(), layout(starts_open=True)
CALL = '<tool_call>{"name":"f","arguments":{"n":7}}</tool_call>'
F7 = [("f", '{"n":7}')]


@pytest.mark.parametrize(
    ("text", "start", "expected"),
    [
        ("hm</think>4", OPEN, ("hm", "4", [])),
        ("\n<think>\na\n\nb\n</think>\n\n c\n", HERMES, ("a\n\nb", " c\n", [])),
        ("\n\nno <think>x</think>", HERMES, ("", "\n\nno <think>x</think>", [])),
        ("<thin", HERMES, ("", "<thin", [])),
        (f"Sure.\n{CALL} Bye", HERMES, ("", "Sure. Bye", F7)),
        (f"{CALL}\n{CALL}\n", HERMES, ("", "", F7 * 2)),
        (f"look{CALL}", OPEN, ("look", "", F7)),
        (f"try\n{CALL} no</think>a", OPEN, (f"try\n{CALL} no", "a", [])),
        (f"try{CALL}</think>a", OPEN, (f"try{CALL}", "a", [])),
        ("a\n<tool_call> is a tag", HERMES, ("", "a\n<tool_call> is a tag", [])),
        (CALL.replace('"f"', '"g"') + CALL, HERMES, ("", CALL.replace('"f"', '"g"'), F7)),
        (CALL.removesuffix("</tool_call>"), HERMES, ("", "", F7)),
        ('<tool_call>{"name": "fix"}</tool_call>', HERMES, ("", "", [("fix", "{}")])),
        ('<tool_call>{"arguments":{"n":7},"name":"f"}</tool_call>', HERMES, ("", "", F7)),
        (
            '<tool_call>{"name":"f","arguments":{"s":"a</tool_call>b\\"}"}}</tool_call>',
            HERMES,
            ("", "", [("f", '{"s":"a</tool_call>b\\"}"}')]),
        ),
        (
            r'<tool_call>{"name":"f","arguments":"{\"s\": \"Oslo \ud83c\udf35\"}"}</tool_call>',
            HERMES,
            ("", "", [("f", '{"s": "Oslo 🌵"}')]),
        ),
        ("[TOOL_CALLS]fix[ARGS]{}", layout("mistral"), ("", "", [("fix", "{}")])),
        ('<|python_tag|>{"name": "f", "parameters": {"n":7}}', layout("llama3"), ("", "", F7)),
        ('{"name": "Ann"}', layout("llama3"), ("", '{"name": "Ann"}', [])),
        (
            "<tool_call>\n<function=f>\n<parameter=s>\n\n12\n\n</parameter>\n"
            "<parameter=n>\n12\n</parameter>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>",
            layout("qwen3-coder"),
            ("", "", [("f", '{"s": "\\n12\\n", "n": 12, "b": true}')]),
        ),
    ],
)
def test_text_splits_the_same_however_it_is_cut(text, start, expected):
    *parts, ending = read_any_way(text, start)
    assert (tuple(parts), ending.cause) == (expected, Cause.END_OF_TURN)


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
N7 = [("f", '{"n": 7}')]
INVOKE = '<atem:invoke name="f">\n<atem:parameter name="n">7</atem:parameter>\n</atem:invoke>\n'


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("harmony", f"{ANALYSIS}hm{NEXT}{FINAL}4<|return|>", ("hm", "4", [])),
        ("harmony", f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}4", ("a\nb", "4", [])),
        ("harmony", f"{FINAL}4{NEXT}{ANALYSIS}hm", ("hm", "4", [])),
        ("harmony", f"{ANALYSIS}hm<|start|>assistant{FINAL}4", ("hm", "4", [])),
        ("harmony", f"<|channel|>aside<|message|>hm{NEXT}{FINAL}4", ("hm", "4", [])),
        ("harmony", "<|channel|>analysis Hm, well", ("analysis Hm, well", "", [])),
        ("harmony", "Set to=5 now", ("", "Set to=5 now", [])),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"n":7}', ("", "", F7)),
        (
            "harmony",
            f"<|channel|>commentary<|message|>Wait.{NEXT}"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":7}<|call|>',
            ("", "Wait.", F7),
        ),
        ("harmony", "<|channel|>commentary to=browser.open<|message|>{}", ("{}", "", [])),
        ("muse", " to=self<|message|>hm<|eom|><|start|>assistant<|message|>4", ("hm", "4", [])),
        (
            "muse",
            f" to=f<|message|><atem:function_calls>\n{INVOKE * 2}</atem:function_calls><|eot|>",
            ("", "", N7 * 2),
        ),
        ("gemma4", "<|channel>thought\na<channel|>b<|channel>thought\nc", ("ac", "b", [])),
        (
            "gemma4",
            '<|tool_call>call:f{a b:<|"|>"\\{,\n<|"|>,<|"|>k<|"|>:[None,{c:1e3}]}<tool_call|>',
            ("", "", [("f", '{"a b": "\\"\\\\{,\\n", "k": [null, {"c": 1e3}]}')]),
        ),
        ("granite-3", "<think>a</think><response>\nb\n</response>\n", ("a", "b", [])),
        ("granite-3", "<think></think><response></response>!</response>", ("", "</response>!", [])),
        ("granite-3", "<response>xml</response>", ("", "<response>xml</response>", [])),
    ],
)
def test_only_text_for_the_user_is_answer(name, text, expected):
    *parts, ending = read_any_way(text, layout(name))
    assert (tuple(parts), ending.cause) == (expected, Cause.END_OF_TURN)


@pytest.mark.parametrize(
    ("name", "text", "closed"),
    [
        ("gemma4", "a!<|channel>thought\nb<channel|>c", None),
        ("gemma4", "<|channel>thought\na<channel|>b!<|channel>thought\nc", True),
        ("harmony", f"{FINAL}a!{NEXT}{ANALYSIS}b", None),
        ("harmony", f"{ANALYSIS}a{NEXT}{FINAL}b!{NEXT}{ANALYSIS}c", True),
    ],
)
def test_reasoning_after_a_stop_does_not_show_in_the_ending(name, text, closed):
    *_, ending = read_any_way(text, layout(name), stop=("!",))
    assert (ending.matched, ending.reasoning_closed) == ("!", closed)


def python_call(arguments):
    return f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"


@pytest.mark.parametrize(
    "literal",
    [
        r"'it\'s \x41\u00e9\U0001f335\101\t\"\\'",
        '"""a\n"b" c"""',
        "[(1, 2,), {'k': None, '': ''}, -.5, 1_000, 0x1f, 2., 1e-3, True,]",
    ],
)
def test_a_python_value_is_what_python_reads(literal):
    ((_, arguments),) = read_any_way(python_call(f"v={literal}"), layout("lfm2"))[2]
    assert arguments == json.dumps({"v": ast.literal_eval(literal)}, ensure_ascii=False).replace(
        "0.001", "1e-3"
    )


@pytest.mark.parametrize(
    "arguments", ["v=print(1)", "v=1+1", "v=x", "7", "v=nan", r"v='\ud800'", f"v={'[' * 500}"]
)
def test_a_python_expression_is_never_evaluated(arguments):
    assert read([python_call(arguments)], layout("lfm2"))[3].cause is Cause.ERROR


def test_a_marker_that_holds_a_token_is_text_when_spelled_out():
    start = layout("gemma4", token_markers={"<|channel>", "<channel|>"})
    assert read(["<|", "channel>thought"], start)[:2] == ("", "<|channel>thought")
    assert read(["<|channel>", "thought", "a"], start)[:2] == ("a", "")
    assert read(["a", "<|channel>", "thou"], start, Cause.MAX_TOKENS)[:2] == ("", "a")


@pytest.mark.parametrize("name", RECORDS)
def test_no_cut_shows_reasoning_or_a_token_of_markup_as_the_answer(name):
    record = RECORDS[name]
    thought = record.reasoning.opening + "hm" + record.reasoning.closing if record.reasoning else ""
    lead = record.channels.start if record.channels else ""
    text = thought + lead + record.write_calls([ToolCall("", "f", '{"s": "x"}')] * 2)
    start = markup_of(record, TOOLS, token_markers=record.markers)
    pieces = re.findall("|".join([*map(re.escape, record.markers), "."]), text, re.DOTALL)
    for end in range(len(pieces)):
        answer = read(pieces[:end], start, Cause.MAX_TOKENS)[1]
        assert "hm" not in answer and not any(marker in answer for marker in record.markers)


@pytest.mark.parametrize(
    "rest", ['{"n": 7,}}</tool_call>', '{"n": 7</tool_call>', '{"n": ', '"no"}', "[1]}", "{}} and"]
)
def test_an_announced_call_that_goes_bad_is_an_error(rest):
    _, text, _, ending = read_any_way('<tool_call>{"name":"f","arguments":' + rest, HERMES)
    assert (text, ending.cause) == ("", Cause.ERROR)


def test_a_strict_call_that_no_grammar_could_bind_is_not_a_call():
    late_name = '<tool_call>{"arguments": {}, "name": "exact"}</tool_call>'
    assert read_any_way(late_name, HERMES)[1:3] == (late_name, [])
    in_reasoning = '<tool_call>{"name": "exact", "arguments": {}}</tool_call>'
    assert read_any_way(in_reasoning, OPEN)[:3] == (in_reasoning, "", [])


def test_a_call_in_reasoning_that_the_limit_ends_stays_reasoning():
    assert read_any_way(CALL, OPEN, Cause.MAX_TOKENS)[:3] == (CALL, "", [])


def test_a_marker_that_is_a_token_is_text_when_spelled_out():
    pieces = ["a ", "</", "think", ">", " b", "</think>", "c"]
    assert read(pieces, replace(OPEN, token_markers={"</think>"}))[:2] == ("a </think> b", "c")


def test_stops_see_only_the_answer():
    text = f"the Q: is x</think>\n7 {CALL}Q: next"
    reasoning, answer, calls, ending = read_any_way(text, OPEN, stop=("Q:", "\n", "n"))
    assert (reasoning, answer, calls, ending.matched) == ("the Q: is x", "7 ", F7, "Q:")


@pytest.mark.parametrize(
    ("text", "cause", "why"),
    [
        ("<think>hm", Cause.MAX_TOKENS, EmptyBecause.REASONING_HIT_LIMIT),
        ("<think>hm</think>\n", Cause.CONTEXT_FULL, EmptyBecause.REASONING_HIT_LIMIT),
        ("<think>hm", Cause.END_OF_TURN, EmptyBecause.REASONING_NEVER_CLOSED),
        ("<think>hm</think>\n#", Cause.END_OF_TURN, EmptyBecause.STOP_AT_ANSWER_START),
        ("", Cause.END_OF_TURN, EmptyBecause.CONTROL_TOKENS_ONLY),
        ('<tool_call>{"name": "f', Cause.MAX_TOKENS, EmptyBecause.CALL_CUT_BEFORE_NAME),
        ("a", Cause.MAX_TOKENS, None),
    ],
)
def test_an_empty_answer_says_why(text, cause, why):
    assert read_any_way(text, HERMES, cause, stop=("#",))[3].empty_because is why


@pytest.mark.parametrize("name", RECORDS)
def test_calls_cut_anywhere_keep_a_prefix_and_show_no_markup(name):
    record, arguments = RECORDS[name], json.dumps({"s": 'a "b"\n<c>', "n": 12})
    syntax, start = record.calls, markup_of(record, TOOLS)
    text = record.write_calls([ToolCall("", "f", arguments)] * 2)
    assert read_any_way(text, start)[1:3] == ("", [("f", arguments)] * 2)
    for end in range(len(text)):
        _, answer, calls, ending = read([text[:end]], start, Cause.MAX_TOKENS)
        assert ending.cause is Cause.MAX_TOKENS
        # The start of a marker that is spelled out cannot be told from text.
        unfinished = syntax.before_name if syntax.bare and not calls else syntax.opener
        assert unfinished.startswith(answer.lstrip("\n")), text[:end]
        assert not answer or answer != syntax.opener
        assert all(arguments.startswith(written) for _, written in calls)
        assert all(written == arguments for _, written in calls[:-1])


@settings(max_examples=1500)
@given(st.data(), st.sampled_from(list(RECORDS)), CUTS, st.booleans(), st.booleans())
def test_any_markup_cut_any_way_ended_anywhere_gives_the_same_result(
    data, name, points, is_open, limit
):
    record = RECORDS[name]
    call = record.write_calls([ToolCall("", "f", '{"s": "x", "n": [1, {"k": null}]}')])
    words = [*record.literals, *sorted(record.markers), call, call.partition("x")[0]]
    words += [record.calls.start + record.calls.before_name + "f", *"f\n \"'{}\\<x"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=9)))
    start = markup_of(record, TOOLS, starts_open=is_open)
    cause = Cause.MAX_TOKENS if limit else Cause.END_OF_TURN
    whole = read([text], start, cause, stop=("xx",))
    assert read(cut(text, points), start, cause, stop=("xx",)) == whole
    assert read(list(text), start, cause, stop=("xx",)) == whole


@pytest.mark.parametrize(("length", "cause"), [(64, Cause.END_OF_TURN), (65, Cause.ERROR)])
def test_a_long_key_in_a_call_is_judged_the_same_however_it_is_cut(length, cause):
    text = f'<tool_call>{{"name": "f", "{"k" * length}": 1}}</tool_call>'
    assert read_any_way(text, HERMES)[-1].cause is cause


def test_an_ending_cannot_be_an_error_without_one():
    with pytest.raises(ValueError, match="Failure"):
        Ending(Cause.ERROR)
    with pytest.raises(ValueError, match="Failure"):
        Failure(Cause.END_OF_TURN, error=RequestError("no"))
