"""Text to token ids, and each id's bytes."""

import json
import re
from collections.abc import Iterable, Sequence

import tokenizers

from lastword.core.errors import RequestError

_ANCHOR = "\x02"
"""A character that merges with nothing."""
_SLICE = 1 << 16


def _byte_level_table() -> dict[int, int]:
    """Byte-level BPE spells a printable byte as itself, and the rest from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return dict(enumerate((byte for byte in range(256) if byte not in printable), 0x100))


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, size: int, named: dict[str, str]) -> None:
        """`size` is the model's vocabulary, which may be padded beyond the tokenizer's."""
        self.named = named
        """The spellings of `bos_token`, `eos_token` and the like."""
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        added = {
            id_: token for id_, token in inner.get_added_tokens_decoder().items() if id_ < size
        }
        self._lacking = inner.get_added_tokens_decoder().keys() - added.keys()
        self._anchor = 0
        self.added = {token.content: id_ for id_, token in added.items()}
        self.special = {id_ for id_, token in added.items() if token.special}
        self.pieces = [b""] * size
        decoder = json.dumps(json.loads(inner.decoder.__getstate__())) if inner.decoder else ""
        table = _byte_level_table() if "ByteLevel" in decoder else None
        for spelling, id_ in inner.get_vocab(with_added_tokens=False).items():
            if id_ >= size or id_ in added:
                continue
            if table:
                self.pieces[id_] = spelling.translate(table).encode("latin-1", "replace")
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
                self.pieces[id_] = bytes.fromhex(spelling[3:5])
            else:
                self.pieces[id_] = spelling.replace("▁", " ").encode()
        for id_, token in added.items():
            is_spaces = not token.content.strip("▁")  # SentencePiece's own spelling of them.
            self.pieces[id_] = (" " * len(token.content) if is_spaces else token.content).encode()
        self.adds_space = self.decode(self.encode("a")) == " a"
        self._anchor = len(self.encode(_ANCHOR)) if self.adds_space else 0

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Gives only ids that the model has. Its tokenizer may know more, as Gemma 3's does."""
        tokens, size = self._encode(text, add_special_tokens=add_special_tokens), len(self.pieces)
        if max(tokens, default=0) < size:
            return tokens
        spelled = {token: self._spelled_out(token) for token in set(tokens) if token >= size}
        return [each for token in tokens for each in spelled.get(token, (token,))]

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, this call releases the GIL.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _spelled_out(self, token: int) -> list[int]:
        """An added token that the model lacks is plain text, in two parts so as not to match it."""
        spelling, anchor = self._inner.id_to_token(token) or "", _ANCHOR if self._anchor else ""
        parts = (self._encode(anchor + part) for part in (spelling[:1], spelling[1:]))
        tokens = [each for part in parts for each in part[self._anchor :]]
        if token in self._lacking and max(tokens, default=0) < len(self.pieces):
            return tokens
        message = f"the prompt holds {spelling!r}, whose token id {token} the model does not have"
        raise RequestError(message, "prompt")

    def encode_within(self, text: str) -> list[int]:
        """Tokens for text that follows other text, so without the space that some tokenizers add."""
        return self.encode(_ANCHOR + text)[self._anchor :] if self._anchor else self.encode(text)

    def encode_prompt(
        self, pieces: Sequence[str], limit: int, *, add_special_tokens: bool = False
    ) -> list[int]:
        """No token reaches across two pieces. Raises unless there are at most `limit`."""
        if sum(map(len, pieces)) > max(_SLICE, 4 * limit):
            self._refuse_early("".join(pieces), limit)
        tokens = self.encode(pieces[0], add_special_tokens=add_special_tokens)
        for piece in pieces[1:]:
            tokens += self.encode_within(piece)
        if len(tokens) > limit:
            raise too_long(len(tokens), limit)
        return tokens

    def _refuse_early(self, text: str, limit: int) -> None:
        """Tokenizing costs far more than the text's size, so stop once it is clearly too long."""
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.encode(text[start : start + _SLICE]))
            if count > 2 * limit:
                raise too_long(count * len(text) // min(len(text), start + _SLICE), limit)

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def check(self, tokens: Iterable[int], param: str) -> None:
        for token in tokens:
            if not 0 <= token < len(self.pieces):
                message = f"{param} holds the token id {token}; ids are 0 to {len(self.pieces) - 1}"
                raise RequestError(message, param)


def too_long(count: int, limit: int) -> RequestError:
    # Agents look for these words, or this code, to know that they should shorten their history.
    message = f"prompt is too long: {count} tokens > {limit} maximum"
    return RequestError(message, "prompt", code="context_length_exceeded")
