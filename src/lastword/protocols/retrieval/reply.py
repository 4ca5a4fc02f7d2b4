"""An Embeddings reply, and a rerank reply."""

import base64
from array import array
from collections.abc import Iterator

import msgspec

from lastword.core.events import Json
from lastword.core.request import Request
from lastword.core.retrieval import Embed, Ranking, Rerank, Vectors
from lastword.protocols.codec import encode


def whole_reply(request: Request, result: Vectors | Ranking) -> Json:
    """`request` is the one that the model was given."""
    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    head = {"model": request.envelope.model, "usage": usage}
    if isinstance(result, Vectors):
        assert isinstance(request.task, Embed)
        return {"object": "list", "data": list(_embeddings(result, request.task)), **head}
    assert isinstance(request.task, Rerank)
    results = []
    for ranked in result.best_first:
        entry: Json = {"index": ranked.index, "relevance_score": ranked.score}
        if request.task.returns_documents:
            entry["document"] = {"text": request.input.prompts[ranked.index]}
        results.append(entry)
    return {"id": f"rerank-{request.envelope.id}", "results": results, **head}


def _embeddings(vectors: Vectors, task: Embed) -> Iterator[Json]:
    """Floats are written a vector at a time, since as objects they take eight times the room."""
    for index, row in enumerate(vectors.rows):
        embedding: object
        if task.as_base64:
            embedding = base64.b64encode(row).decode()
        else:
            embedding = msgspec.Raw(encode(array("f", row).tolist()))
        yield {"object": "embedding", "index": index, "embedding": embedding}
