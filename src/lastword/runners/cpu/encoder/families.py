"""The encoder families: their tensors' names, and their config's keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lastword.runners.cpu.family import AttentionStyle, MlpStyle
from lastword.runners.cpu.operations import Activation


class Head(NamedTuple):
    """What comes before a classifier's last matrix: `norm(activation(dense(x)))`."""

    dense: str
    activation: str
    classifier: str = "classifier"
    norm: str | None = None


@dataclass(frozen=True)
class EncoderFamily:
    prefix: str
    """Before the encoder's own tensors, in a checkpoint that also has a head."""
    layer: str
    attention: AttentionStyle
    mlp: MlpStyle
    norms: tuple[str, str]
    """A layer's norm for attention, and that for its MLP."""
    text_head: Head
    """In its names, `{prefix}` stands for the one that the checkpoint has."""
    token_head: Head | None = None
    tokens: str = "embeddings.word_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    """None for a family that uses RoPE."""
    types: str | None = "embeddings.token_type_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    final_norm: str | None = None
    """Given if norms come before their blocks. Otherwise each follows its block's residual."""
    counts_from_padding: bool = False
    """The first position is the padding token's id plus one."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)
    required: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)


def _biased_attention(module: str, output: str, *qkv: str) -> AttentionStyle:
    return AttentionStyle(module, qkv, output, biases=True, output_bias=True)


def _biased_mlp(inner: str, output: str) -> MlpStyle:
    return MlpStyle(
        inputs=(inner,), output=output, activation=Activation.GELU_TANH, biases=True, has_gate=False
    )


_GELUS = (None, "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
"""The kernels have the tanh form, which is within 0.0005 of the exact one: far less than rounding."""

_BERT = EncoderFamily(
    prefix="bert.",
    layer="encoder.layer",
    attention=_biased_attention(
        "attention", "output.dense", "self.query", "self.key", "self.value"
    ),
    mlp=_biased_mlp("intermediate.dense", "output.dense"),
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    text_head=Head("{prefix}pooler.dense", "tanh"),
    defaults={"layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2},
    required={"hidden_act": _GELUS, "position_embedding_type": (None, "absolute")},
)
_ROBERTA = replace(
    _BERT,
    prefix="roberta.",
    text_head=Head("classifier.dense", "tanh", "classifier.out_proj"),
    counts_from_padding=True,
    defaults={**_BERT.defaults, "pad_token_id": 1},
)
_MODERN_HEAD = Head("head.dense", "gelu", norm="head.norm")

FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": EncoderFamily(
        prefix="distilbert.",
        layer="transformer.layer",
        attention=_biased_attention("attention", "out_lin", "q_lin", "k_lin", "v_lin"),
        mlp=_biased_mlp("ffn.lin1", "ffn.lin2"),
        norms=("sa_layer_norm", "output_layer_norm"),
        text_head=Head("pre_classifier", "relu"),
        types=None,
        defaults=_BERT.defaults,
        keys={
            "hidden_size": "dim",
            "intermediate_size": "hidden_dim",
            "num_attention_heads": "n_heads",
            "num_hidden_layers": "n_layers",
        },
        required={"hidden_act": _GELUS, "activation": _GELUS},
    ),
    "modernbert": EncoderFamily(
        prefix="model.",
        layer="layers",
        attention=AttentionStyle("attn", ("Wqkv",), "Wo"),
        mlp=MlpStyle(inputs=("mlp.Wi",), output="mlp.Wo", activation=Activation.GELU_TANH),
        norms=("attn_norm", "mlp_norm"),
        text_head=_MODERN_HEAD,
        token_head=_MODERN_HEAD,
        tokens="embeddings.tok_embeddings",
        positions=None,
        types=None,
        embedding_norm="embeddings.norm",
        final_norm="final_norm",
        defaults={
            "norm_eps": 1e-5,
            "max_position_embeddings": 8192,
            "local_attention": 128,
            "global_attn_every_n_layers": 3,
            "global_rope_theta": 160_000.0,
            "local_rope_theta": 10_000.0,
            "classifier_activation": "gelu",
            "classifier_pooling": "cls",
        },
        keys={"layer_norm_eps": "norm_eps"},
        required={"hidden_act": _GELUS, "hidden_activation": _GELUS, "rope_scaling": (None,)},
    ),
}
