"""OpenAI's Embeddings, and reranking in the form that Cohere, Jina and vLLM share."""

from lastword.protocols.codec import Reader
from lastword.protocols.retrieval.passages import embeddings_passages, rerank_passages
from lastword.protocols.retrieval.request import read_embeddings, read_rerank

EMBEDDINGS = Reader(read_embeddings, embeddings_passages)
RERANK = Reader(read_rerank, rerank_passages)
