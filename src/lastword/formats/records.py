"""The known formats. A family needs a record only if its template does not show how it writes."""

from lastword.core.errors import ModelError
from lastword.core.syntax import (
    INDEX,
    NAME,
    PYTHON,
    TYPE,
    Body,
    CallSyntax,
    Channels,
    Format,
    Literals,
    ReasoningSyntax,
    Tags,
    Wrapper,
)

THINK = ReasoningSyntax("<think>", "\n</think>\n\n")
REASONINGS = (
    THINK,
    ReasoningSyntax("[THINK]", "[/THINK]"),
    ReasoningSyntax("◁think▷", "◁/think▷"),
    ReasoningSyntax("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningSyntax("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),
    ReasoningSyntax("Here is my thought process:\n", "\n\nHere is my response:\n"),
)
"""Those that a template may mention, and yet never write."""

_NAME_CHARACTERS = r"[\w.:/-]+"
_JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")

_RECORDS = (
    Format(
        "hermes",
        THINK,
        CallSyntax(
            opener="<tool_call>",
            before_name='\n{"name": "',
            after_name='", "arguments": ',
            body=Body.OBJECT,
            after_arguments="}\n</tool_call>",
            between="\n<tool_call>",
        ),
    ),
    Format(
        "qwen3-coder",
        THINK,
        CallSyntax(
            opener="<tool_call>",
            before_name="\n<function=",
            after_name=">\n",
            body=Tags("<parameter=", ">\n", "\n</parameter>\n"),
            after_arguments="</function>\n</tool_call>",
            between="\n<tool_call>",
        ),
    ),
    Format(
        "llama3",
        None,
        CallSyntax(
            opener="<|python_tag|>",
            bare=True,
            before_name='{"name": "',
            after_name='", "parameters": ',
            body=Body.OBJECT,
            after_arguments="}",
            between="; ",
        ),
    ),
    Format(
        "mistral",
        ReasoningSyntax("[THINK]", "[/THINK]"),
        CallSyntax(
            opener="[TOOL_CALLS]",
            before_name="",
            after_name="[ARGS]",
            body=Body.JSON,
            after_arguments="",
            between="[TOOL_CALLS]",
        ),
    ),
    Format(
        "mistral-nemo",
        None,
        CallSyntax(
            opener="[TOOL_CALLS]",
            head="[",
            before_name='{"name": "',
            after_name='", "arguments": ',
            body=Body.OBJECT,
            after_arguments="}",
            between=", ",
            closer="]",
        ),
    ),
    Format(
        "deepseek",
        THINK,
        CallSyntax(
            opener="<｜tool▁calls▁begin｜>",
            before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            after_name="\n```json\n",
            body=Body.JSON,
            after_arguments="\n```<｜tool▁call▁end｜>",
            between="\n",
            closer="<｜tool▁calls▁end｜>",
        ),
    ),
    Format(
        "deepseek-v3.1",
        ReasoningSyntax("<think>", "</think>"),
        CallSyntax(
            opener="<｜tool▁calls▁begin｜>",
            before_name="<｜tool▁call▁begin｜>",
            after_name="<｜tool▁sep｜>",
            body=Body.JSON,
            after_arguments="<｜tool▁call▁end｜>",
            between="",
            closer="<｜tool▁calls▁end｜>",
        ),
    ),
    Format(
        "glm",
        ReasoningSyntax("<think>", "</think>"),
        CallSyntax(
            opener="<tool_call>",
            before_name="",
            after_name="",
            body=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
            after_arguments="</tool_call>",
            between="<tool_call>",
        ),
    ),
    Format(
        "glm-4.5",
        ReasoningSyntax("\n<think>", "</think>\n"),
        CallSyntax(
            opener="<tool_call>",
            before_name="",
            after_name="\n",
            body=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
            after_arguments="</tool_call>",
            between="\n<tool_call>",
        ),
    ),
    Format(
        "granite-3",
        ReasoningSyntax("<think>", "</think>"),
        CallSyntax(
            opener="<|tool_call|>",
            head="[",
            before_name='{"name": "',
            after_name='", "arguments": ',
            body=Body.OBJECT,
            after_arguments="}",
            between=", ",
            closer="]",
        ),
        Wrapper("<response>", ("</response>",), is_prompted=True),
        signs=("<|tool_call|> followed by a JSON list",),
    ),
    Format(
        "gemma4",
        ReasoningSyntax("<|channel>thought\n", "\n<channel|>", recurs=True),
        CallSyntax(
            opener="<|tool_call>",
            before_name="call:",
            after_name="",
            body=Literals("{", ":", ",", "}", quote='<|"|>'),
            after_arguments="<tool_call|>",
            between="<|tool_call>",
        ),
    ),
    Format(
        "lfm2",
        ReasoningSyntax("<think>", "</think>"),
        CallSyntax(
            opener="<|tool_call_start|>",
            head="[",
            before_name="",
            after_name="",
            body=PYTHON,
            after_arguments="",
            between=", ",
            closer="]<|tool_call_end|>",
        ),
        signs=("<|tool_list_start|>", "List of tools: ["),
    ),
    Format(
        "kimi-k3",
        ReasoningSyntax("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        CallSyntax(
            opener="<|open|>tools<|sep|>",
            before_name='<|open|>call tool="',
            after_name=f'" index="{INDEX}"<|sep|>',
            body=Tags(
                '<|open|>argument key="',
                f'" type="{TYPE}"<|sep|>',
                "<|close|>argument<|sep|>",
                type_words=(*((kind, kind) for kind in _JSON_TYPES), ("integer", "number")),
            ),
            after_arguments="<|close|>call<|sep|>",
            between="",
            closer="<|close|>tools<|sep|>",
        ),
        Wrapper("<|open|>response<|sep|>", ("<|close|>response<|sep|>", "<|close|>message<|sep|>")),
    ),
    Format(
        "harmony",
        ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|>", recurs=True),
        CallSyntax(
            opener="",
            before_name="",
            after_name="",
            body=Body.JSON,
            after_arguments="",
            between="",
            has_name=False,
        ),
        channels=Channels(
            start="<|start|>assistant",
            header_ends=("<|message|>",),
            ends=("<|end|>", "<|call|>", "<|return|>"),
            recipient=rf"to=(?!user[ <])(?:functions\.)?({_NAME_CHARACTERS})",
            public=r"<\|channel\|> ?(?:final|commentary)",
            answer_headers=(
                "<|channel|>final<|message|>",
                "<|channel|>final <|constrain|>json<|message|>",
            ),
            call_headers=(
                f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
                f" to=functions.{NAME}<|channel|>commentary json<|message|>",
                f" to=functions.{NAME}<|channel|>commentary <|constrain|>json<|message|>",
            ),
        ),
    ),
    Format(
        "muse",
        ReasoningSyntax(" to=self<|message|>", "<|eom|>", recurs=True),
        CallSyntax(
            opener="<atem:function_calls>",
            before_name='\n<atem:invoke name="',
            after_name='">\n',
            body=Tags('<atem:parameter name="', '">', "</atem:parameter>\n"),
            after_arguments="</atem:invoke>",
            between="",
            closer="\n</atem:function_calls>",
        ),
        channels=Channels(
            start="<|start|>assistant",
            header_ends=("<|message|>",),
            ends=("<|eom|>", "<|eot|>"),
            recipient=rf"to=(?!(?:user|self)<)({_NAME_CHARACTERS})",
            public=r"(?:^|assistant|to=user)<\|message\|>",
            answer_headers=(" to=user<|message|>",),
            call_headers=(f" to={NAME}<|message|>",),
        ),
    ),
    Format(
        "inkling",
        ReasoningSyntax("<|content_thinking|>", "<|end_message|>", recurs=True),
        CallSyntax(
            opener="",
            before_name='{"name":"',
            after_name='","args":',
            body=Body.JSON,
            after_arguments="}",
            between="",
        ),
        channels=Channels(
            start="<|message_model|>",
            header_ends=(
                "<|content_text|>",
                "<|content_thinking|>",
                "<|content_invoke_tool_json|>",
            ),
            ends=("<|end_message|>", "<|content_model_end_sampling|>"),
            recipient=rf"({_NAME_CHARACTERS})<\|content_invoke_tool_json\|>",
            public=r"<\|content_text\|>",
            answer_headers=("<|content_text|>",),
            call_headers=(f"{NAME}<|content_invoke_tool_json|>",),
        ),
    ),
)

FORMATS = {record.name: record for record in _RECORDS}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ModelError(f"there is no format {name!r}; these exist: {', '.join(FORMATS)}")
    return FORMATS[name]
