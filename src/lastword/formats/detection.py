"""Which format a model writes, found from sample turns that its template renders.

A record is used if it reads the template's own calls back. Otherwise the syntax is derived from the
sample, and must pass the same test. Reasoning and an answer's wrapper are read from the sample too.
Only a template that never writes calls or reasoning is judged by the markers that it mentions.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from lastword.core.markup import Markup
from lastword.core.request import ToolCall
from lastword.core.spans import SpanKind
from lastword.core.splitter import Splitter
from lastword.core.states import Malformed
from lastword.core.syntax import MARKER, CallSyntax, Format, ReasoningSyntax, Wrapper
from lastword.formats.derivation import (
    SAMPLE,
    common_end,
    common_start,
    derived_calls,
    lexemes,
    through_first_marker,
)
from lastword.formats.probes import ANSWER, THOUGHT, TOOLS, USER, Habits, Prober
from lastword.formats.records import FORMATS, REASONINGS

_ON = {"enable_thinking": True, "thinking": True}
_OFF = {"enable_thinking": False, "thinking": False}
_NAMES_THINKING = re.compile(r"think|thought|reason", re.IGNORECASE)
_OPEN_TAG = re.compile(r"<([\w:|]+)>\n*\Z")


class Detector:
    def __init__(
        self, prober: Prober, habits: Habits, tokens: Collection[str], ends: Collection[str]
    ) -> None:
        """`tokens` are the spellings of the added tokens, and `ends` of those that end a turn."""
        self._prober = prober
        self._habits = habits
        self._source = prober.template.source
        self._tokens = tokens
        self._ends = ends

    def format(self) -> Format:
        record = self._record_that_reads() if self._habits.calls else self._record_mentioned()
        if record and record.channels:
            return record
        reasoning = self._reasoning(record)
        wrapper = record.wrapper if record and record.wrapper else self._wrapper(reasoning)
        if not record:
            record = Format("none", reasoning, None, wrapper)
            derived = replace(record, name="derived", calls=self._derived_calls(record))
            record = derived if derived.calls and self._reads_back(derived) else record
        return self.fitted(replace(record, reasoning=reasoning, wrapper=wrapper))

    def fitted(self, record: Format) -> Format:
        """With the closing sequence as this template writes it, where it writes one."""
        if not (reasoning := record.reasoning) or record.channels:
            return record
        closer = re.escape(reasoning.closer)
        found = re.search(rf"{THOUGHT}(\n*{closer}\n*)zq_", self._turn(ANSWER, THOUGHT))
        found = found or re.search(rf"(\n?{closer}\n*)\Z", self._prompts[-1])
        return replace(record, reasoning=replace(reasoning, closing=found[1])) if found else record

    def shows_reasoning(self) -> bool:
        """Whether the template writes past reasoning, or has a switch for it."""
        return self._prober.has_switch or any(THOUGHT in turn for turn in self._reasoned_turns)

    def _turn(self, text: str, thought: str = "", calls: Sequence[ToolCall] = ()) -> str:
        """All that the template writes after the user's text, for one turn of the assistant."""
        message = self._prober.assistant(text, thought, calls, self._habits)
        return self._prober.after_user([USER, message], **(_ON if thought else {}))

    @cached_property
    def _prompts(self) -> list[str]:
        """With thinking on, left alone, and off."""
        return [self._prober.after_user([USER], open_turn=True, **way) for way in (_ON, {}, _OFF)]

    @cached_property
    def _reasoned_turns(self) -> list[str]:
        """Some templates keep reasoning only before an answer, and some only before calls."""
        return [self._turn(ANSWER, THOUGHT), self._turn("", THOUGHT, SAMPLE[:1])]

    @cached_property
    def head(self) -> str:
        """What comes before the assistant's own first word, however its turn goes on."""
        samples = [*self._prompts, self._turn(ANSWER), *self._reasoned_turns]
        return common_start(*filter(None, samples))

    @cached_property
    def _ending(self) -> str:
        return self._turn(ANSWER).rpartition(ANSWER)[2]

    def _own_text(self, turn: str) -> str:
        """What the model itself would write of a turn, without the end."""
        text = turn.removeprefix(self.head)
        text = text.removesuffix(common_end(text, self._ending))
        last_sentinel = max(text.rfind("zq_"), 0)
        ends = [at for end in self._ends if (at := text.find(end, last_sentinel)) >= 0]
        return text[: min(ends, default=len(text))].rstrip()

    @property
    def _sample(self) -> Sequence[ToolCall]:
        return SAMPLE if self._habits.several_calls else SAMPLE[:1]

    def _record_that_reads(self) -> Format | None:
        turn = self._turn("", calls=self._sample)
        readers = [record for record in FORMATS.values() if self._reads_back(record)]
        exact = (record for record in readers if record.write_calls(SAMPLE[:1]) in turn)
        exact_run = (record for record in readers if record.write_calls(self._sample) in turn)
        return next(exact_run, None) or next(exact, None) or next(iter(readers), None)

    def _reads_back(self, record: Format) -> bool:
        splitter = Splitter(Markup(calls=record.calls, tools=TOOLS, channels=record.channels))
        spans = splitter.push(self._own_text(self._turn("", calls=self._sample)))
        spans += splitter.close(cut=False)
        read = "".join(s.text for s in spans if s.kind in (SpanKind.NAME, SpanKind.ARGUMENTS))
        written = "".join(call.name + call.arguments for call in self._sample)
        is_same = read.replace(" ", "") == written.replace(" ", "")
        return is_same and not isinstance(splitter.state, Malformed)

    def _derived_calls(self, record: Format) -> CallSyntax | None:
        """`record` has the markup that may stand between the head and the calls."""
        others = [literal for literal in record.literals if literal.strip()]
        before_calls = re.compile("|".join([r"\s", *map(re.escape, sorted(others, key=len)[::-1])]))

        def render(calls: Sequence[ToolCall]) -> str:
            text = self._own_text(self._turn("", calls=calls))
            while found := before_calls.match(text):
                text = text[found.end() :]
            return text

        if not self._habits.calls:
            return None
        syntax = derived_calls(render, several=self._habits.several_calls)
        return syntax if syntax and syntax.opener not in self._ending else None

    def _record_mentioned(self) -> Format | None:
        def words(calls: CallSyntax) -> set[str]:
            return set(re.findall(rf"{MARKER.pattern}|<\w+=|\w+", "".join(calls.literals)))

        mentioned = [
            (len(words(record.calls)), record)
            for record in FORMATS.values()
            if record.calls and not record.channels
            if all(word in self._source for word in words(record.calls))
        ]
        signed = [r for r in FORMATS.values() if any(sign in self._source for sign in r.signs)]
        if signed:
            return signed[0]
        return max(mentioned, key=lambda pair: pair[0])[1] if mentioned else None

    def _reasoning(self, record: Format | None) -> ReasoningSyntax | None:
        known = [record.reasoning, *REASONINGS] if record and record.reasoning else REASONINGS
        turns = [turn for turn in self._reasoned_turns if THOUGHT in turn]
        if turns:
            following = turns[0].partition(THOUGHT)[2].lstrip()
            written = (each for each in known if following.startswith(each.closer))
            return next(written, None) or self._derived_reasoning(turns)
        opened = _OPEN_TAG.search(self._prompts[0])
        mentioned = (each for each in known if each.closer in self._source)
        in_tokens = (each for each in known if each.closer in self._tokens)
        if found := next(mentioned, None) or next(in_tokens, None):
            return found
        if opened and _NAMES_THINKING.search(opened[1]):
            return ReasoningSyntax(opened[0], f"</{opened[1]}>")
        return None

    def _derived_reasoning(self, turns: list[str]) -> ReasoningSyntax | None:
        """None if no markup parts the reasoning from what follows it."""
        before = turns[0].partition(THOUGHT)[0]
        opening = before.removeprefix(self.head)
        last_of_head = (lexemes(before.rstrip()) or [""])[-1]
        if not opening.strip() and _NAMES_THINKING.search(last_of_head):
            opening = before[before.rindex(last_of_head) :]
        # An answer and a call each bring markup of their own. The closing is what both have.
        afters = [turn.partition(THOUGHT)[2].partition("zq")[0] for turn in turns]
        closing = common_start(*afters) if len(afters) > 1 else through_first_marker(afters[0])
        return ReasoningSyntax(opening.lstrip(" "), closing) if closing.strip() else None

    def _wrapper(self, reasoning: ReasoningSyntax | None) -> Wrapper | None:
        before, found, after = self._turn(ANSWER).partition(ANSWER)
        opener = before.removeprefix(self.head)
        for marker in (reasoning.opener, reasoning.closer) if reasoning else ():
            opener = opener.replace(marker, "")
        closer = through_first_marker(after).strip()
        if (
            not opener.strip()
            and "END" in closer
            and before.endswith(closer.replace("END", "START"))
        ):
            opener = closer.replace("END", "START")  # The prompt has written it.
        if not (found and opener.strip() and before.startswith(self.head)):
            return None
        # Before calls, an answer may be closed by the start of a new message.
        reopening = reasoning.closer if reasoning else ""
        closers = [reopening, closer] if closer and reopening.startswith(closer) else [closer]
        return Wrapper(opener.lstrip(), tuple(filter(None, closers)))
