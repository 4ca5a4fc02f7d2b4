"""A classifier's head, in float32. It is small beside the encoder, and its logits are the answer.

Nothing here uses BLAS, whose sums depend on its threads and on how many rows it is given.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint
from lastword.core.errors import ModelError
from lastword.runners.cpu.encoder.architecture import EncoderArchitecture, read_config
from lastword.runners.encoding import Output, labels_of


def _gelu(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x))) / 2)


_ACTIVATIONS: Mapping[str, Callable[[Array], Array]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}
_POOLINGS: Mapping[str, Callable[[Array], Array]] = {
    "cls": lambda states: states[:1],
    "mean": lambda states: states.mean(0, keepdims=True),
}


class _Weights(NamedTuple):
    weights: Array
    biases: Array | float

    @classmethod
    def read(cls, checkpoint: Checkpoint, module: str, *shape: int) -> "_Weights":
        def values(name: str, own_shape: tuple[int, ...]) -> Array:
            return checkpoint.tensor(name, own_shape).values(slice(None)).astype(np.float32)

        has_biases = checkpoint.has(f"{module}.bias")
        biases = values(f"{module}.bias", shape[:1]) if has_biases else 0
        return cls(values(f"{module}.weight", shape), biases)

    def project(self, rows: Array) -> Array:
        return np.asarray(np.einsum("ri,oi->ro", rows, self.weights) + self.biases)

    def normalize(self, rows: Array, epsilon: float) -> Array:
        deviations = np.sqrt(rows.var(1, keepdims=True) + epsilon)
        normed = (rows - rows.mean(1, keepdims=True)) / deviations
        return np.asarray(normed * self.weights + self.biases)


def read_head(
    checkpoint: Checkpoint, model: EncoderArchitecture, output: Output
) -> list[Callable[[Array], Array]]:
    """The functions that take a text's last states to its output, in order."""
    if output is Output.STATES:
        return []
    family, config = read_config(checkpoint.config)
    (size, epsilon, _), steps = model.stream, []
    head, classifier = family.token_head, "classifier"
    if output is Output.TEXT_LOGITS:
        head = family.text_head
        steps.append(_chosen(_POOLINGS, config.option("classifier_pooling") or "cls"))
    if head:
        dense = _Weights.read(checkpoint, head.dense.format(prefix=model.prefix), size, size)
        activation = config.option("classifier_activation") or head.activation
        steps += dense.project, _chosen(_ACTIVATIONS, activation)
        if head.norm:
            norm = _Weights.read(checkpoint, head.norm, size)
            steps.append(lambda rows: norm.normalize(rows, epsilon))
        classifier = head.classifier
    return [*steps, _Weights.read(checkpoint, classifier, len(labels_of(checkpoint)), size).project]


def _chosen(known: Mapping[str, Callable[[Array], Array]], name: str) -> Callable[[Array], Array]:
    if name not in known:
        raise ModelError(f"a classifier's head with {name!r} is not supported")
    return known[name]
