"""Where an Embeddings or rerank body holds text. A passage's `message` is its text's index."""

from collections.abc import Iterator, Mapping
from typing import Any

from lastword.core.errors import RequestError
from lastword.protocols.passages import Detokenize, Fields, Passage, Prose, passages_of, skipped
from lastword.protocols.retrieval.request import EmbeddingsRequest, RerankRequest

_NAMES = dict.fromkeys(("prompt_name", "input_type"), Prose("other"))
_EMBEDDINGS = Fields(skipped(*EmbeddingsRequest.__struct_fields__, "detectors") | _NAMES)
_RERANK = Fields(skipped(*RerankRequest.__struct_fields__, "detectors") | {"query": Prose("query")})
_DOCUMENT = Fields({"text": Prose()}, string=Prose())


def embeddings_passages(body: Mapping[str, Any], _: Detokenize) -> Iterator[Passage]:
    """An encoder's ids do not spell their text again: case and spacing are lost."""
    given = body["input"]
    if isinstance(given, str):
        yield from passages_of(0, (("input",), given, Prose()))
    elif not all(isinstance(text, str) for text in given):
        raise RequestError("input detectors cannot read token ids, so send text", "input")
    else:
        for index, text in enumerate(given):
            yield from passages_of(index, (("input", index), text, Prose()))
    yield from passages_of(0, ((), body, _EMBEDDINGS))


def rerank_passages(body: Mapping[str, Any], _: Detokenize) -> Iterator[Passage]:
    for index, document in enumerate(body["documents"]):
        yield from passages_of(index, (("documents", index), document, _DOCUMENT))
    yield from passages_of(0, ((), body, _RERANK))
