"""A prompt that is longer than a small context window.

The evidence is the server's count of prompt tokens, so nothing depends on what the model writes.
A prompt made of one repeated sentence grows by the same number of tokens for each repeat. Two short
prompts measure that number, which predicts the count of a long one. For example, if 1 sentence
counts 50 tokens and 41 count 450, then 456 must count 4,600. A count of 4,096 means that the server
cut the prompt, and a count of 30 that it dropped a whole message.
"""

import math
import re

from lastword.check.apis import Feature
from lastword.check.probes.probe import Probes, Rule
from lastword.check.subject import Subject
from lastword.check.verdicts import Refused, Skip, require

PROBES = Probes()
_SENTENCE = " The boats sail north and the birds fly south."
_FEW_SENTENCES = 1
_MORE_SENTENCES = 41
_MIN_TOKENS_PER_SENTENCE = 5
"""No tokenizer needs fewer for nine words. This also bounds the size of the long prompt."""
_LONG_PROMPT_TOKENS = 4600
"""This overflows a context of 4,096 tokens, a common default, at the least cost in prefill."""
_TOLERANCE = 0.05
"""Some servers only estimate their counts."""
_LIMIT = 16
"""The reply is not read, but some servers refuse a smaller limit."""
_OVERFLOW_ERROR = re.compile(r"context|too (long|large|many tokens)|max.*(length|tokens)", re.I)


async def _prompt_tokens(subject: Subject, sentences: int) -> int:
    """Send a prompt of this many sentences, and return the server's count of its tokens."""
    # Each prompt starts differently, because some servers leave a cached prefix out of the count.
    text = f"{sentences} sentences follow.{_SENTENCE * sentences}"
    if Feature.CHAT in subject.api.features:
        # As an older message, the text is lost both to a server that cuts tokens and to one that
        # drops whole messages, so one long prompt finds either.
        reply = await subject.ask_if_supported("Say OK.", history=(text, "OK."), limit=_LIMIT)
    else:
        reply = await subject.ask_if_supported(text, limit=_LIMIT)
    if reply.prompt_tokens is None:
        raise Skip("the server does not count tokens")
    return reply.prompt_tokens


@PROBES.add(Rule.STRICT)
async def prompt_not_shortened(subject: Subject) -> None:
    """A long prompt is read whole, or refused"""
    few_count = await _prompt_tokens(subject, _FEW_SENTENCES)
    more_count = await _prompt_tokens(subject, _MORE_SENTENCES)
    tokens_per_sentence = (more_count - few_count) / (_MORE_SENTENCES - _FEW_SENTENCES)
    if tokens_per_sentence < _MIN_TOKENS_PER_SENTENCE:
        raise Skip("the count of prompt tokens does not follow the length of a short prompt")

    added_sentences = math.ceil(max(_LONG_PROMPT_TOKENS - few_count, 0) / tokens_per_sentence)
    expected = round(few_count + added_sentences * tokens_per_sentence)
    try:
        count = await _prompt_tokens(subject, _FEW_SENTENCES + added_sentences)
    except Refused as refusal:
        if refusal.is_bad_request and _OVERFLOW_ERROR.search(str(refusal)):
            return
        raise
    was_read_whole = count >= expected * (1 - _TOLERANCE)
    require(was_read_whole, "the count of prompt tokens", f"about {expected}, or an error", count)
