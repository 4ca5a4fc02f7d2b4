"""What lastword makes of real chat templates: python -m benchmarks.templates FOLDER...

Each `*.jinja` file, apart from `*_training` variants, is judged on its own text:

- **Reasoning** and **calls**: the template renders a turn, and what follows its prompt is read back,
  whole and cut in two at every position. Where it never writes one, the detected format does, and
  the table says "ours".
- **Text**: several awkward conversations are rendered, and every word in them must reach the prompt.

There is no tokenizer, so markers are matched as text, as they are in an upstream's raw text.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from lastword.core.errors import ModelError, RequestError
from lastword.core.events import Cause, Ending
from lastword.core.fold import Fold
from lastword.core.markup import Markup
from lastword.core.request import ToolCall
from lastword.core.turn import Turn
from lastword.formats.conversation import Conversations
from lastword.formats.derivation import common_start
from lastword.formats.template import Template
from lastword.protocols import chat

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
QUESTION, THOUGHT, ANSWER = "What is the weather?", "Private musing.", "It is mild."
USER = {"role": "user", "content": QUESTION}
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Which."},
    "hot": {"type": "boolean"},
}
TOOLS = [
    {"name": "get_weather", "parameters": {"type": "object", "properties": PROPERTIES}},
    {"name": "get_time", "description": "The time."},
]
TOOLS = [{"type": "function", "function": function} for function in TOOLS]
CALLS = [("get_weather", {"city": "Å 12, <b>", "days": [1, 20], "hot": True}), ("get_time", {})]
ON = {"enable_thinking": True, "thinking": True}
MENTIONS_REASONING = re.compile(r"<think>|\[THINK\]|BEGIN FINAL RESPONSE|inner_prefix")
TOKEN = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|</s>|\[/?INST\]")


class Verdict(NamedTuple):
    format: str
    reasoning: str
    tools: str
    text: str


def say(role, number):
    return {"role": role, "content": f"word{number}x"}


def calling(calls, text="", *, as_text=True):
    listed = [
        {
            "id": f"call0000{index}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(values) if as_text else values},
        }
        for index, (name, values) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "tool_calls": listed}


def result(index, number):
    return say("tool", number) | {"tool_call_id": f"call0000{index}"}


CHATS = [
    [say(role, number) for number, role in enumerate(roles.split())]
    for roles in (
        "user",
        "system user assistant user",
        "system system user user assistant assistant user",
        "user assistant system user",
        "user assistant user system",
    )
]
TWO_CALLS = [("get_weather", {"city": f"word{number}x"}) for number in (2, 3)]
TOOL_LOOP = [
    say("system", 0),
    say("user", 1),
    calling(TWO_CALLS, "word4x"),
    result(0, 5),
    result(1, 6),
]
TOOL_CHATS = [TOOL_LOOP, [*TOOL_LOOP, say("assistant", 7), say("user", 8)]]


def read(pieces, request, markup):
    events = []
    turn = Turn(0, request, markup, events)
    for piece in pieces:
        turn.write(piece)
    turn.end(Ending(Cause.END_OF_TURN))
    (fold := Fold(1)).add(events)
    if fold.error:
        return "", fold.error.message, []
    reply = fold.result()
    return reply.reasoning, reply.text, [(call.name, call.parsed()) for call in reply.tool_calls]


class Subject:
    def __init__(self, source):
        self.template = Template(source, NAMED)
        special = set(TOKEN.findall(source))
        self.conversations = Conversations(self.template, (), special)
        self.format = self.conversations.format

    def prompt(self, messages, **fields):
        request = chat.read({"messages": messages, **fields})
        return request, self.conversations.render(request)

    def raw(self, message, tools=(), **arguments):
        """What the template writes after the question. Some insist on more keys in a tool."""
        filled = [
            {"description": "", "parameters": {"type": "object", "properties": {}}}
            | each["function"]
            for each in tools
        ]
        declared = json.loads(json.dumps([{"type": "function", "function": f} for f in filled]))
        try:
            text = self.template.render([USER, message], declared, arguments=arguments)
        except RequestError:
            return ""
        return text.rpartition(QUESTION)[2]

    def read_back(self, turn, *, is_own, **fields):
        """The reasoning, answer and calls in a turn, or None if they depend on where it is cut."""
        request, rendered = self.prompt([USER], **fields)
        may_reason, starts_open = rendered.may_reason, rendered.starts_open
        if is_own:
            prompt = "".join(rendered.pieces).rpartition(QUESTION)[2]
            shared = common_start(prompt, turn)
            turn = turn.removeprefix(shared)
            if prompt.removeprefix(shared).strip() and self.format.reasoning:
                # History has not kept the marker with which the prompt opens reasoning.
                starts_open = turn.startswith((THOUGHT, self.format.reasoning.closer))
                may_reason = True
        markup = Markup.of(request, self.format, may_reason=may_reason, starts_open=starts_open)
        whole = read([turn], request, markup)
        cuts = (read([turn[:at], turn[at:]], request, markup) for at in range(1, len(turn)))
        return whole if all(each == whole for each in cuts) else None

    def is_only_the_end(self, text):
        """Whether some text is no more than the end of a turn, at which a model would be stopped."""
        end = self.raw({"role": "assistant", "content": ANSWER}).rpartition(ANSWER)[2]
        first = TOKEN.match(text.strip())
        return text.strip() in end or bool(first and (first[0] in end or first[0] == text.strip()))

    def reasoning(self):
        keys = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
        turn = self.raw({"role": "assistant", "content": ANSWER} | keys, **ON)
        if self.conversations.would_leak_reasoning:
            return "refused"
        is_own, syntax = THOUGHT in turn, self.format.reasoning
        if not is_own and not syntax:
            return "LEAKS" if MENTIONS_REASONING.search(self.template.source) else "-"
        fields = {"reasoning_effort": "high"}
        if not is_own:
            opening = "" if self.prompt([USER], **fields)[1].starts_open else syntax.opening
            turn = opening + THOUGHT + syntax.closing + ANSWER
        reasoning, answer, _ = self.read_back(turn, is_own=is_own, **fields) or ("", "", [])
        before, found, after = answer.partition(ANSWER)
        is_clean = found and not before.strip() and self.is_only_the_end(after)
        if reasoning.strip() == THOUGHT and is_clean:
            return "split" if is_own else "split (ours)"
        return "LEAKS"

    def own_calls(self):
        """A turn of calls as the template writes it, and those calls."""
        for calls in (CALLS, CALLS[:1]):
            for as_text in (False, True):
                for no_text in ("", None):
                    turn = self.raw(calling(calls, no_text, as_text=as_text), TOOLS, **ON)
                    if "12," in turn and all(name in turn for name, _ in calls):
                        return turn, calls
        return "", CALLS

    def tools(self):
        turn, calls = self.own_calls()
        is_own = bool(turn)
        if not self.format.calls:
            lists_tools = re.search(r"\btools\b|\bfunctions\b", self.template.source)
            return "REFUSED" if is_own or lists_tools else "-"
        if not is_own:
            turn = self.format.write_calls([ToolCall("", n, json.dumps(v)) for n, v in calls])
        try:
            _, answer, found = self.read_back(
                turn, is_own=is_own, tools=TOOLS, reasoning_effort="high"
            ) or ("", "", [])
            prompts = ["".join(self.prompt(each, tools=TOOLS)[1].pieces) for each in TOOL_CHATS]
        except RequestError:
            return "REFUSED"
        if found != calls or not self.is_only_the_end(answer) or "get_time" not in prompts[0]:
            return "WRONG"
        return "work" if is_own else "work (ours)"

    def text(self):
        chats = [(messages, {}) for messages in CHATS]
        chats += [(messages, {"tools": TOOLS}) for messages in TOOL_CHATS if self.format.calls]
        verdict = "kept"
        for messages, fields in chats:
            try:
                prompt = "".join(self.prompt(messages, **fields)[1].pieces)
            except RequestError:
                verdict = "kept, some refused"
                continue
            if not all(word in prompt for word in re.findall(r"word\dx", json.dumps(messages))):
                return "DROPPED"
        return verdict


def judge(path):
    try:
        subject = Subject(path.read_text(encoding="utf-8-sig"))
        subject.prompt([USER])
    except (ModelError, RequestError):  # Such as one for speech, which is not for chat at all.
        return Verdict("-", "-", "-", "cannot chat")
    return Verdict(subject.format.name, subject.reasoning(), subject.tools(), subject.text())


def templates_in(folder):
    return [path for path in sorted(folder.glob("*.jinja")) if not path.stem.endswith("_training")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    for folder in parser.parse_args().folders:
        verdicts = {path.stem: judge(path) for path in templates_in(folder)}
        if not verdicts:
            raise SystemExit(f"{folder} has no .jinja files")
        print(f"\n{folder}: {len(verdicts)} templates\n")
        print("| Template | Format | Reasoning | Tools | Text |\n|---|---|---|---|---|")
        for name, verdict in verdicts.items():
            print(f"| {' | '.join([name, *verdict])} |")
        print()
        for column in Verdict._fields[1:]:
            counts = Counter(getattr(verdict, column) for verdict in verdicts.values())
            del counts["-"]
            print(f"{column}: {', '.join(f'{n} {word}' for word, n in counts.most_common())}")


if __name__ == "__main__":
    main()
