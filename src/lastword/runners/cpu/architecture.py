"""A model's config, read into the layers of a decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.core.errors import ModelError
from lastword.runners.cpu.cache import CacheLayout
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.families import FAMILIES, MULTIMODAL
from lastword.runners.cpu.family import CONVOLUTION, DELTA_NET, EXPERTS, FULL, MAMBA, MLP, SLIDING
from lastword.runners.cpu.layers.attention import Attention
from lastword.runners.cpu.layers.convolution import ShortConvolution
from lastword.runners.cpu.layers.delta_net import DeltaNet
from lastword.runners.cpu.layers.experts import Experts
from lastword.runners.cpu.layers.layer import Block, Body, Layer, Mixer, Parallel
from lastword.runners.cpu.layers.mamba import Mamba
from lastword.runners.cpu.layers.mlp import Mlp
from lastword.runners.cpu.layers.per_layer_embedding import PerLayerEmbedding
from lastword.runners.cpu.layers.prediction import PredictionHead
from lastword.runners.cpu.layout import padded
from lastword.runners.cpu.operations import SoftCap
from lastword.runners.cpu.packing import Source, padded_range
from lastword.runners.cpu.pointers import FloatPointer
from lastword.runners.cpu.program import Program, Stream

_MIXERS: Mapping[str, Callable[[Config], Mixer]] = {
    FULL: Attention.read,
    SLIDING: Attention.read,
    DELTA_NET: DeltaNet.read,
    MAMBA: Mamba.read,
    CONVOLUTION: ShortConvolution.read,
}


@dataclass(frozen=True)
class Architecture:
    stream: Stream
    layers: tuple[Layer, ...]
    vocabulary_size: int
    context: int
    embedding: str
    embedding_scale: float
    per_layer_embedding: PerLayerEmbedding | None
    final_norm: str
    head: str
    logit_scale: float
    logit_cap: float | None
    prediction_head: PredictionHead | None

    @property
    def mixers(self) -> dict[int, Mixer]:
        return {index: each.mixer.body for index, each in enumerate(self.layers) if each.mixer}

    @property
    def long_rope_after(self) -> int | None:
        ropes = [mixer.rope for mixer in self.mixers.values() if isinstance(mixer, Attention)]
        return next((rope.long_rope_after for rope in ropes if rope), None)

    def body(self, checkpoint: Checkpoint, bits: int) -> Program:
        """The forward pass, from tokens to the stream that the last layer leaves."""
        states = {index: mixer.state for index, mixer in self.mixers.items() if mixer.state}
        if self.prediction_head:
            states |= self.prediction_head.states
        p = Program(checkpoint, bits, self.stream, CacheLayout(states))
        size = self.vocabulary_size
        p.look_up("hidden", f"{self.embedding}.weight", size, p.columns, self.embedding_scale)
        if self.prediction_head:
            self.prediction_head.prepare(p)
        if self.per_layer_embedding:
            self.per_layer_embedding.prepare(p)
        for layer in self.layers:
            layer.forward(p)
        return p

    def program(self, checkpoint: Checkpoint, bits: int) -> Program:
        """The whole pass, to the buffer `logits`."""
        p, size = self.body(checkpoint, bits), self.vocabulary_size
        p.wanted_only = True
        normed = p.normalize(p.hidden, self.final_norm, p.columns, self.logit_scale)
        head_start = len(p.operations)
        logits = p.buffer("logits", FloatPointer, padded(size))
        head = Source(f"{self.head}.weight", size, padded_range(size), sensitive=True)
        tied = p.lookups.get(head.name)
        p.multiply(
            normed, tied.table if tied else p.matrix([head], p.columns), logits, padded(size)
        )
        if self.logit_cap:
            p.run(SoftCap(logits, padded(size), self.logit_cap))
        if self.prediction_head:
            self.prediction_head.forward(p, self.final_norm, p.operations[head_start:])
        return p


def read_architecture(given: Mapping[str, Any], *, predicts: bool = False) -> Architecture:
    """Raises `ModelError`, naming the key, for a model that the decoder would run wrongly.

    If it `predicts`, it includes any multi-token prediction head that the config lists.
    """
    config = _read_config(given)
    family, hidden_size = config.family, config.count("hidden_size")
    per_layer_embedding = PerLayerEmbedding.read(config)
    layers = range(config.count("num_hidden_layers"))
    is_capped = config.option("final_logit_softcapping")
    embedding_scale = hidden_size**0.5 if family.scaled_embedding else 1
    return Architecture(
        stream=Stream(hidden_size, config.number("rms_norm_eps", 1e-6), family.gain_offset),
        layers=tuple(_read_layer(config.of_layer(each), per_layer_embedding) for each in layers),
        vocabulary_size=config.count("vocab_size"),
        context=config.count("max_position_embeddings", 2048),
        embedding=family.embedding,
        embedding_scale=config.multiplier("embedding_multiplier", embedding_scale),
        per_layer_embedding=per_layer_embedding,
        final_norm=family.final_norm,
        head=family.embedding if config.get("tie_word_embeddings") else "lm_head",
        logit_scale=1 / config.multiplier("logits_scaling"),
        logit_cap=config.number("final_logit_softcapping") if is_capped else None,
        prediction_head=_read_prediction_head(config) if predicts else None,
    )


def _read_config(given: Mapping[str, Any]) -> Config:
    model_type, text = str(given.get("model_type")), given.get("text_config") or {}
    if model_type in MULTIMODAL:
        model_type = str(text.get("model_type") or MULTIMODAL[model_type])
    if model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise ModelError(f"model_type {model_type!r} is not supported; these are: {known}")
    family = FAMILIES[model_type]
    values = {**family.defaults, **given, **text}
    try:
        config = Config(family, {**values, **family.derive(values)})
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"the config of this {model_type} model is unusable: {error!r}") from None
    config.check_supported(model_type)
    return config


def _read_layer(config: Config, per_layer_embedding: PerLayerEmbedding | None) -> Layer:
    family, layer_type = config.family, config.layer_type
    mixer_input, feed_forward_input = map(config.module, family.input_norms)
    mixer_output = feed_forward_output = None
    if family.output_norms and config.option("use_sandwich_norm") is not False:
        mixer_output, feed_forward_output = map(config.module, family.output_norms)

    mixer = None
    if layer_type in _MIXERS:
        mixer = Block(mixer_input, _MIXERS[layer_type](config), mixer_output)
    feed_forward: Block[Body] | Parallel | None = None
    if config.option("enable_moe_block"):
        feed_forward = _mlp_beside_experts(config)
    elif not (mixer and family.one_block):
        feed_forward = Block(feed_forward_input, _read_feed_forward(config), feed_forward_output)
    return Layer(
        mixer,
        feed_forward,
        residual_scale=config.multiplier("residual_multiplier"),
        embedding=per_layer_embedding.block(config) if per_layer_embedding else None,
        scalar=config.module("layer_scalar") if family.layer_scalars else None,
    )


def _read_prediction_head(config: Config) -> PredictionHead | None:
    if not config.option("mtp_num_hidden_layers"):
        return None
    number, values = config.count("num_hidden_layers"), {**config.values, "layer_types": [FULL]}
    layer = _read_layer(Config(config.family, values, number, "mtp.layers.0"), None)
    return PredictionHead(number, config.count("hidden_size"), layer)


def _read_feed_forward(config: Config) -> Body:
    family = config.family
    is_dense = config.layer_type == MLP or config.layer in (config.get("mlp_only_layers") or ())
    has_experts = config.layer_type == EXPERTS or config.get("num_experts")
    if family.experts and has_experts and not is_dense:
        return Experts.read(config, config.module(f"{family.input_norms[1]}.weight"))
    return Mlp.read(config, family.mlp, "intermediate_size")


def _mlp_beside_experts(config: Config) -> Parallel:
    """Each has its own norms, and so has the router."""
    module, gains = config.module, config.module("router.scale")
    before, after = module("pre_feedforward_layernorm"), module("post_feedforward_layernorm")
    mlp = Mlp.read(config, config.family.mlp, "intermediate_size")
    experts = Experts.read(
        config, gains, config.count("hidden_size") ** -0.5, module("router.per_expert_scale")
    )
    blocks: tuple[Block[Body], ...] = (
        Block(before, mlp, f"{after}_1"),
        Block(f"{before}_2", experts, f"{after}_2"),
    )
    return Parallel(blocks, after)
