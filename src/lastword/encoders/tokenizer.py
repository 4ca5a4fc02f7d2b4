"""Texts to an encoder's tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import tokenizers

from lastword.checkpoints.checkpoint import Array
from lastword.core.errors import ModelError
from lastword.runners.encoding import Tokens

_AT_ONCE = 64
"""Texts in one call of the tokenizer, whose results take a hundred bytes a token."""
_GENEROUS_TOKEN = 16
"""Characters. Hardly any text averages more for each token."""


class Frame(NamedTuple):
    """The special tokens around one text or two, as in `[CLS] query [SEP] document [SEP]`."""

    specials: list[Array]
    """Those before the first text, and those after each."""
    special_types: list[Array]
    text_types: list[int]

    @classmethod
    def of(cls, sample: tokenizers.Encoding, texts: int) -> "Frame":
        specials: list[list[int]] = [[]]
        special_types: list[list[int]] = [[]]
        text_types = []
        rows = zip(sample.special_tokens_mask, sample.ids, sample.type_ids, strict=True)
        for is_special, run in groupby(rows, lambda row: row[0]):
            _, ids, types = map(list, zip(*run, strict=True))
            if is_special:
                specials[-1], special_types[-1] = ids, types
            else:
                text_types.append(types[0])
                specials.append([])
                special_types.append([])
        if len(text_types) < texts:  # Nothing stands between the two.
            text_types.append(text_types[0])
            specials.insert(1, [])
            special_types.insert(1, [])
        return cls(_arrays(specials), _arrays(special_types), text_types)

    @property
    def size(self) -> int:
        return sum(map(len, self.specials))

    def around(self, *texts: Array) -> Tokens:
        ids, types = [self.specials[0]], [self.special_types[0]]
        for index, text in enumerate(texts):
            ids += text, self.specials[index + 1]
            types += (
                np.full(len(text), self.text_types[index], np.int32),
                self.special_types[index + 1],
            )
        return Tokens(np.concatenate(ids), np.concatenate(types))

    def within(self, ids: Array) -> Array | None:
        """The text of ids that this frame is around, or None if it is not."""
        before, after = self.specials
        text = ids[len(before) : len(ids) - len(after)]
        return text if np.array_equal(self.around(text).ids, ids) else None


def _arrays(lists: list[list[int]]) -> list[Array]:
    return [np.array(each, np.int32) for each in lists]


BARE = Frame(_arrays([[], []]), _arrays([[], []]), [0])


class Head(NamedTuple):
    """A text's first tokens."""

    ids: Array
    length: int
    """That of the whole text. If not all of it was read, this is an estimate."""


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, size: int, *, reads_specials: bool) -> None:
        """Unless it `reads_specials`, a text that spells `[SEP]` gets the tokens of that spelling."""
        inner.no_truncation()
        inner.no_padding()
        if inner.get_vocab_size(with_added_tokens=False) > size:
            raise ModelError("the tokenizer has more tokens than the model")
        self.inner, self.size = inner, size
        self.single = Frame.of(inner.encode("a"), 1)
        self.pair = Frame.of(inner.encode("a", "b"), 2)
        inner.encode_special_tokens = not reads_specials

    def heads(self, texts: Sequence[str], limit: int) -> Iterator[Head]:
        """Each has all its text's tokens, or else more than `limit`. No special token is added."""
        for start in range(0, len(texts), _AT_ONCE):
            whole = texts[start : start + _AT_ONCE]
            parts = [self._enough_of(text, limit) for text in whole]
            for text, part, ids in zip(whole, parts, self._encode(parts), strict=True):
                yield Head(ids, len(ids) * len(text) // len(part) if part else len(ids))

    def _enough_of(self, text: str, limit: int) -> str:
        """Tokenizing costs far more than a text's size, so it stops once that is clearly too long."""
        size = _GENEROUS_TOKEN * (limit + _AT_ONCE)
        while size < len(text) and len(self._encode([text[:size]])[0]) < 2 * limit:
            size *= 4
        return text[:size]

    def _encode(self, texts: Sequence[str]) -> list[Array]:
        encodings = self.inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]
