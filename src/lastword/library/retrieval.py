"""The library's `embed` and `rerank`: Python arguments to a request, and its result to arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from lastword.core.errors import RequestError
from lastword.core.events import Detection, Json, Usage
from lastword.core.request import Request
from lastword.core.retrieval import Ranked, Ranking, Vectors
from lastword.library.invocation import as_body
from lastword.protocols.detections import with_detectors
from lastword.protocols.retrieval import EMBEDDINGS, RERANK
from lastword.protocols.retrieval.request import EmbeddingsRequest, RerankRequest

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from lastword.guard.retrieval import Retrieved

Texts: TypeAlias = str | Iterable[str] | Iterable[Sequence[int]]


@dataclass(frozen=True)
class Embeddings:
    vectors: "NDArray[Any]"
    """Float32, with a row for each text."""
    usage: Usage
    input_detections: dict[int, list[Detection]] = field(repr=False)
    """By the index of the text."""


@dataclass(frozen=True)
class Reranked:
    results: list[Ranked]
    """Best first."""
    usage: Usage
    input_detections: dict[int, list[Detection]] = field(repr=False)


def embed_request(texts: Texts, options: Json) -> Request:
    _check_names(options, EmbeddingsRequest.__struct_fields__, "input", "encoding_format")
    body = as_body({**options, "input": texts if isinstance(texts, str) else list(texts)})
    return with_detectors(EMBEDDINGS.read(body))


def rerank_request(query: str, documents: Iterable[str], options: Json) -> Request:
    _check_names(options, RerankRequest.__struct_fields__, "return_documents")
    listed = documents if isinstance(documents, str) else list(documents)  # One text is refused.
    return with_detectors(RERANK.read(as_body({**options, "query": query, "documents": listed})))


def embeddings_of(done: "Retrieved") -> Embeddings:
    import numpy as np  # A gateway imports this package, and needs no arrays.

    assert isinstance(done.result, Vectors)
    rows, prompt_tokens = done.result
    vectors = np.frombuffer(bytearray().join(rows), "<f4").reshape(len(rows), -1)
    return Embeddings(vectors, Usage(prompt_tokens), _by_text(done))


def reranked_of(done: "Retrieved") -> Reranked:
    assert isinstance(done.result, Ranking)
    return Reranked(done.result.best_first, Usage(done.result.prompt_tokens), _by_text(done))


def _by_text(done: "Retrieved") -> dict[int, list[Detection]]:
    return {event.message_index or 0: list(event.results) for event in done.detections}


def _check_names(options: Json, fields: Sequence[str], *not_here: str) -> None:
    if unknown := options.keys() - ({*fields, "detectors"} - {*not_here}):
        raise RequestError(f"{min(unknown)} is not an option here", min(unknown))
