"""A GGUF file's hyperparameters, in Hugging Face's terms."""

from typing import Any, NamedTuple

from lastword.checkpoints.gguf_architectures import ARCHITECTURES, GgufArchitecture
from lastword.checkpoints.gguf_tensors import locate
from lastword.core.errors import ModelError
from lastword.core.events import Json

OWN_LAYOUT = "gguf_layout"
"""A config key. If it is set, transformers cannot read the tensors: a gate and its `up` are apart, each
expert is by itself, and a DeltaNet's value heads take its key heads in turn."""
_FULL, _SLIDING = "full_attention", "sliding_attention"
_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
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
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
}


class _File(NamedTuple):
    fields: Json
    """The metadata, without the architecture's prefix."""
    tensors: dict[str, Json]

    def has(self, name: str, layer: int | None = None) -> bool:
        """Whether a layer has this tensor, or with no layer whether any has."""
        if layer is None:
            return any(each.endswith(f".{name}") for each in self.tensors)
        return f"blk.{layer}.{name}" in self.tensors

    def of_layer(self, key: str, layer: int) -> Any:
        value = self.fields.get(key)
        return value[layer] if isinstance(value, list) else value


def translate(metadata: Json, tensors: dict[str, Json]) -> tuple[Json, dict[str, Json]]:
    """The config, and each tensor's location under its Hugging Face name."""
    name = metadata.get("general.architecture")
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(f"the GGUF architecture {name!r} is not supported; these are: {known}")
    architecture = ARCHITECTURES[name]
    file = _File({key.removeprefix(f"{name}."): value for key, value in metadata.items()}, tensors)
    if (experts := file.fields.get("expert_count")) and not architecture.experts:
        raise ModelError(f"{name}.expert_count = {experts} is not supported")
    try:
        config = _config(architecture, file)
        config |= _peculiarities(name, config, file)
    except (LookupError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"the GGUF file lacks a usable {error}") from None
    return config, locate(architecture, config, tensors)


def _config(architecture: GgufArchitecture, file: _File) -> Json:
    fields, keys = file.fields, _CONFIG_KEYS | dict(architecture.keys)
    config = {ours: fields[key] for key, ours in keys.items() if key in fields}
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if isinstance(config.get(key), list):
            config[key] = _uniform(config[key])
    config["num_hidden_layers"] -= fields.get("nextn_predict_layers", 0)
    layers = range(config["num_hidden_layers"])
    if dense := [layer for layer in layers if file.has("ffn_down.weight", layer)]:
        config["intermediate_size"] = file.tensors[f"blk.{dense[0]}.ffn_down.weight"]["shape"][1]
    head_size = config.setdefault(
        "head_dim", config["hidden_size"] // config["num_attention_heads"]
    )
    config |= {
        "model_type": architecture.model_type,
        "vocab_size": file.tensors["token_embd.weight"]["shape"][0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "sliding_window": config.get("sliding_window") or None,
        "partial_rotary_factor": fields.get("rope.dimension_count", head_size) / head_size,
        "rope_scaling": _rope_scaling(fields),
    }
    if architecture.experts or architecture.recurrent:
        config[OWN_LAYOUT] = True
    if architecture.recurrent or isinstance(fields.get("attention.sliding_window_pattern"), list):
        config["layer_types"] = [_layer_type(architecture, file, layer) for layer in layers]
    return config


def _uniform(counts: list[int]) -> Any:
    """A file may give a count for each layer. If those that have any agree, that is the model's."""
    distinct = set(counts) - {0}
    return distinct.pop() if len(distinct) == 1 else counts


def _layer_type(architecture: GgufArchitecture, file: _File, layer: int) -> str | None:
    if file.has("ssm_conv1d.weight", layer) or file.has("shortconv.conv.weight", layer):
        return architecture.recurrent
    if not file.has("attn_output.weight", layer):
        return "moe" if file.has("ffn_gate_inp.weight", layer) else "mlp"
    return _SLIDING if file.of_layer("attention.sliding_window_pattern", layer) else _FULL


def _peculiarities(name: str, config: Json, file: _File) -> Json:
    """What an architecture's files leave out, or say in a way of their own."""
    fields = file.fields
    # Granite's files use this field to say whether the model has RoPE at all.
    has_rope = fields.get("rope.scaling.finetuned") is not False
    match name:
        case "granite" | "granitemoe":
            return {} if has_rope else {"partial_rotary_factor": 0}
        case "granitehybrid":
            return {
                "position_embedding_type": "rope" if has_rope else None,
                "num_local_experts": fields.get("expert_count", 0),
                "mamba_expand": fields["ssm.inner_size"] // config["hidden_size"],
                "mamba_conv_bias": file.has("ssm_conv1d.bias"),
            }
        case "nemotron_h" | "nemotron_h_moe":
            return {
                "mamba_head_dim": fields["ssm.inner_size"] // config["mamba_num_heads"],
                "use_conv_bias": file.has("ssm_conv1d.bias"),
            }
        case "qwen3moe":
            return {"norm_topk_prob": fields.get("expert_weights_norm", True)}
        case "qwen35" | "qwen35moe":
            return {
                "mtp_num_hidden_layers": fields.get("nextn_predict_layers", 0),
                "linear_value_head_dim": fields["ssm.inner_size"] // fields["ssm.time_step_rank"],
            }
        case "gemma3":
            # The file does not hold this value. It is the head's size in all but the 27B model.
            is_27b = config["num_hidden_layers"] == 62
            hidden_per_head = config["hidden_size"] // config["num_attention_heads"]
            return {"query_pre_attn_scalar": hidden_per_head if is_27b else config["head_dim"]}
        case "gemma4":
            return _gemma_4(config, file) | _rope_by_layer_type(config)
        case "lfm2" | "lfm2moe":
            return {
                "block_auto_adjust_ff_dim": False,
                "use_expert_bias": file.has("exp_probs_b.bias"),
            }
        case "lfm3":
            return _rope_by_layer_type(config) | {
                "use_sandwich_norm": file.has("post_ffw_norm.weight"),
                "use_attention_gate": file.has("attn_gate.weight"),
            }
        case "gpt-oss" if config["rope_scaling"]:
            return {"rope_scaling": {"truncate": False} | config["rope_scaling"]}
    return {}


def _gemma_4(config: Json, file: _File) -> Json:
    own = {}
    for layer, layer_type in enumerate(config["layer_types"]):
        slides = layer_type == _SLIDING
        own[str(layer)] = {
            "head_dim": file.fields[
                "attention.key_length_swa" if slides else "attention.key_length"
            ],
            "num_key_value_heads": file.of_layer("attention.head_count_kv", layer),
            "intermediate_size": file.of_layer("feed_forward_length", layer),
            "attention_k_eq_v": not file.has("attn_v.weight", layer),
        }
    table = file.tensors.get("per_layer_token_embd.weight")
    return {
        "per_layer_config": own,
        "enable_moe_block": file.has("ffn_gate_inp.weight"),
        "vocab_size_per_layer_input": table["shape"][0] if table else None,
    }


def _rope_by_layer_type(config: Json) -> Json:
    """The file's scaling is for the layers that see every position."""
    sliding = {"rope_theta": config.get("rope_local_base_freq", 1e4)}
    return {"rope_scaling": {_SLIDING: sliding, _FULL: config["rope_scaling"] or {}}}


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
    settings = {
        "rope_type": rope_type,
        "factor": fields.get("rope.scaling.factor"),
        "beta_fast": fields.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": fields.get("rope.scaling.yarn_beta_slow"),
        "attention_factor": _yarn_amplitude(fields),
        "truncate": fields.get("rope.scaling.yarn_truncate"),
        "mscale": 1.0,
        "mscale_all_dim": fields.get("rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": fields.get("attention.temperature_scale"),
        "original_max_position_embeddings": original_context,
    }
    return {key: value for key, value in settings.items() if value is not None}
