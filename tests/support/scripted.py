"""A model that says what a test tells it to, through the real engine, sampler and KV blocks."""

import time
from functools import partial
from itertools import accumulate

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from lastword.core.request import Sampling
from lastword.engine.drafts.draft_model import DraftModel
from lastword.engine.local_model import LocalModel
from lastword.engine.loop import Engine
from lastword.engine.preparer import Preparer
from lastword.engine.tokenizer import Tokenizer, _byte_level_table
from lastword.formats.conversation import Conversations
from lastword.formats.template import Template
from lastword.runners.cpu import instructions
from lastword.runners.cpu.layout import padded
from lastword.runners.cpu.logits import HostLogits
from lastword.runners.cpu.native import kernels_for
from lastword.runners.interface import Capacity
from lastword.settings import EngineSettings
from tests.support.turns import RECORDS

EOS, CONTROL, START = "<|eos|>", "<|control|>", "<|reply|>"
"""A reply begins after the last START in the prompt."""
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|eos|>{% endfor %}"
    "{% if add_generation_prompt %}<|reply|>{{ opening }}{% endif %}"
)
_SPELLING = {byte: chr(code) for code, byte in _byte_level_table().items()}


def as_bytes(piece):
    return piece if isinstance(piece, bytes) else piece.encode()


def make_tokenizer(pieces=(), markers=MARKERS):
    """Text encodes byte by byte. `pieces` are more tokens, which only a model can choose."""
    added = {*map(str.encode, (EOS, CONTROL, START, *markers))}
    wanted = [bytes([byte]) for byte in range(256)] + [as_bytes(piece) for piece in pieces]
    spelled = ("".join(_SPELLING.get(b, chr(b)) for b in p) for p in wanted if p not in added)
    inner = tokenizers.Tokenizer(
        models.BPE({s: i for i, s in enumerate(dict.fromkeys(spelled))}, [])
    )
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([EOS, CONTROL, START])
    inner.add_tokens(list(markers))
    return Tokenizer(inner, inner.get_vocab_size(), {"eos_token": EOS})


class ScriptedRunner:
    """Prefers the script's token for the point that the reply has reached, and then EOS.

    It reads a sequence's past from its KV blocks, so a paging fault changes the reply.
    """

    def __init__(self, tokenizer, script, *, skip, context, blocks, delay, favourites):
        self.vocabulary_size = len(tokenizer.pieces)
        self.capacity = Capacity(
            context=context, block_size=4, block_count=blocks, block_bytes=1, max_rows=64
        )
        self.delay = delay
        self.steps = []
        self.failure = None
        self._pieces, self._start = tokenizer.pieces, tokenizer.added[START]
        ids = {piece: token for token, piece in enumerate(tokenizer.pieces)}
        script = [as_bytes(piece) for piece in script]
        self._text = b"".join(script)
        starts = accumulate(map(len, script), initial=0)
        self._script = {start: ids[piece] for start, piece in zip(starts, script, strict=False)}
        self._eos, self._skip = tokenizer.added[EOS], skip
        self._base = np.full(padded(self.vocabulary_size), -np.inf, np.float32)
        self._base[: self.vocabulary_size] = 0
        for piece, logit in favourites.items():
            self._base[ids[as_bytes(piece)]] = logit
        self._cache = {}
        rows = np.zeros((self.capacity.max_rows, len(self._base)), np.float32)
        self._logits = HostLogits(kernels_for(instructions.choose()), rows)

    def forward(self, segments):
        if failure := self.failure:
            self.failure = None
            raise failure
        time.sleep(self.delay)
        self.steps.append([len(segment.tokens) for segment in segments])
        for segment in segments:
            for position, token in enumerate(segment.tokens, segment.start):
                self._cache[self._slot(segment, position)] = token
        rows = iter(self._logits.rows)
        for segment in segments:
            end = segment.start + len(segment.tokens)
            past = [self._cache[self._slot(segment, position)] for position in range(end)]
            for length in range(end - segment.wanted + 1, end + 1):
                row = next(rows)
                row[:] = self._base
                row[self._next(past[:length])] = 30
        return self._logits

    def release(self, sequence_id):
        pass

    copy = predict = None

    def discard(self, blocks):
        self._cache = {slot: token for slot, token in self._cache.items() if slot[0] not in blocks}

    def close(self):
        pass

    def _slot(self, segment, position):
        block, offset = divmod(position, self.capacity.block_size)
        return segment.blocks[block], offset

    def _next(self, past):
        reply = past[len(past) - past[::-1].index(self._start) :] if self._start in past else []
        offset = sum(len(self._pieces[token]) for token in reply) - self._skip
        if offset in self._script:
            return self._script[offset]
        return self._text[offset] if 0 <= offset < len(self._text) else self._eos


def scripted(
    *script,
    opening="",
    format="hermes",  # noqa: A002
    markers=MARKERS,
    context=2048,
    blocks=4096,
    delay=0,
    favourites=None,
    capacity=1024,
    budget=None,
    draft=None,
    **settings,
):
    """`opening` is what the template writes at the start of the assistant's turn.

    `draft` is the script of a draft model, which takes no time.
    """
    tokenizer = make_tokenizer([*script, *(favourites or ()), *(draft or ())], markers)
    saying = partial(
        ScriptedRunner,
        tokenizer,
        skip=len(opening.encode()),
        context=context,
        blocks=blocks,
        favourites=favourites or {},
    )
    runner = saying(script, delay=delay)
    draft_model = draft and DraftModel(saying(draft, delay=0), len(tokenizer.pieces), context)
    template = Template(TEMPLATE, {"opening": opening})
    conversations = Conversations(template, tokenizer.added, [EOS, CONTROL, START], RECORDS[format])
    engine = Engine(runner, EngineSettings(**settings), budget, draft_model)
    eos = {tokenizer.added[EOS]}
    preparer = Preparer(
        tokenizer, conversations, eos, Sampling(temperature=0), engine.capacity.context
    )
    return LocalModel(engine, preparer, capacity)
