"""Encoders as models that a server or the library can offer: one embeds, and one reranks."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from lastword.backends.model import (
    Embedding,
    EngineLoad,
    Model,
    Reranking,
    Stream,
    Tokenizing,
)
from lastword.checkpoints.checkpoint import Array
from lastword.core.errors import RequestError
from lastword.core.request import Control, Request
from lastword.core.retrieval import Embed, Ranked, Ranking, Rerank, Vectors
from lastword.encoders import inputs
from lastword.encoders.batcher import Text
from lastword.encoders.encoder import Encoder, tokenized
from lastword.encoders.inputs import Prompts
from lastword.encoders.pooling import Pooling
from lastword.runners.encoding import Tokens
from lastword.runners.memory import trim_heap

_LONGEST_COUNTED = 1 << 20


class EncoderModel(Model):
    generates = False

    def __init__(self, encoder: Encoder) -> None:
        self.context = encoder.context
        self._encoder = encoder

    @property
    def ready(self) -> bool:
        return self._encoder.batcher.is_alive

    @property
    def tokenizing(self) -> Tokenizing:
        return self

    @property
    def tokenizer_info(self) -> Mapping[str, str | None]:
        return {"chat_template": None}

    def warm_up(self) -> None:
        """The runner has already had a trial step."""

    def engine_load(self) -> EngineLoad:
        return EngineLoad({"waiting": self._encoder.batcher.waiting()}, {})

    def generate(self, request: Request, control: Control) -> Stream:
        raise self.cannot("generate")

    def fingerprint(self, request: Request) -> object:
        raise self.cannot("generate")

    async def count_tokens(self, request: Request) -> int:
        raise self.cannot("generate")

    async def tokenize(self, request: Request) -> list[list[int]]:
        if not request.input.prompts:
            raise self.cannot("generate")
        task = Embed(frames_token_ids=False)
        work = partial(inputs.texts, self._encoder.tokenizer, _LONGEST_COUNTED, request, task, "")
        return [text.ids.tolist() for text in await asyncio.to_thread(work)]

    def detokenize(self, tokens: Sequence[int], param: str) -> str:
        inputs.check_ids(self._encoder.tokenizer, np.array(tokens), param)
        return str(self._encoder.tokenizer.inner.decode(tokens, skip_special_tokens=False))

    async def close(self) -> None:
        await asyncio.to_thread(self._encoder.batcher.close)
        await asyncio.to_thread(trim_heap)


class Embedder(EncoderModel):
    def __init__(self, encoder: Encoder, pooling: Pooling, prompts: Prompts) -> None:
        super().__init__(encoder)
        self._pooling, self._prompts = pooling, prompts
        self._dimensions = len(pooling.vector(np.ones((1, encoder.width), np.float32), 0, None))

    @property
    def embedding(self) -> Embedding:
        return self

    async def embed(self, request: Request, task: Embed) -> Vectors:
        _refuse_foreign(request)
        task.check_dimensions(self._dimensions)
        tokenizer, prompt = self._encoder.tokenizer, self._prompts.chosen_by(task)
        work = partial(inputs.texts, tokenizer, self._encoder.context, request, task, prompt)
        texts = await tokenized(work, _size(request))
        pool = partial(self._pooling.vector, dimensions=task.dimensions)
        of_text = partial(pool, prompt_tokens=inputs.prompt_length(tokenizer, prompt))
        of_ids = partial(pool, prompt_tokens=0)  # They were given no prompt.
        pooled = [
            Text(tokens, of_text if isinstance(given, str) else of_ids)
            for tokens, given in zip(texts, request.input.prompts, strict=True)
        ]
        vectors = await self._encoder.batcher.run(request.envelope.caller, pooled)
        return Vectors([_finite(vector).tobytes() for vector in vectors], _count(texts))


class Reranker(EncoderModel):
    @property
    def reranking(self) -> Reranking:
        return self

    async def rerank(self, request: Request, task: Rerank) -> Ranking:
        """The order is that of the logits, since the scores of good matches all round to 1."""
        _refuse_foreign(request)
        encoder = self._encoder
        work = partial(inputs.pairs, encoder.tokenizer, encoder.context, request, task)
        pairs = await tokenized(work, _size(request))
        rows = await encoder.batcher.run(request.envelope.caller, [Text(p, np.copy) for p in pairs])
        logits = _finite(np.concatenate(rows)[:, 0]).tolist()
        order = sorted(range(len(logits)), key=lambda index: -logits[index])
        return Ranking([Ranked(index, _sigmoid(logits[index])) for index in order], _count(pairs))


def _refuse_foreign(request: Request) -> None:
    if foreign := request.generation.foreign:
        raise RequestError(f"{foreign[0]} is not supported for a model that runs here", foreign[0])


def _size(request: Request) -> int:
    """In characters, with ten for the work of starting on each text."""
    return len(request.input.query) + sum(len(text) + 10 for text in request.input.prompts)


def _count(texts: Sequence[Tokens]) -> int:
    return sum(len(text.ids) for text in texts)


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise RequestError("the model gave NaN or infinity", status=500)
    return values


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))
    return (1 if logit > 0 else small) / (1 + small)
