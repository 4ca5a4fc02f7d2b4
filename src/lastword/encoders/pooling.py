"""From a text's hidden states to its vector, as a model's sentence-transformers files describe.

`modules.json` lists a Transformer, a Pooling, and then any Dense and Normalize modules. Anything else
is refused by name. Nothing here uses BLAS, whose sums depend on its threads and on alignment.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from lastword.checkpoints.checkpoint import Array, Checkpoint
from lastword.checkpoints.folder import MODULES, Folder
from lastword.core.errors import ModelError


def _weighted_mean(states: Array, first: int) -> Array:
    weights = np.arange(first + 1, first + 1 + len(states), dtype=np.float32)
    return np.asarray((states * weights[:, None]).sum(0) / weights.sum())


_MODES: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}
_OLDER_KEYS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")
_OLDER_KEYS_BY_MODE = dict(
    zip(_MODES, (*_OLDER_KEYS, "weightedmean_tokens", "lasttoken"), strict=True)
)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"Identity": np.asarray, "Tanh": np.tanh}


class Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        is_standard = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_standard else self.type


def modules_of(checkpoint: Checkpoint) -> list[Module]:
    try:
        return msgspec.convert(json.loads(checkpoint.text(MODULES) or "[]"), list[Module])
    except ValueError as error:
        raise ModelError(f"cannot read the {MODULES} of {checkpoint.source}: {error}") from None


def normalized(vector: Array) -> Array:
    return np.asarray(vector / max(np.sqrt(np.square(vector).sum()), np.float32(1e-12)))


@dataclass(frozen=True)
class _Dense:
    weights: Array
    biases: Array | float
    activation: Callable[[Array], Array]

    def __call__(self, vector: Array) -> Array:
        return self.activation(np.einsum("oi,i->o", self.weights, vector) + self.biases)


@dataclass(frozen=True)
class Pooling:
    """Without the files, it is the mean of all tokens, as in sentence-transformers."""

    modes: tuple[str, ...] = ("mean",)
    includes_prompt: bool = True
    later: tuple[Callable[[Array], Array], ...] = ()

    def vector(self, states: Array, prompt_tokens: int, dimensions: int | None) -> Array:
        first = 0 if self.includes_prompt else min(prompt_tokens, len(states) - 1)
        vector = np.concatenate([_MODES[mode](states[first:], first) for mode in self.modes])
        for module in self.later:
            vector = module(vector)
        if dimensions and dimensions < len(vector):
            vector = vector[:dimensions]
            if self.later and self.later[-1] is normalized:
                vector = normalized(vector)
        return vector.astype("<f4")


def read_pooling(checkpoint: Checkpoint, files: Folder) -> Pooling:
    if not (modules := modules_of(checkpoint)):
        return Pooling()
    kinds = [module.kind for module in modules]
    is_usual = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
    if not is_usual or modules[0].path or any(".." in module.path for module in modules):
        raise ModelError(f"{checkpoint.source} has modules that cannot be run: {', '.join(kinds)}")
    config = _config_of(files, modules[1])
    flagged = [m for m, key in _OLDER_KEYS_BY_MODE.items() if config.get(f"pooling_mode_{key}")]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if not set(modes) <= _MODES.keys():
        raise ModelError(f"pooling_mode = {stated!r} is not supported")
    later = (_dense(files, each) if each.kind == "Dense" else normalized for each in modules[2:])
    return Pooling(modes, config.get("include_prompt") is not False, tuple(later))


def _config_of(files: Folder, module: Module) -> dict[str, Any]:
    name = f"{module.path}/config.json"
    files.fetch([name])
    if not (config := files.settings(name)):
        raise ModelError(f"{files.source} has no {name}")
    return config


def _dense(files: Folder, module: Module) -> Callable[[Array], Array]:
    config, name = _config_of(files, module), f"{module.path}/model.safetensors"
    activation = str(config.get("activation_function") or "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise ModelError(f"{module.path} has a residual, or the activation {activation}")
    files.fetch([name])
    try:
        tensors = {k: v.astype(np.float32) for k, v in load_file(files.path / name).items()}
        return _Dense(
            tensors["linear.weight"], tensors.get("linear.bias", 0), _ACTIVATIONS[activation]
        )
    except (OSError, SafetensorError, KeyError) as error:
        raise ModelError(f"cannot read {files.path / name}: {error}") from error
