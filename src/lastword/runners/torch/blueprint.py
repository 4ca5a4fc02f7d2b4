"""A checkpoint as one of transformers' models."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

from lastword.checkpoints.adapter import AdaptedCheckpoint
from lastword.checkpoints.checkpoint import Checkpoint
from lastword.checkpoints.gguf_config import OWN_LAYOUT
from lastword.checkpoints.safetensors import FolderCheckpoint, text_model_name
from lastword.core.errors import ModelError
from lastword.runners.torch.adapter import merge_adapter
from lastword.runners.torch.model import Model


class Blueprint:
    """What a model's config says, before any weight is read."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, *, trusted: bool) -> None:
        if checkpoint.config.get(OWN_LAYOUT):
            model_type = checkpoint.config["model_type"]
            raise ModelError(f"a GGUF file of a {model_type} model runs only on the CPU runner")
        self._adapter = None
        if isinstance(checkpoint, AdaptedCheckpoint):
            self._adapter, checkpoint = checkpoint.adapter, checkpoint.base
        self._checkpoint = checkpoint
        # A config can name an attention kernel to download and run, so the choice is never left to it.
        self._options = {
            "dtype": dtype,
            "attn_implementation": "eager",
            "trust_remote_code": trusted,
        }
        with as_model_errors(checkpoint.source):
            self._config = config = self._read_config(trusted)
            self._is_quantized = _check_quantization(config)
            self._auto_class = _auto_class_for(config)
            self.vocabulary_size = int(config.get_text_config(decoder=True).vocab_size)
            with torch.device("meta"):
                weightless = self._auto_class.from_config(config, **self._options)
            self.weight_bytes = int(sum(parameter.nbytes for parameter in weightless.parameters()))
            if self._adapter:  # It may have added tokens.
                table = weightless.get_input_embeddings().weight
                name = next(name for name, each in weightless.named_parameters() if each is table)
                if shape := self._adapter.replaced_shape(text_model_name(name)):
                    self.vocabulary_size = shape[0]

    def build(self, device: torch.device) -> Model:
        checkpoint = self._checkpoint
        with as_model_errors(checkpoint.source):
            if isinstance(checkpoint, FolderCheckpoint):
                module = self._from_folder(checkpoint, device)
            else:
                with device:
                    module = self._auto_class.from_config(self._config, **self._options)
                for name, parameter in module.named_parameters():
                    values = checkpoint.tensor(name, tuple(parameter.shape)).values(slice(None))
                    parameter.data.copy_(torch.from_numpy(np.array(values)).view_as(parameter))
            if self._adapter:
                merge_adapter(module, self._adapter)
        return Model(module.eval().requires_grad_(False), self.vocabulary_size)

    def _read_config(self, trusted: bool) -> Any:
        checkpoint = self._checkpoint
        if not isinstance(checkpoint, FolderCheckpoint):
            return transformers.AutoConfig.for_model(**checkpoint.config | {"pad_token_id": None})
        if trusted:
            checkpoint.fetch_code()
        elif _needs_own_code(checkpoint.config):
            raise ValueError(
                "it needs its own Python code. Read that, then give --trust-remote-code"
            )
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trusted)

    def _from_folder(self, checkpoint: FolderCheckpoint, device: torch.device) -> Any:
        checkpoint.fetch_weights()
        module, report = self._auto_class.from_pretrained(
            checkpoint.folder,
            config=self._config,
            use_safetensors=True,
            output_loading_info=True,
            device_map=device if self._is_quantized else None,  # Its weights cannot be moved later.
            **self._options,
        )
        if missing := sorted(report["missing_keys"]):  # They would be left random.
            raise ValueError(f"it has no tensor {missing[0]}")
        return module if self._is_quantized else module.to(device)


@contextmanager
def as_model_errors(source: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # Each model's code raises what it likes.
        raise ModelError(f"cannot load {source}: {first_line(error)}") from error


def _check_quantization(config: Any) -> bool:
    """Whether the weights are quantized. If a package is needed for them, the error names it."""
    given = config.to_dict().get("quantization_config")
    given = given or config.get_text_config(decoder=True).to_dict().get("quantization_config")
    if not given:
        return False
    # An unknown method raises here. `from_pretrained` would skip it, and read the weights wrongly.
    quantizer = AutoHfQuantizer.from_config(given, pre_quantized=True)
    quantizer.validate_environment(device_map=None, weights_only=True)
    return True


def _needs_own_code(config: dict[str, Any]) -> bool:
    return "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING


def _auto_class_for(config: Any) -> Any:
    """The class that loads this model as one that generates text."""
    is_decoder = getattr(config.get_text_config(decoder=True), "is_decoder", False)
    encoder_only = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    if config.is_encoder_decoder or encoder_only:
        raise ValueError("it is not a causal language model")
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)
