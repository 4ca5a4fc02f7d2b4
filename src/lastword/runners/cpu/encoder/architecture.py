"""An encoder's config, read into its layers; and its forward pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.core.errors import ModelError
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.encoder.families import FAMILIES, EncoderFamily
from lastword.runners.cpu.encoder.program import EncoderProgram
from lastword.runners.cpu.family import FULL, SLIDING, Family
from lastword.runners.cpu.layers.attention import Attention
from lastword.runners.cpu.layers.mlp import Mlp
from lastword.runners.cpu.program import Output, Stream
from lastword.runners.cpu.rope import read_rope


class Layer(NamedTuple):
    attention: Attention
    mlp: Mlp
    norms: tuple[str, str]


@dataclass(frozen=True)
class EncoderArchitecture:
    family: EncoderFamily
    prefix: str
    stream: Stream
    layers: tuple[Layer, ...]
    vocabulary_size: int
    positions: range
    """The rows of the position table that a text uses."""
    type_count: int

    def write(self, p: EncoderProgram) -> None:
        """The forward pass, from the summed embeddings in `hidden` to the last states there."""
        family, residual = self.family, Output(p.hidden, add=True)
        norms_come_first = family.final_norm is not None
        p.look_up(
            "hidden", f"{self.prefix}{family.tokens}.weight", self.vocabulary_size, p.columns, 1
        )
        rows = p.layer_norm(self.prefix + family.embedding_norm, in_place=True)
        for index, (attention, mlp, (attention_norm, mlp_norm)) in enumerate(self.layers):
            if norms_come_first:
                if index:  # The first layer has only the embedding's norm.
                    rows = p.layer_norm(attention_norm, in_place=False)
                attention.forward(p, rows, residual)
                mlp.forward(p, p.layer_norm(mlp_norm, in_place=False), residual)
            else:
                attention.forward(p, rows, residual)
                mlp.forward(p, p.layer_norm(attention_norm, in_place=True), residual)
                rows = p.layer_norm(mlp_norm, in_place=True)
        if family.final_norm:
            p.layer_norm(self.prefix + family.final_norm, in_place=True)


def read_config(given: Mapping[str, Any]) -> tuple[EncoderFamily, Config]:
    """Raises `ModelError`, naming the key, for a model that would be run wrongly."""
    family = FAMILIES[given["model_type"]]
    required = {**family.required, "is_decoder": (None, False)}
    keys = Family(family.defaults, required, family.keys)
    config = Config(keys, {**family.defaults, **given})
    config.check_supported(given["model_type"])
    return family, config


def read_encoder(checkpoint: Checkpoint) -> EncoderArchitecture:
    family, config = read_config(checkpoint.config)
    prefix = family.prefix if checkpoint.has(f"{family.prefix}{family.tokens}.weight") else ""
    first = int(config.get("pad_token_id") or 0) + 1 if family.counts_from_padding else 0
    layers = range(config.count("num_hidden_layers"))
    return EncoderArchitecture(
        family=family,
        prefix=prefix,
        stream=Stream(config.count("hidden_size"), config.number("layer_norm_eps")),
        layers=tuple(_read_layer(family, config, prefix, index) for index in layers),
        vocabulary_size=config.count("vocab_size"),
        positions=range(first, config.count("max_position_embeddings")),
        type_count=config.count("type_vocab_size") if family.types else 0,
    )


def _read_layer(family: EncoderFamily, config: Config, prefix: str, index: int) -> Layer:
    module, heads = f"{prefix}{family.layer}.{index}", config.count("num_attention_heads")
    head_size, rest = divmod(config.count("hidden_size"), heads)
    if rest or head_size % 2:
        raise ModelError("num_attention_heads must divide hidden_size into heads of an even size")
    rope, window = None, 0
    if not family.positions:
        layer_type = _layer_type(config, index)
        older_key = "local_rope_theta" if layer_type == SLIDING else "global_rope_theta"
        stated = (config.get("rope_parameters") or {}).get(layer_type) or {}
        theta = config.get(older_key) or config.get("global_rope_theta")
        context = config.count("max_position_embeddings")
        rope = read_rope({"rope_theta": theta, **stated}, head_size, context)
        window = config.count("local_attention") // 2 if layer_type == SLIDING else 0
    attention = Attention(
        layer=0,  # A layer's keys are done with before the next layer's are made, so all share a cache.
        module=f"{module}.{family.attention.module}",
        style=family.attention,
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        scale=head_size**-0.5,
        rope=rope,
        window=window,
        kv_layer=0,
    )
    mlp = Mlp(module, family.mlp, config.count("intermediate_size"))
    return Layer(attention, mlp, (f"{module}.{family.norms[0]}", f"{module}.{family.norms[1]}"))


def _layer_type(config: Config, index: int) -> str:
    if listed := config.get("layer_types"):
        return str(listed[min(index, len(listed) - 1)])
    return SLIDING if index % config.count("global_attn_every_n_layers") else FULL
