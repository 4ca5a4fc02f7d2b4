"""An Embeddings request, and a rerank request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Envelope, Generation, Input, Origin, Request
from lastword.core.retrieval import Embed, Rerank, Task, Truncation
from lastword.protocols.codec import Count, Positive, convert
from lastword.protocols.completions.request import read_prompts
from lastword.protocols.foreign import RETRIEVAL, fields_set

_ROLES: dict[str, Literal["query", "document"]] = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
}


class _Options(Struct, kw_only=True):
    model: str | None = None
    truncate: bool | Literal["END", "NONE"] | None = None
    truncation: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31)] | None = None

    def leave_to_cut(self, document_tokens: int | None = None) -> Truncation | None:
        """Each server spells it another way. To vLLM, -1 tokens is the model's own limit."""
        tokens = self.truncate_prompt_tokens
        if self.truncate in (True, "END") or self.truncation or tokens or document_tokens:
            return Truncation(tokens if tokens and tokens > 0 else None, document_tokens)
        return None

    def request(self, origin: Origin, given: Input, task: Task, *foreign: str) -> Request:
        generation = Generation(foreign=(*foreign, *fields_set(origin.body, RETRIEVAL)))
        envelope = Envelope(model=self.model or "", origin=origin)
        return Request(given, generation, envelope=envelope, task=task)


class EmbeddingsRequest(_Options, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    add_special_tokens: bool | None = None


class _Document(Struct):
    text: str


class RerankRequest(_Options, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: list[str | _Document]
    top_n: Count | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Positive | None = None


def read_embeddings(body: Json) -> Request:
    wire = convert(body, EmbeddingsRequest)
    given = Input(
        prompts=read_prompts(wire.input, "input"),
        add_special_tokens=wire.add_special_tokens is not False,
    )
    task = Embed(
        truncation=wire.leave_to_cut(),
        dimensions=wire.dimensions,
        prompt_name=wire.prompt_name,
        role=_ROLES.get(wire.input_type or ""),
        frames_token_ids=wire.add_special_tokens,
        as_base64=wire.encoding_format == "base64",
    )
    foreign = ["input_type"] if wire.input_type and not task.role else []
    return wire.request(Origin("embeddings", body), given, task, *foreign)


def read_rerank(body: Json) -> Request:
    wire = convert(body, RerankRequest)
    if not wire.documents:
        raise RequestError("documents is an empty list", "documents")
    texts = tuple(each if isinstance(each, str) else each.text for each in wire.documents)
    task = Rerank(
        truncation=wire.leave_to_cut(wire.max_tokens_per_doc),
        top_n=wire.top_n or None,
        returns_documents=wire.return_documents is not False,
    )
    return wire.request(Origin("rerank", body), Input(prompts=texts, query=wire.query), task)
