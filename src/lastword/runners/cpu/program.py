"""The one decoder: an architecture, written out as the operations that the kernels run."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from lastword.runners.cpu.architecture import Architecture, padded
from lastword.runners.cpu.layout import GROUP, KEYS, WEIGHTS, Opcode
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
        # Every layer reuses these four buffers. `_mixed` takes the output of attention or the gate.
        self._projected = reserve(max(self._qkv, self._width) * 4)
        self._queries = reserve(self._attention // GROUP * KEYS.row_group)
        self._normed = reserve(self._width // GROUP * WEIGHTS.row_group)
        self._mixed = reserve(max(self._attention, self._mlp) // GROUP * WEIGHTS.row_group)

    def operations(self) -> Iterator[Operation]:
        last = len(self._model.layers) - 1
        for layer in range(last + 1):
            yield from self._keys_and_values(layer)
            # Once the last layer has its keys and values, a row matters only for its own logits.
            for operation in self._attention_and_mlp(layer):
                yield operation | {"wanted_only": layer == last}
        yield self._norm("norm") | {"wanted_only": True}
        logits = self._buffers.logits
        head = self._product(Opcode.PROJECT, "head", self._normed, self._width, logits)
        yield head | {"wanted_only": True}

    def _keys_and_values(self, layer: int) -> Iterator[Operation]:
        address, rope = self._weights.address, self._model.layers[layer].rope
        yield self._norm(f"{layer}.attention_norm")
        target = self._projected
        # Q, K and V are in one to three matrices, according to their precisions.
        names = [f"{layer}.qkv{part}" for part in range(3)]
        for name in [name for name in names if name in address]:
            product = self._product(Opcode.PROJECT, name, self._normed, self._width, target)
            yield product | {"stride": self._qkv * 4}
            target += product["outputs"] * 4
        yield {
            "opcode": Opcode.ROTATE,
            "source": self._projected,
            "target": self._queries,
            "inputs": self._qkv,
            "angles": self._buffers.angles[rope] if rope else 0,
            "biases": address.get(f"{layer}.biases", 0),
            "weights": address.get(f"{layer}.head_norms", 0),
            "cache": self._buffers.caches[layer],
        }

    def _attention_and_mlp(self, layer: int) -> Iterator[Operation]:
        yield {
            "opcode": Opcode.ATTEND,
            "source": self._queries,
            "target": self._mixed,
            "cache": self._buffers.caches[layer],
            "window": self._model.layers[layer].window,
        }
        yield from self._add_residual(f"{layer}.out", self._attention)
        yield self._norm(f"{layer}.mlp_norm")
        gate = self._product(Opcode.GATE, f"{layer}.gate", self._normed, self._width, self._mixed)
        yield gate | {"outputs": self._mlp, "gelu": self._model.family.gelu}
        yield from self._add_residual(f"{layer}.down", self._mlp)

    def _add_residual(self, name: str, inputs: int) -> Iterator[Operation]:
        """The mixed rows times a matrix, added to the hidden rows."""
        hidden = self._buffers.hidden
        if not self._model.family.outer_norms:
            yield self._product(Opcode.ADD, name, self._mixed, inputs, hidden)
            return
        yield self._product(Opcode.PROJECT, name, self._mixed, inputs, self._projected)
        yield self._norm(f"{name}_norm") | {
            "opcode": Opcode.ADD_NORM,
            "source": self._projected,
            "target": hidden,
        }

    def _norm(self, name: str) -> Operation:
        return {
            "opcode": Opcode.NORM,
            "source": self._buffers.hidden,
            "target": self._normed,
            "weights": self._weights.address[name],
            "inputs": self._width,
        }

    def _product(
        self, opcode: Opcode, name: str, source: int, inputs: int, target: int
    ) -> Operation:
        matrix = self._weights.tensors[name]
        return {
            "opcode": opcode,
            "source": source,
            "target": target,
            "weights": self._weights.address[name],
            "bits": matrix.bits,
            "inputs": inputs,
            "outputs": matrix.outputs,
            "stride": matrix.outputs * 4,
        }
