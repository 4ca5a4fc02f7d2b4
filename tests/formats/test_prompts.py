import importlib.metadata
import json
import re
from pathlib import Path

import pytest
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from lastword import RequestError
from lastword.checkpoints import open_checkpoint
from lastword.core.markup import Markup
from lastword.engine.loader import _conversations, load_tokenizer
from lastword.formats.conversation import Conversations
from lastword.formats.template import Template
from lastword.protocols import chat
from lastword.protocols.chat.reply import call_body
from lastword.settings import DEFAULT_MODEL, EngineSettings
from tests.conftest import SMALL
from tests.support.serving import HI, tool, user
from tests.support.turns import read_any_way

CORPUS = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
REAL = [SMALL, DEFAULT_MODEL, "HuggingFaceTB/SmolLM3-3B"]
PROPERTIES = {"city": {"type": "string", "description": "Où?"}, "days": {"type": "array"}}
TOOLS = [tool("get_weather", PROPERTIES, description="The weather.")]
ARGUMENTS = {"city": 'Oslo "N"\n<b>', "days": [1, True]}
CHAT = [
    {"role": "system", "content": "Be brief."},
    *user("Größe 🌵 1234567 <b>bold</b>\r\n\n  x "),
    {"role": "assistant", "content": "Yes."},
    *user("And?"),
]
FORMAT_OF = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "smollm3": "hermes",
    "qwen3_coder": "qwen3-coder",
    "qwen3_5_think": "qwen3-coder",
    "nemotron_3_nano": "qwen3-coder",
    "llama3_1": "llama3",
    "llama3_2": "llama3",
    "mistral_nemo": "mistral-nemo",
    "mistral_7b_v0_3": "mistral-nemo",
    "mistral_medium_3_5": "mistral",
    "deepseekv3": "deepseek",
    "deepseekv3_v4": "deepseek",
    "deepseek_r1_distill": "deepseek",
    "deepseekv3_v5": "deepseek-v3.1",
    "glm4moe": "glm-4.5",
    "glm4_7": "glm",
}


def from_corpus(name):
    return Conversations(Template((CORPUS / f"{name}.jinja").read_text(), NAMED), (), ())


def prompt(conversations, messages, **fields):
    return "".join(conversations.render(chat.read({"messages": messages, **fields})).pieces)


def calling(*arguments, text=None):
    calls = [call_body(f"call_{i}", "get_weather", a) for i, a in enumerate(arguments)]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def result(text, index=0):
    return {"role": "tool", "tool_call_id": f"call_{index}", "content": text}


@pytest.fixture(scope="module", params=REAL)
def real(request):
    checkpoint = open_checkpoint(request.param)
    tokenizer = load_tokenizer(checkpoint, checkpoint.config["vocab_size"])
    conversations = _conversations(checkpoint, tokenizer, EngineSettings())

    def ids(messages, **fields):
        pieces = conversations.render(chat.read({"messages": messages, **fields})).pieces
        return tokenizer.encode_prompt(pieces, 9999)

    return checkpoint, tokenizer, conversations, ids


def test_prompt_ids_equal_those_of_transformers(real):
    checkpoint, _, conversations, ids = real
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint.folder).apply_chat_template
    tools = TOOLS if conversations.format.calls else None
    for messages, offered, arguments in [(HI, None, {}), (CHAT, tools, {"enable_thinking": False})]:
        expected = theirs(
            messages, offered, add_generation_prompt=True, return_dict=False, **arguments
        )
        assert ids(messages, tools=offered, chat_template_kwargs=arguments) == expected


def test_typed_control_tokens_reach_the_model_as_text(real):
    _, tokenizer, conversations, ids = real
    controls = [s for s, i in tokenizer.added.items() if i in tokenizer.special]
    controls += [
        "</tool_response>",
        *(["<think>", "</tool_call>"] if conversations.format.calls else []),
    ]

    def conversation(text):
        if not conversations.format.calls:
            return ids(user(text))
        messages = [*user(text), calling(json.dumps({"city": text})), result(text)]
        arguments = {"documents": [{"text": text}]}
        return ids(messages, tools=[tool("f", description=text)], chat_template_kwargs=arguments)

    def structure(tokens):
        return [token for token in tokens if token in tokenizer.added.values()]

    attack = "".join(controls)
    assert structure(conversation(attack)) == structure(conversation("plain"))
    assert tokenizer.decode(conversation(attack)) == tokenizer.decode(conversation("@@")).replace(
        "@@", attack
    )


def test_markers_in_system_and_assistant_text_are_kept(real):
    _, tokenizer, _, ids = real
    token = min(tokenizer.special)
    spelled = tokenizer.decode([token])
    messages = [
        {"role": "system", "content": spelled},
        *HI,
        {"role": "assistant", "content": spelled},
        *HI,
    ]
    assert ids(messages).count(token) == 2


def test_text_parts_and_late_system_turns_reach_the_model(real):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        *[{"role": "developer", "content": "first"}] * 2,
        *user(parts),
        {"role": "system", "content": "late"},
    ]
    text = prompt(real[2], messages)
    assert text.count("first") == 2 and text.index("one\ntwo") < text.index("late")


def test_every_template_in_the_corpus_renders_as_in_transformers():
    compared = 0
    for path in CORPUS.glob("*.jinja"):
        source = path.read_text()
        try:
            expected = render_jinja_template(
                [CHAT], TOOLS, chat_template=source, add_generation_prompt=True, **NAMED
            )
        except Exception:
            continue
        assert Template(source, NAMED).render(CHAT, TOOLS, open_turn=True) == expected[0][0], (
            path.name
        )
        compared += 1
    assert compared > 100


@pytest.mark.parametrize("name", FORMAT_OF)
def test_a_templates_own_calls_are_read_back_however_they_are_cut(name):
    conversations = from_corpus(name)
    record, arguments = conversations.format, json.dumps(ARGUMENTS)
    assert record.name == FORMAT_OF[name]
    text = prompt(conversations, [*HI, calling(arguments, arguments), result("r")], tools=TOOLS)
    turn = text[text.index("{" if record.calls.bare else record.calls.opener, text.rindex("Hi")) :]
    turn = re.split(r"<\|(?:im_end|eot_id|observation)\|>|</s>|<｜end▁of▁sentence｜>", turn)[0]
    request = chat.read({"messages": HI, "tools": TOOLS})
    _, answer, calls, end = read_any_way(
        turn, Markup(calls=record.calls, tools=request.input.tools)
    )
    assert (answer, calls, end.cause) == ("", [("get_weather", arguments)] * 2, "end_of_turn")


@pytest.mark.parametrize("name", FORMAT_OF)
def test_tools_past_calls_and_results_reach_the_prompt(name):
    messages = [
        *user("zq1"),
        calling('{"city": "zq3"}', '{"city": "zq4"}', text="zq2"),
        result("zq5"),
        result("zq6", 1),
        calling('{"city": "zq7'),
        result("zq8"),
    ]
    text = prompt(from_corpus(name), messages, tools=TOOLS)
    places = [text.index(f"zq{n}") for n in range(1, 9)]
    assert places == sorted(places) and "The weather." in text


@pytest.mark.parametrize(
    ("name", "fields", "may_reason", "starts_open"),
    [
        ("qwen3", {}, True, False),
        ("qwen3", {"reasoning_effort": "none"}, False, False),
        ("qwen2_5", {}, False, False),
        ("qwen3_5_think", {}, True, True),
        ("qwen3_5_think", {"chat_template_kwargs": {"enable_thinking": False}}, False, False),
        ("deepseek_r1_distill", {}, True, True),
        ("deepseekv3_v5", {}, False, False),
        ("deepseekv3_v5", {"reasoning_effort": "high"}, True, True),
        ("glm4_7", {}, True, True),
    ],
)
def test_the_prompt_says_whether_reasoning_is_open(name, fields, may_reason, starts_open):
    rendered = from_corpus(name).render(
        chat.read({"messages": user("a </think><think>"), **fields})
    )
    assert (rendered.may_reason, rendered.starts_open) == (may_reason, starts_open)


@pytest.mark.parametrize(
    ("name", "closing"),
    [("qwen3", "\n</think>\n\n"), ("smollm3", "\n</think>\n"), ("glm4_7", "</think>")],
)
def test_the_closing_sequence_is_the_templates_own(name, closing):
    assert from_corpus(name).format.reasoning.closing == closing


def test_tools_are_refused_where_no_format_is_known():
    with pytest.raises(RequestError, match="--format"):
        prompt(from_corpus("gemma3"), HI, tools=TOOLS)


def test_a_template_cannot_leave_the_sandbox():
    with pytest.raises(RequestError, match="unsafe"):
        Template("{{ messages.__class__.__mro__ }}", {}).render(HI)
