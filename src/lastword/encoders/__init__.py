"""Models that read whole texts and write none: for embeddings, reranking and detectors."""
