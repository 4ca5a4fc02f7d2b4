"""A text or token classifier, over texts of any length.

A text that is longer than the model's context is read in windows that overlap by a quarter.
"""

import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import filterfalse, groupby, islice
from typing import NamedTuple

import numpy as np
import tokenizers

from lastword.checkpoints import open_checkpoint
from lastword.checkpoints.checkpoint import Array
from lastword.core.errors import ModelError
from lastword.encoders.batcher import Text
from lastword.encoders.encoder import Encoder, tokenized
from lastword.runners.encoding import Output, Tokens, labels_of, output_of
from lastword.settings import EngineSettings

OUTSIDE = "O"
"""A token classifier's tag for what is in no entity."""


class Label(NamedTuple):
    name: str
    score: float
    start: int
    end: int


class _Text(NamedTuple):
    text: str
    encoding: tokenizers.Encoding
    starts: range
    """The first token of each window."""
    windows: list[Tokens]


class Labeller:
    def __init__(self, source: str) -> None:
        checkpoint = open_checkpoint(source)
        if (output := output_of(checkpoint)) is Output.STATES:
            raise ModelError(f"{source} is neither a text nor a token classifier")
        self.labels_tokens = output is Output.TOKEN_LOGITS
        self._tags = labels_of(checkpoint)
        self.names = list(map(_name_of, self._tags))
        is_multi_label = checkpoint.config.get("problem_type") == "multi_label_classification"
        self._scores_apart = not self.labels_tokens and (is_multi_label or len(self._tags) == 1)
        self._encoder = Encoder(checkpoint, EngineSettings())
        self._window = self._encoder.context - self._encoder.tokenizer.single.size
        self._overlap = self._window // 4
        weakref.finalize(self, self._encoder.batcher.stop).atexit = False

    async def label(self, texts: Sequence[str]) -> list[list[Label]]:
        """A text classifier gives each label its highest score in any window."""
        size = sum(map(len, texts))
        read = await tokenized(partial(self._read, texts), size)
        windows = [window for text in read for window in text.windows]
        scored = [Text(window, self._scores) for window in windows]
        scores = iter(await self._encoder.batcher.run("", scored))
        labels_in = self._entities if self.labels_tokens else self._classes
        return await tokenized(
            lambda: [list(labels_in(t, list(islice(scores, len(t.windows))))) for t in read], size
        )

    def _read(self, texts: Sequence[str]) -> list[_Text]:
        tokenizer, read = self._encoder.tokenizer, []
        encodings = tokenizer.inner.encode_batch(list(texts), add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            ids = np.array(encoding.ids, np.int32).clip(max=tokenizer.size - 1)
            starts = range(0, max(1, len(ids) - self._overlap), self._window - self._overlap)
            windows = [tokenizer.single.around(ids[at : at + self._window]) for at in starts]
            read.append(_Text(text, encoding, starts, windows))
        return read

    def _scores(self, logits: Array) -> Array:
        if self._scores_apart:
            return np.asarray(np.exp(-np.logaddexp(0, -logits)))
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(weights / weights.sum(-1, keepdims=True))

    def _classes(self, text: _Text, windows: list[Array]) -> Iterator[Label]:
        for name, score in zip(self.names, np.concatenate(windows).max(0).tolist(), strict=True):
            yield Label(name, score, 0, len(text.text))

    def _entities(self, text: _Text, windows: list[Array]) -> Iterator[Label]:
        """Neighbouring words of one kind are one entity, unless the later is tagged `B-`."""
        entities: list[list[Label]] = []
        scores = self._stitched(text, windows)
        for tag, word in tagged_words(text.text, text.encoding, scores, self._tags):
            if entities and entities[-1][-1].name == word.name and not tag.startswith("B-"):
                entities[-1].append(word)
            else:
                entities.append([word])
        for words in entities:
            score = sum(word.score for word in words) / len(words)
            yield Label(words[0].name, score, words[0].start, words[-1].end)

    def _stitched(self, text: _Text, windows: list[Array]) -> Array:
        """Each token's scores, from the window in which it is further from the edge."""
        scores = np.zeros((len(text.encoding), len(self._tags)), np.float32)
        before, after = map(len, self._encoder.tokenizer.single.specials)
        for start, rows in zip(text.starts, windows, strict=True):
            skipped = self._overlap // 2 if start else 0
            own = rows[before + skipped : len(rows) - after]
            scores[start + skipped : start + skipped + len(own)] = own
        return scores


def tagged_words(
    text: str, encoding: tokenizers.Encoding, scores: Array, tags: Sequence[str]
) -> Iterator[tuple[str, Label]]:
    """Each word with the tag of its most certain token, where any entity outranks `OUTSIDE`.

    To SentencePiece, a word is all that stands between two spaces: `Ada's`, or a Chinese sentence.
    Its other tokens are often surer to be outside an entity than the name is to be in one.
    """
    offsets, best = encoding.offsets, scores.max(1).tolist()
    chosen = [tags[index] for index in scores.argmax(1).tolist()]

    def is_punctuation(token: int) -> bool:
        start, end = offsets[token]
        return chosen[token] == OUTSIDE and not any(map(str.isalnum, text[start:end]))

    for _, word in groupby(enumerate(encoding.word_ids), lambda pair: pair[1]):
        tokens = [token for token, _ in word]
        tokens = list(filterfalse(is_punctuation, tokens)) or tokens
        surest = max(tokens, key=lambda token: (chosen[token] != OUTSIDE, best[token]))
        start, end = offsets[tokens[0]][0], offsets[tokens[-1]][1]
        start = end - len(text[start:end].lstrip())  # A token may own the space before it.
        yield chosen[surest], Label(_name_of(chosen[surest]), best[surest], start, end)


def _name_of(tag: str) -> str:
    return tag.removeprefix("B-").removeprefix("I-")
