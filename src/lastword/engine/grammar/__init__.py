"""Constrained decoding: schemas and call formats as grammars, and the guide that applies them."""
