"""Prompts that ask a model for the middle of a text, and the tokens at which that middle ends."""

import re
from dataclasses import replace

from lastword.core.request import Prompt, Request
from lastword.core.token_turn import Vocabulary
from lastword.engine.tokenizer import Tokenizer, too_long
from lastword.formats.infill import Infill, Slot

_TELLING_CHARACTERS = 24
"""So many characters of a suffix, apart from whitespace, are unlikely to be written by chance."""
_FEWEST_CHARACTERS = 10
"""A whole suffix that has fewer, such as `});`, may well be part of the middle too."""
_LONGEST_END_TEXT = 256
_TELLING_LINES = re.compile(rf"(?:\s*\S){{1,{_TELLING_CHARACTERS}}}[^\r\n]*")


def ending_at_suffix(request: Request) -> Request:
    """A weak model misses the end of the middle, and writes the suffix again. That ends it too."""
    opening = _TELLING_LINES.match(request.input.suffix[:_LONGEST_END_TEXT])
    is_telling = opening and len("".join(opening[0].split())) >= _FEWEST_CHARACTERS
    if (
        not (opening and is_telling)
        or request.generation.ignore_eos
        or request.generation.constraint
    ):
        return request
    return request.with_generation(end_text=opening[0])


class Infiller:
    def __init__(self, infill: Infill, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._infill, self._tokenizer = infill, tokenizer
        named = {tokenizer.added.get(each) for each in (*infill.markers, *infill.enders)}
        controls = {*vocabulary.special, *(token for token in named if token is not None)}
        self.vocabulary = replace(vocabulary, eos=controls, special=controls)
        """No control token can be part of a file. Whichever the model writes, the middle is over."""
        spellings = (text for text, token in tokenizer.added.items() if token in controls)
        self._controls = re.compile("|".join(re.escape(s) for s in spellings if len(s) > 1))

    def prompt(self, prefix: Prompt, suffix: str, limit: int, *, add_special: bool) -> list[int]:
        tokenizer = self._tokenizer
        tokens = tokenizer.encode("", add_special_tokens=add_special)
        for part in self._infill.layout:
            if isinstance(part, str):
                tokens.append(tokenizer.added[part])
            elif part is Slot.SUFFIX:  # The empty piece keeps a tokenizer from adding a space.
                tokens += tokenizer.encode_prompt(["", *self._pieces(suffix)], limit)
            elif isinstance(prefix, str):
                tokens += tokenizer.encode_prompt(self._pieces(prefix), limit)
            else:
                tokens += prefix
        if len(tokens) > limit:
            raise too_long(len(tokens), limit)
        return tokens

    def _pieces(self, text: str) -> list[str]:
        """A file may spell a control token. Cut after its first character, that stays text."""
        cuts = [found.start() + 1 for found in self._controls.finditer(text)]
        return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
