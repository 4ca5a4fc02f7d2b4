"""Cutting text into the chunks that detectors judge. Chunks join back to exactly the text."""

import re
from typing import NamedTuple

_CLOSERS = "\"')\\]”’"
_ABBREVIATIONS = r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\b(?:Mrs|e\.g|i\.e)\.)"
_EDGE = re.compile(
    rf"(?=[\r\n])|(?<=[.!?…।؟]){_ABBREVIATIONS}(?=\s)|(?<=[.!?…][{_CLOSERS}])(?=\s)"
    r"|(?<=[。！？])(?=[^。！？」』）”])|(?<=[。！？][」』）”])(?=.)"
)
"""An edge depends on one character after it, so it is the same however the text arrives."""
_VISIBLE = re.compile(r"\S")


class Chunk(NamedTuple):
    text: str
    is_forced: bool = False
    """It was cut for its length, and not where a sentence ends."""


class Sentences:
    """Whitespace between sentences starts the later one. A long one is cut at a space, if it can be."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._held = ""

    def push(self, text: str) -> list[Chunk]:
        searched, text = len(self._held), self._held + text
        chunks, start = list[Chunk](), 0
        while True:
            limit = start + self._longest
            visible = _VISIBLE.search(text, start, limit)
            edge = visible and _EDGE.search(text, max(visible.end(), searched), limit + 1)
            if edge:
                end = edge.start()
            elif len(text) > limit:
                space = text.rfind(" ", start + self._longest // 2, limit + 1)
                end = limit if space < 0 else space
            else:
                self._held = text[start:]
                return chunks
            chunks.append(Chunk(text[start:end], is_forced=not edge))
            start = end

    def close(self) -> list[Chunk]:
        return [Chunk(self._held)] if self._held else []


class Whole:
    def __init__(self) -> None:
        self._pieces: list[str] = []

    def push(self, text: str) -> list[Chunk]:
        self._pieces.append(text)
        return []

    def close(self) -> list[Chunk]:
        return [Chunk(text)] if (text := "".join(self._pieces)) else []
