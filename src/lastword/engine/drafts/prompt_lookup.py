"""Prompt lookup: drafting the tokens that followed when the last few appeared before."""

from collections.abc import Sequence
from itertools import count, pairwise
from typing import TypeAlias

from lastword.engine.drafts.draft import LOWEST_CHANCE, Draft

_LONGEST_MATCH = 8
"""Matches of this length or more are judged alike."""
_PRIOR_ACCEPTANCE = (0.0, 0.0, 0.25, 0.4, 0.55, 0.65, 0.7, 0.75, 0.85)
"""The chance that a match of each length goes on, before a sequence has shown its own habits."""
_LEARNING_RATE = 0.12

NgramIndex: TypeAlias = dict[tuple[int, ...], int]
"""For each pair and triple of tokens, the position after its latest appearance."""


def index_of(tokens: Sequence[int]) -> NgramIndex:
    head = tokens[:-1]
    index: NgramIndex = dict(zip(pairwise(head), count(2)))
    index.update(zip(zip(head, head[1:], head[2:], strict=False), count(3)))
    return index


class PromptLookup:
    def __init__(self, tokens: list[int], prompt_index: NgramIndex) -> None:
        """`tokens` is the sequence's own list, which starts as the prompt and grows."""
        self._tokens = tokens
        self._prompt_index = prompt_index
        self._reply_index: NgramIndex = {}
        self._acceptance = list(_PRIOR_ACCEPTANCE)
        self._match_end = 0
        """Where the earlier text that the last tokens repeat goes on."""
        self._match_length = 0

    def note(self) -> None:
        """Learn from the token just added, whether or not it was drafted."""
        tokens = self._tokens
        triple, pair = tuple(tokens[-3:]), tuple(tokens[-2:])
        if length := self._match_length:
            went_on = tokens[self._match_end] == tokens[-1]
            self._acceptance[length] += _LEARNING_RATE * (float(went_on) - self._acceptance[length])
            self._match_end += 1
            self._match_length = min(length + 1, _LONGEST_MATCH) if went_on else 0
        if not self._match_length:
            for ngram in (triple, pair):
                if end := self._reply_index.get(ngram) or self._prompt_index.get(ngram):
                    self._match_end, self._match_length = end, len(ngram)
                    break
        self._reply_index[triple] = self._reply_index[pair] = len(tokens)

    def draft(self, most: int) -> Draft:
        draft = Draft()
        if self._match_length:
            following = self._tokens[self._match_end : self._match_end + most]
            for length, token in enumerate(following, self._match_length):
                acceptance = self._acceptance[min(length, _LONGEST_MATCH)]
                if draft.chance * acceptance < LOWEST_CHANCE:
                    break
                draft.add(token, acceptance)
        return draft
