"""How often a request gives its reply reason to repeat a cycle.

A reply may copy or convert repetitive input, be asked for 500 of something, or be held to a schema
that wants 500. Each reason is a count and not a pardon, so a model that cannot stop is still ended.
A count that is too high only ends a loop later, so every doubt is settled that way.

Nothing here runs until a reply has a run that would otherwise be a loop.
"""

import math
import re
from collections import Counter
from functools import cached_property

import msgspec

from lastword.core.request import Request

_ESCAPE = re.compile(r"\\+(?:u[0-9a-fA-F]{4}|[nrt])?")
_WORD = re.compile(r"[^\W\d]+")
_NUMBER = re.compile(r"\d+")
_DIGITS = str.maketrans("", "", "0123456789")
_WORDS_TRIED = 8
_LONG_NUMBER = 5

_QUANTITY = re.compile(r"(?<![\d.,/:-])(?:\d{1,3}(?:,\d{3})|\d{1,5})(?!\d|[.,/:-]\d)")
_YEARS = range(1501, 2100)
_INSTRUCTION_CHARACTERS = 400
"""An instruction stands at one end of a message. Numbers in between are its data."""

_SCHEMA_MINIMUM = re.compile(r'"min(?:Items|Length|Contains)":"?(\d{1,18})')
_PATTERN_MINIMUM = re.compile(r"\{(\d{1,18})[,}]")


class Expectations:
    def __init__(self, request: Request, choice: int) -> None:
        self._request = request
        self._choice = choice

    def repeats(self, cycle: str) -> int:
        # A cycle can start within a word or an escape, so only the inner words of three are whole.
        plain = _ESCAPE.sub(" ", cycle * 3)
        words, numbers = (set(kind.findall(plain)[1:-1]) for kind in (_WORD, _NUMBER))
        copied = self._copied(words or numbers or {cycle})
        # "The first 30 terms" counts numbers, and a cycle of the model's own can hold many.
        is_series = not (words or copied)
        terms = sum(len(number) >= _LONG_NUMBER for number in numbers) if is_series else 1
        asked = self._asked() // max(1, terms)
        return max(copied, self._converted(words), asked, self._required())

    def _copied(self, words: set[str]) -> int:
        """Words are counted, so that escapes, indentation and line numbers make no difference."""
        longest = sorted(words, key=lambda word: (-len(word), word))[:_WORDS_TRIED]
        return min(map(self._input.count, longest))

    def _converted(self, words: set[str]) -> int:
        """Like rows of the input may become records, which add their keys to each row's words."""
        counts = (count for own, count in self._repeated_lines if own and own <= words)
        return max(counts, default=0)

    def _asked(self) -> int:
        from_user = (m.text for m in reversed(self._request.input.messages) if m.role == "user")
        text = next(from_user, self._raw_prompt)
        ends = f"{text[:_INSTRUCTION_CHARACTERS]} {text[-_INSTRUCTION_CHARACTERS:]}"
        numbers = (int(found.replace(",", "")) for found in _QUANTITY.findall(ends))
        return max((each for each in numbers if each not in _YEARS or each % 100 == 0), default=0)

    def _required(self) -> int:
        constraint = self._request.generation.constraint
        in_patterns = [max(1, int(each)) for each in _PATTERN_MINIMUM.findall(self._schemas)]
        if constraint and constraint.kind != "json":  # Its counts may be nested.
            return math.prod(sorted(in_patterns)[-3:])
        return max([*in_patterns, *map(int, _SCHEMA_MINIMUM.findall(self._schemas))], default=0)

    @property
    def _raw_prompt(self) -> str:
        """Empty for a conversation, and for token ids."""
        prompts = self._request.input.prompts
        prompt = prompts[self._choice // self._request.generation.n] if prompts else ""
        return prompt if isinstance(prompt, str) else ""

    @cached_property
    def _schemas(self) -> str:
        constraint = self._request.generation.constraint
        of_tools = [tool.parameters for tool in self._request.callable_tools]
        return msgspec.json.encode([constraint and constraint.source, *of_tools]).decode()

    @cached_property
    def _input(self) -> str:
        messages = self._request.input.messages
        texts = [message.text for message in messages]
        texts += [call.arguments for message in messages for call in message.calls]
        return "\n".join([self._raw_prompt, self._request.input.suffix, self._schemas, *texts])

    @cached_property
    def _repeated_lines(self) -> list[tuple[set[str], int]]:
        """The words of each line that comes again, apart from its numbers, and how often it does."""
        lines = Counter(self._input.replace("\\n", "\n").translate(_DIGITS).splitlines())
        return [(set(_WORD.findall(line)), count) for line, count in lines.items() if count > 1]
