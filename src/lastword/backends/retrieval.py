"""Asking any model for vectors or a ranking."""

from lastword.backends.model import Model
from lastword.core.request import Request
from lastword.core.retrieval import Embed, Ranking, Rerank, Vectors


def check_able(model: Model, request: Request) -> None:
    if isinstance(request.task, Embed) and not model.embedding:
        raise model.cannot("embed")
    if isinstance(request.task, Rerank) and not model.reranking:
        raise model.cannot("rerank")


async def retrieve(model: Model, request: Request) -> Vectors | Ranking:
    """Call `check_able` first."""
    if isinstance(request.task, Embed) and model.embedding:
        return await model.embedding.embed(request, request.task)
    assert isinstance(request.task, Rerank) and model.reranking
    best_first, prompt_tokens = await model.reranking.rerank(request, request.task)
    return Ranking(best_first[: request.task.top_n], prompt_tokens)
