"""The ways in which a family of models can differ from Llama. Module names are within a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from lastword.runners.cpu.operations import Activation

FULL, SLIDING = "full_attention", "sliding_attention"
DELTA_NET, MAMBA, CONVOLUTION, MLP, EXPERTS = "delta_net", "mamba", "conv", "mlp", "moe"


class Gate(Enum):
    """A sigmoid gate on attention's output."""

    NONE = auto()
    IN_QUERIES = auto()
    """Each head of the query projection is followed by a gate for each of its dimensions."""
    PER_HEAD = auto()


@dataclass(frozen=True)
class AttentionStyle:
    module: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """Here and in `MlpStyle.inputs`, a single name is a tensor that holds all the projections."""
    output: str = "o_proj"
    head_norms: tuple[str, str] | None = None
    """The norms of each head of Q and of K."""
    normalizes_values: bool = False
    biases: bool = False
    output_bias: bool = False
    sinks: bool = False
    gate: Gate = Gate.NONE


@dataclass(frozen=True)
class MlpStyle:
    module: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    activation: Activation = Activation.SILU
    biases: bool = False
    has_gate: bool = True

    @property
    def is_gated(self) -> bool:
        return self.has_gate and self.activation is not Activation.SQUARED_RELU


@dataclass(frozen=True)
class ExpertStyle:
    router: str
    activation: Activation = Activation.SILU
    biases: bool = False
    """The router and the experts have them."""
    sigmoid: bool = False
    """Scores are sigmoids, not a softmax."""
    preferences: str | None = None
    """A tensor that is added to the scores only for choosing."""
    shared: MlpStyle | None = None
    shared_gate: str | None = None


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for keys that a config leaves out. Some keys are read only if they are listed here."""
    required: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Config keys, and the only values that the decoder runs rightly."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """The family's own name for each config key that it spells differently."""
    derive: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda _: {}
    """The config values that follow from others, as transformers' config class works them out."""
    layer_types: Mapping[str, str] = field(default_factory=dict)
    """The layer types that it has besides attention, by their names in a config."""
    windows: bool = False
    """It reads `sliding_window`."""
    multipliers: bool = False
    """It reads Granite's multipliers for the embedding, attention, residuals and logits."""
    scaled_embedding: bool = False
    """Embeddings are multiplied by the square root of the hidden size."""
    gain_offset: float = 0.0
    layer_scalars: bool = False
    """Each layer ends by multiplying the residual stream by a stored number."""
    one_block: bool = False
    """A layer has a mixer or a feed-forward, not both."""
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    input_norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    """Here and in `output_norms`: that of the mixer, and that of the feed-forward."""
    output_norms: tuple[str, str] | None = None
    recurrent: str = ""
    """The module of a mixer that is not attention."""
    attention: AttentionStyle = AttentionStyle()
    mlp: MlpStyle = MlpStyle()
    experts: ExpertStyle | None = None
