"""Each tensor of a GGUF file under its Hugging Face name, with how to undo what conversion did.

For example, `blk.3.attn_q.weight` is `model.layers.3.self_attn.q_proj.weight`. A tensor that holds
several is cut into runs of rows: experts get the names that `experts.py` describes. `gguf.py` says
what a location is.
"""

import math
import re
from collections.abc import Iterator

from lastword.checkpoints.gguf_architectures import LAYER, TOP_LEVEL, GgufArchitecture
from lastword.core.errors import ModelError
from lastword.core.events import Json

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.+)")
_EXPERTS = re.compile(r"ffn_(gate|up|down|gate_up)_exps\.(weight|bias)")
_MTP_COPIES = ("nextn.embed_tokens.", "nextn.shared_head_head.")
"""A prediction head's copies of the model's own tensors."""
_AS_STORED = {"interleaved_heads": None, "shift": 0.0, "is_negated_exponential": False}


def locate(
    architecture: GgufArchitecture, config: Json, tensors: dict[str, Json]
) -> dict[str, Json]:
    locations = {}
    for full_name, location in tensors.items():
        match = _NAME.fullmatch(full_name)
        if not match or full_name.startswith("rope_"):
            continue
        layer, name = match.groups()
        prefix = f"model.layers.{layer}." if layer else ""
        if layer and int(layer) >= config["num_hidden_layers"]:  # It is for multi-token prediction.
            is_used = (
                config.get("mtp_num_hidden_layers") and int(layer) == config["num_hidden_layers"]
            )
            if not is_used or name.startswith(_MTP_COPIES):
                continue
            prefix = "mtp." if name.startswith("nextn.") else "mtp.layers.0."
        try:
            for ours, part in _parts(
                architecture, config, name, _AS_STORED | location, bool(layer)
            ):
                locations[prefix + ours] = part
        except KeyError:
            model_type = architecture.model_type
            raise ModelError(
                f"the tensor {full_name} is not supported for {model_type} models"
            ) from None
    return locations


def _parts(
    architecture: GgufArchitecture, config: Json, name: str, location: Json, in_layer: bool
) -> Iterator[tuple[str, Json]]:
    """Raises `KeyError` for a tensor that the model would run without."""
    height = location["shape"][0]
    stem, _, suffix = name.rpartition(".")
    names = (LAYER if in_layer else TOP_LEVEL) | dict(architecture.names)
    if name in names:
        yield names[name], _converted(architecture, config, name, location)
    elif suffix != "weight" and not architecture.biases:
        raise KeyError(name)
    elif experts := _EXPERTS.fullmatch(name):
        yield from _experts(experts[1].split("_"), suffix, location)
    elif stem == "attn_qkv_gate":
        gates = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        yield f"{names['attn_qkv']}.weight", _rows(location, 0, height - gates)
        yield f"{names['attn_gate']}.weight", _rows(location, height - gates, gates)
    elif stem == "ssm_beta_alpha":
        yield f"{names['ssm_beta']}.weight", _rows(location, 0, height // 2)
        yield f"{names['ssm_alpha']}.weight", _rows(location, height // 2, height // 2)
    else:
        yield f"{names[stem]}.{suffix}", _converted(architecture, config, stem, location)


def _experts(parts: list[str], suffix: str, location: Json) -> Iterator[tuple[str, Json]]:
    count, *shape = location["shape"]
    height = shape[0] // len(parts)
    end_to_end = location | {"shape": [count * shape[0], *shape[1:]]}
    for index in range(count * len(parts)):
        expert, part = divmod(index, len(parts))
        yield f"experts.{expert}.{parts[part]}.{suffix}", _rows(end_to_end, index * height, height)


def _rows(location: Json, first: int, count: int) -> Json:
    height, *rest = location["shape"]
    row_bytes = location["bytes"] // height
    offset = location["offset"] + first * row_bytes
    return location | {"offset": offset, "bytes": count * row_bytes, "shape": [count, *rest]}


def _converted(architecture: GgufArchitecture, config: Json, stem: str, location: Json) -> Json:
    shape = location["shape"]
    if stem in ("ssm_a", "ssm_d", "ssm_norm"):
        return location | {"shape": [math.prod(shape)], "is_negated_exponential": stem == "ssm_a"}
    if stem in ("ssm_conv1d", "shortconv.conv"):
        return location | {"shape": [shape[0], 1, shape[-1]]}
    if stem == "ffn_gate_inp_shexp":
        return location | {"shape": [1, shape[-1]]}
    if stem in ("attn_q", "attn_k") and architecture.interleaved:
        return location | {"interleaved_heads": shape[0] // config["head_dim"]}
    if stem.endswith("norm") and architecture.one_added:
        return location | {"shift": -1.0}
    return location
