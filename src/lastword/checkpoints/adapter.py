"""A PEFT LoRA adapter, and a checkpoint whose tensors have it merged in.

A merged weight is `W + scale * B @ A`, in float32, and it is rounded only afterwards. Each tensor in
the adapter's file is either merged or refused: none is passed over, since the model would then be
neither the base nor the fine-tune.
"""

import math
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from lastword.checkpoints.checkpoint import Array, Checkpoint, Tensor, check_shape, identity_of
from lastword.checkpoints.codings import Coding
from lastword.checkpoints.folder import ADAPTER_CONFIG, Folder
from lastword.checkpoints.safetensors import FloatTensor, text_model_name
from lastword.core.errors import ModelError

_WEIGHTS = "adapter_model.safetensors"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_KEY = re.compile(
    r"""(?:base_model\.model\.)? (?P<module>.+?) \.
    (?: (?P<factor>lora_(?:embedding_)?[AB]|lora_magnitude_vector) (?:\.weight)?
      | (?:base_layer\.)? (?P<whole>weight|bias) )""",
    re.VERBOSE,
)
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("monteclora_config", "target_parameters", "trainable_token_indices", "use_bdlora"),
    "use_qalora",
)
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, change the base model's weights, which the adapter does not hold."""
_FACTOR_SETS = (
    {"lora_A", "lora_B"},
    {"lora_A", "lora_B", "lora_magnitude_vector"},
    {"lora_embedding_A", "lora_embedding_B"},
)


class _Config(msgspec.Struct):
    base_model_name_or_path: str | None = None
    lora_alpha: Annotated[float, msgspec.Meta(ge=0)] = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None


class _Merged(NamedTuple):
    """Implements `Tensor`. Only the rows that are asked for are computed."""

    base: Tensor
    left: Array
    right: Array

    def values(self, rows: Array | slice) -> Array:
        merged: Array = self.base.values(rows).astype(np.float32) + self.left[rows] @ self.right
        return merged


class Adapter:
    """Tensors go by the names of the model's parameters, such as `lm_head.weight`."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._config = _read_config(folder)
        folder.fetch([_WEIGHTS])
        self._path = folder.path / _WEIGHTS
        if not self._path.exists():
            raise ModelError(f"{folder.source} has no {_WEIGHTS}. A .bin file is never unpickled")
        self._wholes: dict[str, str] = {}
        """The file's key for each tensor that it holds whole, as `modules_to_save` asks."""
        self._factors: defaultdict[str, dict[str, str]] = defaultdict(dict)
        try:
            with safe_open(self._path, "numpy") as file:
                keys = file.keys()
                self._shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {self._path}: {error}") from error
        for key in keys:
            self._note(key)
        for factors in self._factors.values():
            if set(factors) not in _FACTOR_SETS:
                raise self._unmergeable(f"its tensor {max(factors.values())}")
        self.names = sorted({*self._wholes, *self._factors})

    @property
    def base_source(self) -> str:
        if not (source := self._config.base_model_name_or_path):
            raise ModelError(f"{self.folder.source} does not name its base model, so give that too")
        return source

    @property
    def identity(self) -> object:
        return identity_of([self._path]), self._config

    def replacement(self, name: str) -> FloatTensor | None:
        return FloatTensor(self._read(self._wholes[name])) if name in self._wholes else None

    def replaced_shape(self, name: str) -> tuple[int, ...] | None:
        return self._shapes[self._wholes[name]] if name in self._wholes else None

    def mismatch(self, how: str) -> ModelError:
        return ModelError(f"{self.folder.source} is an adapter for another model: {how}")

    def merged(self, name: str, base: Tensor, shape: tuple[int, ...]) -> Tensor:
        if name not in self._factors:
            return base
        factors = {part: self._read(key) for part, key in self._factors[name].items()}
        is_embedding = "lora_embedding_A" in factors
        prefix = "lora_embedding_" if is_embedding else "lora_"
        a, b = factors[f"{prefix}A"], factors[f"{prefix}B"]
        if not (a.ndim == b.ndim == 2 and b.shape[1] == len(a) > 0):
            raise self._unmergeable(f"its factors of {name}, which are not a pair of matrices")
        b = b * np.float32(self._scale(name, rank=len(a)))
        # These two keep their inputs along their rows, where a linear layer keeps its outputs.
        is_turned = is_embedding or (bool(self._config.fan_in_fan_out) and name != _HEAD)
        merged = _Merged(base, a.T, b.T) if is_turned else _Merged(base, b, a)
        if (own_shape := (len(merged.left), merged.right.shape[1])) != shape:
            raise self.mismatch(f"this one's {name} has shape {shape}, not {own_shape}")
        if (magnitudes := factors.get("lora_magnitude_vector")) is None:
            return merged
        # DoRA takes only each output's direction from the sum, and learns its length.
        values, inputs = merged.values(slice(None)), 0 if is_turned else 1
        lengths = np.linalg.norm(values, axis=inputs, keepdims=True)
        return FloatTensor(values * (magnitudes.reshape(lengths.shape) / lengths))

    def _note(self, key: str) -> None:
        match = _KEY.fullmatch(key)
        if not match or "lora_" in match["module"]:
            raise self._unmergeable(f"its tensor {key}")
        name = text_model_name(f"{match['module']}.{match['whole'] or 'weight'}")
        if match["whole"]:
            self._wholes[name] = key
        else:
            self._factors[name][match["factor"]] = key

    def _scale(self, name: str, rank: int) -> float:
        config = self._config
        match = _KEY.fullmatch(min(self._factors[name].values()))
        assert match
        fitting = (
            alpha
            for pattern, alpha in (config.alpha_pattern or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", match["module"])
        )
        return next(fitting, config.lora_alpha) / (math.sqrt(rank) if config.use_rslora else rank)

    def _read(self, key: str) -> Array:
        with safe_open(self._path, "numpy") as file:
            values: Array = file.get_tensor(key).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise self._unmergeable(f"its tensor {key}, which holds NaN or infinity")
        return values

    def _unmergeable(self, what: str) -> ModelError:
        return _unmergeable(self.folder, what)


def _read_config(folder: Folder) -> _Config:
    if not (given := folder.settings(ADAPTER_CONFIG)):
        raise ModelError(f"{folder.source} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    unmergeable = [key for key in _UNMERGEABLE if given.get(key)]
    if given.get("init_lora_weights") not in _PLAIN_INITS:
        unmergeable.insert(0, "init_lora_weights")
    if given.get("peft_type") != "LORA":
        unmergeable.insert(0, "peft_type")
    if unmergeable:
        raise _unmergeable(folder, f"{unmergeable[0]} = {given.get(unmergeable[0])!r}")
    try:
        return msgspec.convert(given, _Config)
    except msgspec.ValidationError as error:
        raise ModelError(f"cannot read {folder.path / ADAPTER_CONFIG}: {error}") from None


def _unmergeable(folder: Folder, what: str) -> ModelError:
    return ModelError(f"the adapter {folder.source} cannot be merged, because of {what}")


class AdaptedCheckpoint:
    """Implements `Checkpoint`. The adapter's tokenizer and chat template go before the base's.

    In PEFT, changing one of a tied embedding and head leaves the other alone, so they are untied.
    """

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self.base, self.adapter = base, adapter
        self.source = f"{base.source} with {adapter.folder.source}"
        self._changed = set(adapter.names)
        changes: dict[str, Any] = {}
        if self._changed & {_EMBEDDING, _HEAD}:
            changes["tie_word_embeddings"] = False
        if shape := adapter.replaced_shape(_EMBEDDING):
            changes["vocab_size"] = shape[0]
        self.config = base.config | changes
        if text_config := base.config.get("text_config"):
            self.config["text_config"] = text_config | changes

    @property
    def identity(self) -> object:
        return self.base.identity, self.adapter.identity

    def weight_files(self) -> list[Path]:
        return [*self.base.weight_files(), self.adapter.folder.path / _WEIGHTS]

    def text(self, name: str) -> str | None:
        own = self.adapter.folder.text(name)
        if name == "chat_template.jinja" and not own:  # Or the base's file would win over it.
            listed = self.adapter.folder.settings("tokenizer_config.json").get("chat_template")
            if listed:
                return None
        return own or self.base.text(name)

    def settings(self, name: str) -> dict[str, Any]:
        return self.base.settings(name) | self.adapter.folder.settings(name)

    def has(self, name: str) -> bool:
        return name in self._changed or self.base.has(self._in_base(name))

    def coding(self, name: str) -> Coding | None:
        return None if name in self._changed else self.base.coding(self._in_base(name))

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self._strangers:
            raise self.adapter.mismatch(f"this one has no {self._strangers[0]}")
        if replacement := self.adapter.replacement(name):
            check_shape(name, replacement.array.shape, shape)
        base = replacement or self.base.tensor(self._in_base(name), shape)
        return self.adapter.merged(name, base, shape)

    @cached_property
    def _strangers(self) -> list[str]:
        """Tensors that the base lacks. A runner asks only for its own, so it would not notice."""
        return [name for name in self.adapter.names if not self.base.has(self._in_base(name))]

    def _in_base(self, name: str) -> str:
        return _EMBEDDING if name == _HEAD and not self.base.has(_HEAD) else name
