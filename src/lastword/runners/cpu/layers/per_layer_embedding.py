"""Gemma's per-layer embeddings: a small vector for each token and layer, added through a gate."""

from dataclasses import dataclass

from lastword.core.errors import ModelError
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.layers.indices import padded_parts
from lastword.runners.cpu.layers.layer import Block, Body
from lastword.runners.cpu.layout import GROUP, padded
from lastword.runners.cpu.operations import Activation, AddNormalized, Expand
from lastword.runners.cpu.packing import Source, padded_range
from lastword.runners.cpu.pointers import FloatPointer
from lastword.runners.cpu.program import Output, Program, Rows, Tasks

_BUFFER = "per-layer embeddings"


@dataclass(frozen=True)
class PerLayerEmbedding:
    layers: int
    size: int
    vocabulary_size: int

    @classmethod
    def read(cls, config: Config) -> "PerLayerEmbedding | None":
        if not config.option("hidden_size_per_layer_input"):
            return None
        vocabulary_size = config.count("vocab_size_per_layer_input")
        if vocabulary_size < config.count("vocab_size"):
            raise ModelError("vocab_size_per_layer_input must be at least vocab_size")
        size = config.count("hidden_size_per_layer_input")
        return cls(config.count("num_hidden_layers"), size, vocabulary_size)

    def prepare(self, p: Program) -> None:
        """Each is a row of a table, plus a projection of the token's embedding, over root 2."""
        columns, table = padded_parts(self.layers, self.size), "model.embed_tokens_per_layer.weight"
        p.look_up(_BUFFER, table, self.vocabulary_size, columns, (self.size / 2) ** 0.5)
        name, height = "model.per_layer_model_projection.weight", self.layers * self.size
        projected = p.buffer("projected", FloatPointer, len(columns))
        p.project(
            p.normalize(p.hidden, None, p.columns),
            [Source(name, height, columns, sensitive=True)],
            Output(projected, add=False, scale=p.stream.size**-0.5),
        )
        norm = p.norm("model.per_layer_projection_norm", padded_range(self.size), 0.5**0.5)
        embeddings = p.buffer(_BUFFER, FloatPointer, len(columns))
        p.run(AddNormalized(projected, embeddings, norm, add=True), Tasks(self.layers))

    def block(self, config: Config) -> Block[Body]:
        gate = _Gate(self, config.layer, config.module("per_layer"))
        return Block(None, gate, config.module("post_per_layer_input_norm"))


@dataclass(frozen=True)
class _Gate:
    embedding: PerLayerEmbedding
    layer: int
    prefix: str

    def forward(self, p: Program, rows: Rows, output: Output) -> None:
        size, width = self.embedding.size, self.embedding.layers * padded(self.embedding.size)
        inner, groups = p.rows("inner", padded_range(size)), padded(size) // GROUP
        gate = Source(f"{self.prefix}_input_gate.weight", size, inner.columns, sensitive=True)
        matrix = p.matrix([gate], rows.columns)
        own = p.buffer(_BUFFER, FloatPointer, width) + self.layer * padded(size)
        expand = Expand(rows.groups, matrix, inner.groups, Activation.GELU_TANH, False, own, width)
        p.run(expand, Tasks(groups, groups, matrix=matrix))
        p.project_out(inner, f"{self.prefix}_projection", output)
