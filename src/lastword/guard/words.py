"""Words and phrases, in any letter case and any Unicode spelling."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from lastword.core.errors import LastwordError
from lastword.core.events import Detection
from lastword.core.matcher import Matcher
from lastword.guard.detector import found

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff"
_UNSPACED += "\u2e80-\ua4cf\uf900-\ufaff\U00020000-\U0003ffff"
"""Scripts in which a word need not have a space, or anything else, at its edges."""
_LETTER = rf"[^\W_{_UNSPACED}]"
_MARKS = "[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0903\u093a-\u094f\u3099\u309a]"
_IN_WORD = re.compile(f"{_LETTER}|{_MARKS}")
_MARK = re.compile(_MARKS)
_SPACES = str.maketrans(dict.fromkeys("\t\n\r\f\v\x1c\x1d\x1e\x1f", " "))
_IRREGULAR = r"(?:[\s\x80-\U0010ffff]{2,}|[^\x00-\x7f])"
_IRREGULAR_RUN = re.compile(rf"{_IRREGULAR}(?:.{{0,32}}{_IRREGULAR})*+")
"""Between these runs, each character folds to exactly one, so that text is folded in bulk."""


@lru_cache(maxsize=1 << 16)
def _fold(character: str) -> str:
    if unicodedata.category(character) == "Cf":  # Invisible, such as a zero-width space.
        return ""
    plain = unicodedata.normalize("NFKD", character).casefold()
    return " " if character.isspace() else unicodedata.normalize("NFKD", plain)


def _folded(text: str) -> tuple[str, Sequence[int]]:
    """The text for comparing, and for each of its characters and its end, where that came from."""
    if text.isascii():
        folded = text.lower().translate(_SPACES)
        if "  " not in folded:
            return folded, range(len(text) + 1)
    pieces, sources, done = list[str](), list[int](), 0
    for run in _IRREGULAR_RUN.finditer(text):
        pieces.append(text[done : run.start()].lower().translate(_SPACES))
        sources += range(done, run.start())
        each_folded, last, done = [], "", run.end()
        for piece in map(_fold, run[0]):  # A run of whitespace is one space.
            each_folded.append("" if piece == last == " " else piece)
            last = piece or last
        pieces += each_folded
        sources += [index for index, piece in enumerate(each_folded, run.start()) for _ in piece]
    pieces.append(text[done:].lower().translate(_SPACES))
    sources += range(done, len(text) + 1)
    return "".join(pieces), sources


class WordList:
    def __init__(self, words: Sequence[str], key: str) -> None:
        folded = {_folded(" ".join(word.split()))[0] for word in words}
        if not all(word.strip() for word in folded):
            raise LastwordError(f"in the settings, {key} has a word with no visible character")
        edge = rf"(?<!{_LETTER})(?<!{_MARKS})|(?!{_LETTER})"
        self.matcher = Matcher(sorted(folded, key=len, reverse=True), where=edge)
        self.shorter = {
            word: [word[:size] for size in range(len(word), 0, -1) if word[:size] in folded]
            for word in folded
        }


class WordScanner:
    """Holds back only the start of a listed word."""

    def __init__(self, words: WordList) -> None:
        self.settled = 0
        self._words = words
        self._held = ""
        self._before = " "
        """The folded character before what is held."""

    def push(self, text: str) -> list[Detection]:
        return self._scan(self._held + text, final=False)

    def close(self, *, cut: bool) -> list[Detection]:
        return self._scan(self._held, final=True)

    def _scan(self, raw: str, *, final: bool) -> list[Detection]:
        text, sources = _folded(raw)
        text, hits, at = self._before + text, [], 1
        while True:
            at, longest = self._words.matcher.find(text, at, final=final)
            if longest is None or (at + len(longest) == len(text) and not final):
                break
            for word in self._words.shorter[longest]:
                after = text[at + len(word) : at + len(word) + 1]
                if not (_IN_WORD if _IN_WORD.match(word[-1]) else _MARK).match(after):
                    hits.append((sources[at - 1], sources[at + len(word) - 2] + 1))
                    break
            at += 1
        keep, base = sources[at - 1], self.settled
        # A character that folds to several is held whole.
        while at > 1 and sources[at - 2] == keep:
            at -= 1
        self._before, self._held, self.settled = text[at - 1], raw[keep:], base + keep
        return [found("word", "words", base + a, base + b, raw[a:b]) for a, b in hits if a < keep]
