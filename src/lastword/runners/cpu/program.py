"""The one decoder: an architecture, written out as the operations that the kernels run."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from lastword.runners.cpu.architecture import Architecture, padded
from lastword.runners.cpu.layout import GROUP, KEYS, WEIGHTS, Kind
from lastword.runners.cpu.rope import Rope
from lastword.runners.cpu.weights import Weights

Operation = dict[str, int]
"""Fields of `layout.OPERATION`. The rest are zero."""


class Buffers(NamedTuple):
    """The addresses that the runner itself reads or writes."""

    hidden: int
    logits: int
    angles: Mapping[Rope, int]
    caches: list[int]
    """Where each layer's share of the first KV block starts."""


class Program:
    def __init__(
        self, model: Architecture, weights: Weights, buffers: Buffers, reserve: Callable[[int], int]
    ) -> None:
        """`reserve` gives the address of a buffer with this many bytes for each row."""
        self._model, self._weights, self._buffers = model, weights, buffers
        self._width, self._mlp = padded(model.hidden_size), padded(model.mlp_size)
        self._attention = model.heads * padded(model.head_size)
        self._qkv = self._attention + 2 * model.kv_heads * padded(model.head_size)
        self._projected = reserve(max(self._qkv, self._width) * 4)
        self._queries = reserve(self._attention // GROUP * KEYS.row_group)
        self._normed = reserve(self._width // GROUP * WEIGHTS.row_group)
        self._mixed = reserve(max(self._attention, self._mlp) // GROUP * WEIGHTS.row_group)

    def operations(self) -> Iterator[Operation]:
        last = len(self._model.layers) - 1
        for layer in range(last + 1):
            yield from self._keys_and_values(layer)
            # Once the last layer has its keys and values, a row matters only for its own logits.
            yield from (each | {"wanted_only": layer == last} for each in self._rest(layer))
        head = self._product(Kind.PROJECT, "head", self._normed, self._width, self._buffers.logits)
        yield from (each | {"wanted_only": True} for each in (self._norm("norm"), head))

    def _keys_and_values(self, layer: int) -> Iterator[Operation]:
        at, rope = self._weights.address, self._model.layers[layer].rope
        yield self._norm(f"{layer}.attention_norm")
        target = self._projected
        for name in filter(at.__contains__, (f"{layer}.qkv{part}" for part in range(3))):
            product = self._product(Kind.PROJECT, name, self._normed, self._width, target)
            yield product | {"stride": self._qkv * 4}
            target += product["outputs"] * 4
        yield {
            "kind": Kind.ROTATE,
            "source": self._projected,
            "target": self._queries,
            "inputs": self._qkv,
            "angles": self._buffers.angles[rope] if rope else 0,
            "biases": at.get(f"{layer}.biases", 0),
            "weights": at.get(f"{layer}.head_norms", 0),
            "cache": self._buffers.caches[layer],
        }

    def _rest(self, layer: int) -> Iterator[Operation]:
        yield {
            "kind": Kind.ATTEND,
            "source": self._queries,
            "target": self._mixed,
            "cache": self._buffers.caches[layer],
            "window": self._model.layers[layer].window,
        }
        yield from self._add(f"{layer}.out", self._attention)
        yield self._norm(f"{layer}.mlp_norm")
        gate = self._product(Kind.GATE, f"{layer}.gate", self._normed, self._width, self._mixed)
        yield gate | {"outputs": self._mlp, "gelu": self._model.family.gelu}
        yield from self._add(f"{layer}.down", self._mlp)

    def _add(self, name: str, inputs: int) -> Iterator[Operation]:
        """The mixed rows times a matrix, added to the hidden rows."""
        hidden = self._buffers.hidden
        if not self._model.family.outer_norms:
            yield self._product(Kind.ADD, name, self._mixed, inputs, hidden)
            return
        yield self._product(Kind.PROJECT, name, self._mixed, inputs, self._projected)
        yield self._norm(f"{name}_norm") | {
            "kind": Kind.ADD_NORM,
            "source": self._projected,
            "target": hidden,
        }

    def _norm(self, name: str) -> Operation:
        ends = {"source": self._buffers.hidden, "target": self._normed}
        return {
            "kind": Kind.NORM,
            "weights": self._weights.address[name],
            "inputs": self._width,
            **ends,
        }

    def _product(self, kind: Kind, name: str, source: int, inputs: int, target: int) -> Operation:
        piece = self._weights.pieces[name]
        return {
            "kind": kind,
            "source": source,
            "target": target,
            "weights": self._weights.address[name],
            "bits": piece.bits,
            "inputs": inputs,
            "outputs": piece.outputs,
            "stride": piece.outputs * 4,
        }
