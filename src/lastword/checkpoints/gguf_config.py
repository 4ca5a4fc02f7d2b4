"""A GGUF file's hyperparameters and tensor names, in Hugging Face's terms."""

from typing import Any

from lastword.core.errors import ModelError
from lastword.core.events import Json

_MODEL_TYPES = {name: name for name in ("llama", "smollm3", "granite", "qwen2", "qwen3", "phi3")}
_MODEL_TYPES["gemma3"] = "gemma3_text"
_INTERLEAVED = ("llama", "smollm3", "granite")
_KEYS = {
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
_WHOLE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_OWN_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


def translate(metadata: Json, tensors: dict[str, Json]) -> tuple[Json, dict[str, Json]]:
    """The config, and each tensor's place under its Hugging Face name."""
    kind = metadata.get("general.architecture")
    if kind not in _MODEL_TYPES:
        raise ModelError(
            f"the GGUF architecture {kind!r} is not supported; these are: {', '.join(_MODEL_TYPES)}"
        )
    own = {key.removeprefix(f"{kind}."): value for key, value in metadata.items()}
    if own.get("expert_count"):
        raise ModelError(f"{kind}.expert_count = {own['expert_count']} is not supported")
    config = {
        ours: _uniform(own[key]) if "head_count" in key else own[key]
        for key, ours in _KEYS.items()
        if key in own
    }
    try:
        config["vocab_size"] = tensors["token_embd.weight"]["shape"][0]
        config["intermediate_size"] = tensors["blk.0.ffn_down.weight"]["shape"][1]
        head = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    except (KeyError, TypeError) as error:
        raise ModelError(f"the GGUF file lacks a usable {error}") from None
    config |= {
        "model_type": _MODEL_TYPES[kind],
        "tie_word_embeddings": "output.weight" not in tensors,
        "sliding_window": config.get("sliding_window") or None,
        "partial_rotary_factor": own.get("rope.dimension_count", head) / head,
        "rope_scaling": _rope_scaling(own),
    }
    if kind == "granite" and own.get("rope.scaling.finetuned") is False:  # Its switch for RoPE.
        config["partial_rotary_factor"] = 0
    if kind == "gemma3":  # The file does not say; only the 27B model, of 62 layers, differs.
        largest = config["num_hidden_layers"] == 62
        config["query_pre_attn_scalar"] = (
            config["hidden_size"] // config["num_attention_heads"] if largest else head
        )
    named = dict(
        _named(kind, config, name, place) for name, place in tensors.items() if name[:5] != "rope_"
    )
    return config, named


def _uniform(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _rope_scaling(own: Json) -> Json | None:
    original = {"original_max_position_embeddings": own.get("rope.scaling.original_context_length")}
    if "rope_freqs.weight" in own:
        return {"rope_type": "linear", "factor": own["rope_freqs.weight"]}
    if "rope_factors_long.weight" in own:
        factors = {
            f"{kind}_factor": own.get(f"rope_factors_{kind}.weight") for kind in ("long", "short")
        }
        return {
            "rope_type": "longrope",
            "attention_factor": own.get("rope.scaling.attn_factor"),
            **factors,
            **original,
        }
    if (kind := own.get("rope.scaling.type", "none")) == "none":
        return None
    yarn = {name: own.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
    yarn["attention_factor"] = own.get("rope.scaling.yarn_attn_factor")
    return {"rope_type": kind, "factor": own.get("rope.scaling.factor"), **yarn, **original}


def _named(kind: str, config: Json, name: str, place: Json) -> tuple[str, Json]:
    *layer, stem, suffix = name.split(".") if "." in name else ("", name, "")
    ours = (_IN_LAYER | _OWN_NAMES.get(kind, {}) if layer else _WHOLE).get(stem)
    if not ours or (suffix != "weight" and kind != "qwen2"):
        raise ModelError(f"the tensor {name} is not supported for {kind} models")
    heads = {"attn_q": config["num_attention_heads"]}
    heads["attn_k"] = config.get("num_key_value_heads", heads["attn_q"])
    extra = {
        "interleaved_heads": heads.get(stem) if kind in _INTERLEAVED else None,
        "shift": -1.0
        if kind == "gemma3" and stem.endswith("norm")
        else 0.0,  # It adds 1 to its gains.
    }
    return (
        f"model.layers.{layer[-1]}.{ours}.{suffix}" if layer else f"{ours}.{suffix}",
        place | extra,
    )
