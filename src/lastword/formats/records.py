"""The known formats. A new family is one record here."""

from lastword.core.errors import ModelError
from lastword.core.syntax import Body, CallSyntax, Format, ReasoningSyntax, Tags

THINK = ReasoningSyntax("<think>", "\n</think>\n\n")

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
)

FORMATS = {record.name: record for record in _RECORDS}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ModelError(f"there is no format {name!r}; these exist: {', '.join(FORMATS)}")
    return FORMATS[name]
