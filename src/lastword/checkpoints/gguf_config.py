"""A GGUF file's hyperparameters and tensor names, in Hugging Face's terms."""

from typing import Any

from lastword.core.errors import ModelError
from lastword.core.events import Json

_MODEL_TYPES = {name: name for name in ("llama", "smollm3", "granite", "qwen2", "qwen3", "phi3")}
_MODEL_TYPES["gemma3"] = "gemma3_text"
_INTERLEAVED = ("llama", "smollm3", "granite")
"""The architectures whose Q and K rows are reordered when they are converted to GGUF."""
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.rope_pattern": "no_rope_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_TOP_LEVEL_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_LAYER_MODULES_BY_ARCHITECTURE = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


def translate(metadata: Json, tensors: dict[str, Json]) -> tuple[Json, dict[str, Json]]:
    """The config, and each tensor's location under its Hugging Face name."""
    architecture = metadata.get("general.architecture")
    if architecture not in _MODEL_TYPES:
        known = ", ".join(_MODEL_TYPES)
        raise ModelError(
            f"the GGUF architecture {architecture!r} is not supported; these are: {known}"
        )
    fields = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if experts := fields.get("expert_count"):
        raise ModelError(f"{architecture}.expert_count = {experts} is not supported")
    config = _config(architecture, fields, tensors)
    locations = {}
    for name, location in tensors.items():
        if not name.startswith("rope_"):
            our_name, conversion = _translate_tensor(architecture, config, name)
            locations[our_name] = location | conversion
    return config, locations


def _config(architecture: str, fields: Json, tensors: dict[str, Json]) -> Json:
    config = {
        ours: _uniform(fields[key]) if "head_count" in key else fields[key]
        for key, ours in _CONFIG_KEYS.items()
        if key in fields
    }
    try:
        config["vocab_size"] = tensors["token_embd.weight"]["shape"][0]
        config["intermediate_size"] = tensors["blk.0.ffn_down.weight"]["shape"][1]
        hidden_per_head = config["hidden_size"] // config["num_attention_heads"]
    except (KeyError, TypeError) as error:
        raise ModelError(f"the GGUF file lacks a usable {error}") from None
    head_size = config.setdefault("head_dim", hidden_per_head)
    config |= {
        "model_type": _MODEL_TYPES[architecture],
        "tie_word_embeddings": "output.weight" not in tensors,
        "sliding_window": config.get("sliding_window") or None,
        "partial_rotary_factor": fields.get("rope.dimension_count", head_size) / head_size,
        "rope_scaling": _rope_scaling(fields),
    }
    # Granite's files use this field to say whether the model has RoPE at all.
    if architecture == "granite" and fields.get("rope.scaling.finetuned") is False:
        config["partial_rotary_factor"] = 0
    if architecture == "gemma3":
        # The file does not hold this value. It is the head's size in all but the 27B model.
        is_27b = config["num_hidden_layers"] == 62
        config["query_pre_attn_scalar"] = hidden_per_head if is_27b else head_size
    return config


def _uniform(value: Any) -> Any:
    """A file may give a count for each layer. If they all agree, that is the model's count."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _yarn_amplitude(fields: Json) -> float | None:
    """The field holds a config's `attention_factor`, which is over 1, or else its `attn_factor`.

    That is a multiplier, which transformers and llama.cpp both ignore.
    """
    factor: float = fields.get("rope.scaling.yarn_attn_factor", 1)
    return factor if factor > 1 else None


def _rope_scaling(fields: Json) -> Json | None:
    original_context = fields.get("rope.scaling.original_context_length")
    if "rope_freqs.weight" in fields:
        # Llama 3's scaling is stored already worked out, as a factor for each frequency.
        return {"rope_type": "linear", "factor": fields["rope_freqs.weight"]}
    if "rope_factors_long.weight" in fields:
        return {
            "rope_type": "longrope",
            "attention_factor": fields.get("rope.scaling.attn_factor"),
            "long_factor": fields["rope_factors_long.weight"],
            "short_factor": fields.get("rope_factors_short.weight"),
            "original_max_position_embeddings": original_context,
        }
    rope_type = fields.get("rope.scaling.type", "none")
    if rope_type == "none":
        return None
    return {
        "rope_type": rope_type,
        "factor": fields.get("rope.scaling.factor"),
        "beta_fast": fields.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": fields.get("rope.scaling.yarn_beta_slow"),
        "attention_factor": _yarn_amplitude(fields),
        "original_max_position_embeddings": original_context,
    }


def _translate_tensor(architecture: str, config: Json, name: str) -> tuple[str, Json]:
    """A tensor's Hugging Face name, and how to undo what conversion to GGUF did to its values.

    For example, `blk.3.attn_q.weight` is `model.layers.3.self_attn.q_proj.weight`.
    """
    rest, _, suffix = name.rpartition(".")
    block, _, stem = rest.rpartition(".")
    if block:
        modules = _LAYER_MODULES | _LAYER_MODULES_BY_ARCHITECTURE.get(architecture, {})
        prefix = f"model.layers.{block.rpartition('.')[2]}."
    else:
        modules, prefix = _TOP_LEVEL_MODULES, ""
    has_biases = architecture == "qwen2"
    if stem not in modules or (suffix != "weight" and not has_biases):
        raise ModelError(f"the tensor {name} is not supported for {architecture} models")

    query_heads = config["num_attention_heads"]
    heads = {"attn_q": query_heads, "attn_k": config.get("num_key_value_heads", query_heads)}
    # Gemma adds 1 to a norm's gains as it runs. In a GGUF file, that has already been done.
    one_added = architecture == "gemma3" and stem.endswith("norm")
    conversion = {
        "interleaved_heads": heads.get(stem) if architecture in _INTERLEAVED else None,
        "shift": -1.0 if one_added else 0.0,
    }
    return f"{prefix}{modules[stem]}.{suffix}", conversion
