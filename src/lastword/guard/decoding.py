"""Text as its reader will see it, with a way back from each position to the text as it was written.

`Ada\\n4111` in JSON, `ada%40example.org` in a URL and a number spaced with U+00A0 all hide a value
from a detector that reads them as written. So a text has two views:

- The *literal* view is the text itself; or if the text is known to be JSON, its strings unescaped.
- The *decoded* view also undoes backslash escapes at any depth of nesting, percent escapes and
  colour codes. It has plain spaces, dashes and digits, composed accents, and nothing invisible.

The decoded view guesses: it reads the `\\t` of `C:\\temp` as a tab. So detectors that look for an
operator's own strings read both views. Neither view depends on how the text was cut into pieces,
since an end that may be the start of an escape is held until it is decided.
"""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

_HEX = "[0-9a-fA-F]"


class _Rule:
    def __init__(
        self, trigger: str, whole: str, unfinished: str, read: Callable[[str], str]
    ) -> None:
        """Every match holds the `trigger`. `unfinished` covers at least every start of one."""
        self.trigger = re.compile(trigger).search
        self.at_end = re.compile(whole)
        self.so_far = re.compile(rf"(?P<unfinished>{unfinished})\Z|{whole}")
        self.read = read


def _backslash_rule(backslashes: str, letters: str) -> _Rule:
    pair = f"u[dD][89abAB]{_HEX}{{2}}{backslashes}u[dD][c-fC-F]{_HEX}{{2}}"
    whole = f"{backslashes}(?:{pair}|u{_HEX}{{4}}|[{letters}])"
    return _Rule(r"\\", whole, r"\\[\\u0-9a-fA-F]{0,42}", _unescaped)


def _unescaped(escape: str) -> str:
    if not escape.strip("\\"):
        return "\\"
    character: str = json.loads('"' + re.sub(r"\\+", r"\\", escape) + '"')
    return "\ufffd" if "\ud800" <= character <= "\udfff" else character


def _unquoted(escape: str) -> str:
    once = re.sub("%(?:25)+(?=..)", "%", escape)
    try:
        return unquote(once, errors="strict")
    except UnicodeDecodeError:
        return escape


def _plain(text: str) -> str:
    if text.startswith("\x1b") or unicodedata.category(text) == "Cf":
        return ""
    if text.isdecimal():
        return str(int(text))
    if text.isspace():
        return " "
    return unicodedata.normalize("NFKC", text) if text >= "\uff01" else "-"


_PERCENT = "%(?:25){0,2}"
_CONTINUATION = f"{_PERCENT}[89abAB]{_HEX}"
_UNUSUAL = (
    "\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000"  # Spaces.
    "\u2010-\u2015\u2212\ufe58\ufe63"  # Dashes.
    "\u00ad\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff"  # Invisible.
    # Full-width forms, apart from the marks that end a Chinese or Japanese sentence.
    "\uff05\uff08\uff09\uff0b\uff0d-\uff1a\uff20-\uff3a\uff3f\uff41-\uff5a"
)
_ACCENT = "[\u0300-\u036f\u3099\u309a]"

_COLOUR_CODE = r"\x1b\[[0-9;:]{0,32}[mK]"
_UNUSUAL_CHARACTER = rf"[{_UNUSUAL}]|(?![0-9])\d"
_LETTER = r"[^\W\d_]"

_JSON_ESCAPES = _backslash_rule(r"\\", r'"/bfnrt\\')
_NESTED_ESCAPES = _backslash_rule(r"\\{1,16}+", '"/bfnrt')
_PERCENT_ESCAPES = _Rule(
    "%",
    f"{_PERCENT}(?:[0-7]{_HEX}|[cdCD]{_HEX}{_CONTINUATION}"
    f"|[eE]{_HEX}(?:{_CONTINUATION}){{2}}|[fF][0-4](?:{_CONTINUATION}){{3}})",
    "%[%0-9a-fA-F]{0,28}",
    _unquoted,
)
_LOOKALIKES = _Rule(
    r"[^\x00-\x1a\x1c-\x7f]",
    f"{_COLOUR_CODE}|{_UNUSUAL_CHARACTER}",
    r"\x1b(?:\[[0-9;:]{0,32})?",
    _plain,
)
_ACCENTS = _Rule(
    rf"{_ACCENT}|{_LETTER}\Z",
    f"{_LETTER}{_ACCENT}{{1,8}}",
    f"{_LETTER}{_ACCENT}{{0,8}}",
    lambda letter: unicodedata.normalize("NFC", letter),
)


class _Change(NamedTuple):
    """One replacement: where it lies in what a stage gave, and in what the stage was given."""

    start: int
    end: int
    source_start: int
    source_end: int


class _Stage:
    """One rule, applied to a growing text."""

    def __init__(self, rule: _Rule) -> None:
        self.changes: list[_Change] = []
        self._rule = rule
        self._held = ""
        self._consumed = 0

    def push(self, text: str, *, final: bool) -> str:
        if not self._held and not self._rule.trigger(text):
            self._consumed += len(text)
            return text
        text, pieces, copied = self._held + text, list[str](), 0
        end = len(text)
        for match in (self._rule.at_end if final else self._rule.so_far).finditer(text):
            if match.lastgroup == "unfinished":
                end = match.start()
            elif (read := self._rule.read(match[0])) != match[0]:
                pieces += text[copied : match.start()], read
                copied = match.end()
                self._note(self._consumed + match.start(), self._consumed + copied, len(read))
        self._held = text[end:]
        self._consumed += end
        return "".join([*pieces, text[copied:end]])

    def source_start(self, position: int) -> int:
        """Where the character at a position came from. What was removed before it is passed over."""
        index = bisect_right(self.changes, position, key=lambda change: change.start)
        if not index:
            return position
        change = self.changes[index - 1]
        return change.source_start if position < change.end else self._after(change, position)

    def source_end(self, position: int) -> int:
        """Where the character before a position ended."""
        index = bisect_left(self.changes, position, key=lambda change: change.start)
        if not index:
            return position
        change = self.changes[index - 1]
        return self._after(change, max(position, change.end))

    @staticmethod
    def _after(change: _Change, position: int) -> int:
        return change.source_end + position - change.end

    def _note(self, source_start: int, source_end: int, length: int) -> None:
        shift = self.changes[-1].end - self.changes[-1].source_end if self.changes else 0
        start = source_start + shift
        self.changes.append(_Change(start, start + length, source_start, source_end))


class View:
    """Maps the positions of one view back to the text as it was written."""

    def __init__(self, stages: Sequence[_Stage]) -> None:
        self._stages = stages[::-1]

    def start(self, position: int) -> int:
        for stage in self._stages:
            if stage.changes:
                position = stage.source_start(position)
        return position

    def end(self, position: int) -> int:
        for stage in self._stages:
            if stage.changes:
                position = stage.source_end(position)
        return position


class Decoder:
    def __init__(self, *, is_json: bool, composes: bool) -> None:
        """Unless it `composes`, accents stay apart, and a last letter need not wait for one."""
        self._exact = [_Stage(_JSON_ESCAPES)] if is_json else []
        self._guessing = [_Stage(rule) for rule in (_NESTED_ESCAPES, _PERCENT_ESCAPES, _LOOKALIKES)]
        if composes:
            self._guessing.append(_Stage(_ACCENTS))
        self.literal = View(self._exact)
        self.decoded = View(self._exact + self._guessing)
        self.views_differ = False

    def push(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """The next piece of the literal view, and of the decoded view."""
        for stage in self._exact:
            text = stage.push(text, final=final)
        literal = text
        for stage in self._guessing:
            text = stage.push(text, final=final)
            if stage.changes:
                self.views_differ = True
        return literal, text
