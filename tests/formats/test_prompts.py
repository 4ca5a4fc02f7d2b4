import json
import re

import pytest
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks import templates
from lastword import RequestError
from lastword.checkpoints import open_checkpoint
from lastword.core.request import Tool
from lastword.engine.loader import _conversations, load_tokenizer
from lastword.formats.conversation import Conversations
from lastword.formats.template import Template
from lastword.protocols import chat
from lastword.protocols.chat.reply import call_body
from lastword.settings import DEFAULT_MODEL, EngineSettings
from tests.conftest import SMALL
from tests.support.corpus import CORPUS, NAMED, from_corpus
from tests.support.scripted import make_tokenizer
from tests.support.serving import HI, tool, user
from tests.support.turns import markup_of, read_any_way

REAL = [SMALL, DEFAULT_MODEL, "HuggingFaceTB/SmolLM3-3B"]
GRANITE_3 = "ibm-granite/granite-3.3-2b-instruct"
PROPERTIES = {"city": {"type": "string", "description": "Où?"}, "days": {"type": "array"}}
TOOLS = [tool("get_weather", PROPERTIES, description="The weather.")]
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
    "lfm2_2_5_v5": "lfm2",
    "lfm2": "lfm2",
    "deepseekv4_1_flash": "derived",
    "olmo3_instruct": "derived",
    "minicpm5": "derived",
}
MORE_FORMATS = {
    "gptoss": "harmony",
    "muse_glimmer_v2": "muse",
    "inkling": "inkling",
    "gemma4_v10": "gemma4",
    "olmo3_think": "none",
    "smolvlm": "none",
    "llava_next": "none",
}
"""These reorder a tool loop, or have none."""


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
        if "Größe" not in expected[0][0]:  # It wants parts, and is not given them there.
            continue
        assert Template(source, NAMED).render(CHAT, TOOLS, open_turn=True) == expected[0][0], (
            path.name
        )
        compared += 1
    assert compared > 100


@pytest.mark.parametrize("name", FORMAT_OF | MORE_FORMATS)
def test_a_templates_own_turns_are_read_back_however_they_are_cut(name):
    verdict = templates.judge(CORPUS / f"{name}.jinja")
    assert verdict.format == (FORMAT_OF | MORE_FORMATS)[name]
    assert verdict.reasoning in ("split", "split (ours)", "-") and verdict.text == "kept"
    assert verdict.tools.startswith("work") or verdict.format == "none"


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
        ("olmo3_think", {}, True, True),
        ("gemma4_v10", {}, False, False),
        ("gemma4_v10", {"reasoning_effort": "low"}, True, False),
        ("gptoss", {}, True, False),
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


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("qwen3_8", "minimal", "low"),
        ("qwen3_8", "medium", "medium"),
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "max", "xhigh"),
        ("gptoss", "none", "low"),
        ("gptoss", "max", "high"),
        ("glm5_3", "minimal", "low"),
        ("glm5_3", "medium", "high"),
        ("mistral_medium_3_5", "low", "high"),
        ("mistral_medium_3_5", "none", "none"),
        ("muse_glimmer_v2", "low", "low"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(name, effort, shown):
    conversations = from_corpus(name)
    told = dict.fromkeys(("reasoning_effort", "reasoning_strength"), shown)
    expected = conversations.template.render(HI, open_turn=True, arguments=told)
    assert prompt(conversations, HI, reasoning_effort=effort) == expected


def test_each_harmony_call_is_a_message_that_its_own_result_follows():
    both = calling('{"city": "zq1"}', '{"city": "zq3', text="zq0") | {"reasoning_content": "hm"}
    text = prompt(from_corpus("gptoss"), [*HI, both, result("zq2"), result("zq4", 1)], tools=TOOLS)
    assert re.findall(r"zq\d", text) == [f"zq{n}" for n in range(5)]
    assert text.count("assistant to=functions.get_weather") == 2 and "analysis<|message|>hm" in text


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
@pytest.mark.parametrize("turns", [["ab"], ["a", "b"], ["ab", "ba"]])
@pytest.mark.parametrize("reused", ["call_0", ""])
def test_a_result_keeps_its_own_tool_where_call_ids_repeat(name, turns, reused):
    def rendered(id_of):
        messages = [*HI]
        for turn, tools in enumerate(turns):
            calls = [call_body(id_of(turn, each), each, "{}") for each in tools]
            messages.append({"role": "assistant", "tool_calls": calls})
            messages += [result(each) | {"tool_call_id": id_of(turn, each)} for each in tools]
        return prompt(from_corpus(name), messages, tools=[tool("a", {}), tool("b", {})])

    assert rendered(lambda *_: reused) == rendered("call_{}{}".format)


def test_gemma_goes_on_with_its_turn_after_a_call_that_had_text():
    messages = [*HI, calling('{"city": "zq1"}', text="zq0"), result("zq2")]
    text = prompt(from_corpus("gemma4_v10"), messages, tools=TOOLS)
    assert re.findall(r"zq\d", text) == ["zq0", "zq1", "zq2"] and text.endswith("<tool_response|>")


def chat_template(turn, prompt_end=""):
    source = (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|{{ m.role }}|>"
        f"{{% if m.role == 'assistant' %}}{turn}{{% else %}}{{{{ m.content }}}}{{% endif %}}<|over|>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|assistant|>{prompt_end}{{% endif %}}"
    )
    return Conversations(Template(source, NAMED), (), ())


def test_markers_that_no_record_has_are_read_from_the_template():
    record = chat_template(
        "{% if m.reasoning %}<muse>{{ m.reasoning }}</muse>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<do>{{ c.function.name }}[CALL_ID]{{ c.id }}<with>"
        "{{ c.function.arguments | tojson }}</do>{% endfor %}"
    ).format
    text = '<muse>hm</muse>ok<do>f[CALL_ID]x1<with>{"a": 1}</do><do>f<with>{}</do>'
    read = read_any_way(text, markup_of(record, [Tool("f")]))
    assert read[:3] == ("hm", "ok", [("f", '{"a": 1}'), ("f", "{}")])


def test_a_model_whose_reasoning_cannot_be_split_may_not_think():
    switch = "{% if enable_thinking is not false %}Let me see. {% endif %}"
    conversations = chat_template("{{ m.reasoning }} {{ m.content }}", switch)
    assert prompt(conversations, HI).endswith("<|assistant|>")
    for fields in ({"reasoning_effort": "low"}, {"chat_template_kwargs": {"thinking": True}}):
        with pytest.raises(RequestError, match="may not think"):
            prompt(conversations, HI, **fields)


def test_a_template_that_shows_no_text_is_refused():
    with pytest.raises(RequestError, match="drops the user's text"):
        prompt(Conversations(Template("{{ messages[0].audio }}", NAMED), (), ()), HI)


def test_a_tool_use_template_is_for_conversations_with_tools(tmp_path):
    sources = {"default": "smollm2", "tool_use": "qwen2_5"}
    named = [
        {"name": name, "template": (CORPUS / f"{file}.jinja").read_text()}
        for name, file in sources.items()
    ]
    (tmp_path / "config.json").write_text('{"vocab_size": 1}')
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    conversations = _conversations(
        open_checkpoint(str(tmp_path)), make_tokenizer(), EngineSettings()
    )
    assert "SmolLM" in prompt(conversations, HI)
    assert "You are Qwen" in prompt(conversations, HI, tools=TOOLS)


def test_granite_is_asked_to_think_even_beside_a_system_message():
    source = open_checkpoint(GRANITE_3).settings("tokenizer_config.json")["chat_template"]
    conversations = Conversations(Template(source, NAMED), (), ())
    assert conversations.format.name == "granite-3"
    assert "<think></think>" not in prompt(conversations, CHAT)
    text = prompt(conversations, CHAT, reasoning_effort="low")
    assert text.index("Be brief.") < text.index("<think></think>") < text.index("Größe")
