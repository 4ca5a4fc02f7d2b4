"""For each family that has some, the config values that follow from others."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from lastword.runners.cpu.family import FULL, SLIDING

Values: TypeAlias = Mapping[str, Any]


def _layers(values: Values) -> range:
    return range(values["num_hidden_layers"])


def _every(n: int, otherwise: str, values: Values) -> list[str]:
    """The stated layer types, or else full attention in every n-th layer."""
    stated = values.get("layer_types")
    return list(stated or [otherwise if (layer + 1) % n else FULL for layer in _layers(values)])


def qwen_3_moe(values: Values) -> Values:
    step = values.get("decoder_sparse_step") or 1
    between = [layer for layer in _layers(values) if (layer + 1) % step]
    return {
        "num_experts": values.get("num_local_experts", values.get("num_experts", 128)),
        "mlp_only_layers": [*(values.get("mlp_only_layers") or ()), *between],
    }


def qwen_3_5(values: Values) -> Values:
    return {"layer_types": _every(values["full_attention_interval"], "linear_attention", values)}


def granite_4(values: Values) -> Values:
    inner_size = values["mamba_expand"] * values["hidden_size"]
    return {"mamba_d_head": inner_size // values["mamba_n_heads"]}


def gemma_4(values: Values) -> Values:
    layer_types = [*_every(6, SLIDING, values)[:-1], FULL]
    stated = values.get("per_layer_config")
    own = {int(layer): dict(each) for layer, each in (stated or {}).items()}
    first_shared = len(layer_types) - (values["num_kv_shared_layers"] or 0)
    for layer, layer_type in enumerate(layer_types):
        settings = own.setdefault(layer, {})
        if layer_type == SLIDING:
            settings["attention_k_eq_v"] = False
        elif stated is None:
            settings["head_dim"] = values["global_head_dim"]
            if values["attention_k_eq_v"] and values.get("num_global_key_value_heads"):
                settings["num_key_value_heads"] = values["num_global_key_value_heads"]
        if layer >= first_shared:
            before = [each for each in range(first_shared) if layer_types[each] == layer_type]
            settings["kv_layer"] = before[-1]
            if values.get("use_double_wide_mlp"):
                settings["intermediate_size"] = 2 * values["intermediate_size"]
    derived = {"layer_types": layer_types, "per_layer_config": own}
    return derived if values.get("enable_moe_block") else derived | {"num_experts": 0}


def _lfm(values: Values) -> dict[str, Any]:
    return {"tie_word_embeddings": values.get("tie_embedding", values["tie_word_embeddings"])}


def lfm_2(values: Values) -> Values:
    size = values.get("block_ff_dim", values.get("intermediate_size"))
    if values.get("block_auto_adjust_ff_dim", True):
        size = int(2 * size / 3)
        if (multiplier := values.get("block_ffn_dim_multiplier", 1.0)) is not None:
            size = int(multiplier * size)
            size += -size % values.get("block_multiple_of", 256)
    full = _layers(values) if values.get("full_attn_idxs") is None else values["full_attn_idxs"]
    listed = [FULL if layer in full else "conv" for layer in _layers(values)]
    layer_types = values.get("layer_types") or listed
    return _lfm(values) | {"intermediate_size": size, "layer_types": layer_types}


def lfm_2_moe(values: Values) -> Values:
    return _lfm(values) | {"mlp_only_layers": list(range(values["num_dense_layers"]))}


def lfm_3(values: Values) -> Values:
    cycle = (SLIDING, "conv", FULL, "conv")
    listed = [cycle[layer % 4] if layer else "conv" for layer in _layers(values)]
    return {"layer_types": values.get("layer_types") or listed}


def gpt_oss(values: Values) -> Values:
    """The checkpoint reads its MXFP4 experts itself."""
    is_mxfp4 = (values.get("quantization_config") or {}).get("quant_method") == "mxfp4"
    return {"quantization_config": None} if is_mxfp4 else {}


def nemotron(values: Values) -> Values:
    kinds = {"M": "mamba", "E": "moe", "*": FULL, "-": "mlp"}
    listed = values.get("layers_block_type") or values.get("layer_types")
    listed = listed or [kinds[letter] for letter in values["hybrid_override_pattern"]]
    older = {
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    }
    renamed = {new: values[old] for old, new in older.items() if old in values}
    return renamed | {"layer_types": listed, "num_hidden_layers": len(listed)}
