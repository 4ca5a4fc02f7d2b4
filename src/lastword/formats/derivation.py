"""A call syntax, read from a sample turn that a template has written.

The sample has two calls with two arguments each, and every name, key and value in it is a sentinel.
So whatever stands between the sentinels is markup. Comparing what comes before the first call,
between the two and after the last tells a call's own markup from that of the whole run:

    <calls>⏎<call name="   A">…   </call>⏎<call name="   B">…   </call>⏎</calls>
    └──── before ──────┘          └──── between ─────┘          └─── after ────┘

`between` starts as `after` does, and that is the end of a call. It ends as `before` does, and that
is the start of one. What is left of `before` and `after` opens and closes the run.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lastword.core.request import ToolCall
from lastword.core.schemas.alternatives import type_of
from lastword.core.syntax import ID, INDEX, MARKER, PYTHON, TYPE, Body, CallSyntax, Literals, Tags

_KEYS, _VALUES = ("zq_k1", "zq_k2"), ("zq_v1", "zq_v2")
_ARGUMENTS = json.dumps(dict(zip(_KEYS, _VALUES, strict=True)))
SAMPLE = (
    ToolCall("zqid1abcd", "zq_tool", _ARGUMENTS),
    ToolCall("zqid2abcd", "zq_next", _ARGUMENTS),
)

_LEXEME = re.compile(r'<[^<>]*>|<[^\s<>"=]+=?|\[/?[A-Z_]+\]|\w+|.', re.DOTALL)
_CALL_NUMBER = re.compile(r"(?<!\w)[012](?!\w)")
_LABEL = re.compile(f"(?:\\[[A-Z_]+\\]|<[^<>]+>|:)[{ID}{INDEX}]")
_JSON = re.compile(r'\{\s*"zq_k1"\s*:\s*"zq_v1"\s*,\s*"zq_k2"\s*:\s*"zq_v2"\s*\}')
_PYTHON = re.compile(r"""\(zq_k1=(['"])zq_v1\1, ?zq_k2=\1zq_v2\1\)""")
_RAW_QUOTES = re.compile(r"\{zq_k1:(<[^<>]+>)zq_v1\1,zq_k2:\1zq_v2\1\}")
_TAGGED = re.compile(r"(.+)zq_k1(.+)zq_v1(.+)zq_k2\2zq_v2", re.DOTALL)
_OF_EACH_TYPE: tuple[Any, ...] = ("a", 7, 7.5, True, None, [], {})

Render = Callable[[Sequence[ToolCall]], str]
"""Gives the text of a turn that makes some calls, from the first call's markup on."""


class _Call(NamedTuple):
    """What one call of the sample shows."""

    after_name: str
    body: Body | Tags | Literals
    rest: str
    """All that follows its arguments, up to the next call's name."""


def lexemes(text: str) -> list[str]:
    """Markup is compared in these pieces, so that no tag or word is ever cut in two."""
    return _LEXEME.findall(text)


def common_start(*texts: str) -> str:
    return "".join(os.path.commonprefix([lexemes(text) for text in texts]))  # noqa: RUF071


def common_end(*texts: str) -> str:
    backwards = [lexemes(text)[::-1] for text in texts]
    return "".join(reversed(os.path.commonprefix(backwards)))  # noqa: RUF071


def through_first_marker(text: str) -> str:
    found = MARKER.search(text)
    return text[: found.end()] if found else text


def derived_calls(render: Render, *, several: bool) -> CallSyntax | None:
    """None if the arguments are in no notation that we have. The caller checks the result."""
    text = render(SAMPLE if several else SAMPLE[:1])
    text = re.sub("|".join(call.id for call in SAMPLE), ID, text)
    before, *parts = re.split("|".join(call.name for call in SAMPLE), _CALL_NUMBER.sub(INDEX, text))
    calls = [call for part in parts if (call := _call_in(part))]
    if not calls or len(calls) != len(parts):
        return None
    syntax = _run_of(before.lstrip(), calls)
    if syntax and isinstance(tags := syntax.body, Tags):
        return replace(syntax, body=_with_escape(_with_type_words(tags, render), render))
    return syntax


def _call_in(text: str) -> _Call | None:
    """`text` starts just after a call's name."""
    if found := _JSON.search(text):
        return _Call(text[: found.start()], Body.JSON, text[found.end() :])
    if found := _PYTHON.match(text):
        return _Call("", PYTHON, text[found.end() :])
    if found := _RAW_QUOTES.match(text):
        return _Call("", Literals("{", ":", ",", "}", found[1]), text[found.end() :])
    if not (found := _TAGGED.match(text)):
        return None
    before_first, before_value, before_second = found.groups()
    before_key = common_end(before_first, before_second)
    after_value, rest = before_second.removesuffix(before_key), text[found.end() :]
    if not (before_key.strip() and after_value.strip() and rest.startswith(after_value)):
        return None
    tags = Tags(before_key, before_value, after_value)
    return _Call(before_first.removesuffix(before_key), tags, rest.removeprefix(after_value))


def _run_of(before: str, calls: list[_Call]) -> CallSyntax | None:
    first, after = calls[0], calls[-1].rest
    # A template that writes only one call is taken to repeat it whole.
    middle = first.rest if len(calls) > 1 else after + before
    after_arguments = common_start(middle, after)
    middle, closer = middle.removeprefix(after_arguments), after.removeprefix(after_arguments)
    before_name = common_end(before, middle)
    start, between = before.removesuffix(before_name), middle.removesuffix(before_name)
    opener, *head = lexemes(start or before_name) or [""]
    if not opener.startswith(("<", "[")) or len(opener) < 3:
        return None  # Nothing would tell a call from an answer.
    closer = through_first_marker(closer)  # Anything more is the end of the turn.
    if not start:  # Each call has an opener of its own, and nothing closes the run.
        before_name, between, head, closer = "".join(head), between + opener, [], ""
    label = found[0] if (found := _LABEL.match(first.after_name)) else ""
    after_name = first.after_name.removeprefix(label)
    is_object = before_name.strip() == '{"name": "' and after_name == '", "arguments": '
    body = Body.OBJECT if is_object else first.body
    return CallSyntax(
        opener,
        before_name,
        after_name,
        body,
        after_arguments,
        between,
        "".join(head),
        closer,
        label,
    )


def _after_key(render: Render, value: Any) -> str:
    call = ToolCall(SAMPLE[0].id, SAMPLE[0].name, json.dumps({_KEYS[0]: value}))
    return render([call]).partition(_KEYS[0])[2]


def _with_type_words(tags: Tags, render: Render) -> Tags:
    """Some templates say what type a value has, in the markup before it."""
    of_number = _after_key(render, 7)
    if of_number.startswith(tags.before_value):
        return tags
    lead = common_start(tags.before_value, of_number)
    words = {
        type_of(value): re.findall(r"\w*", _after_key(render, value).removeprefix(lead))[0]
        for value in _OF_EACH_TYPE
    }
    rest = tags.before_value.removeprefix(lead + words["string"])
    return replace(tags, before_value=lead + TYPE + rest, type_words=tuple(words.items()))


def _with_escape(tags: Tags, render: Render) -> Tags:
    """Some enclose a string that holds markup."""
    value = "zq<&\nzq"
    before, found, after = _after_key(render, value).partition(value)
    opener = before.removeprefix(tags.before_value)
    closer = after.partition(tags.after_value)[0]
    return replace(tags, escape=(opener, closer)) if found and opener and closer else tags
