"""The table of encoders that the native runner computes, each by how it departs from BERT."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rollserve.engine.runners.families import Config, Fields, layer_types


class LayerNames(NamedTuple):
    """If neighbouring names are the same, that tensor holds those matrices on top of each other."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class Head(NamedTuple):
    """What turns a hidden state into a score for each label. Only `classifier` is always there."""

    dense: str | None = None
    activation: str = "tanh"
    classifier: str = "classifier"
    has_dense_bias: bool = True
    norm: str | None = None
    takes_mean: bool = False  # of a text's states, in place of its first


@dataclass(frozen=True)
class EncoderFamily:
    prefix: str  # of the encoder's tensors, in a checkpoint that has a head
    text_head: Callable[[Config], Head]
    token_head: Callable[[Config], Head] = lambda _: Head()
    names: LayerNames = LayerNames()
    words: str = "embeddings.word_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    has_token_types: bool = True
    # If there is one, positions count from the id after it, and tokens with this id are not counted.
    position_pad_id: Callable[[Config], int | None] = lambda _: None
    relative_bias: str | None = None
    is_modern: bool = False  # It has RoPE, windows and a gated MLP, and a branch's norm comes before the branch.
    defaults: Fields = field(default_factory=dict)  # transformers', where they are not those of DEFAULTS
    derived: Callable[[Config], Fields] = lambda _: {}  # BERT's fields, from the family's own


DEFAULTS: Fields = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 0}


def _distilbert(c: Config) -> Fields:
    sizes = {"hidden_size": c.dim, "intermediate_size": c.hidden_dim}
    counts = {"num_attention_heads": c.n_heads, "num_hidden_layers": c.n_layers}
    return sizes | counts | {"hidden_act": c.activation, "layer_norm_eps": 1e-12}


def _modernbert(c: Config) -> Fields:
    bases = {"rope_theta": c.global_rope_theta, "rope_local_base_freq": c.local_rope_theta}
    renamed = {"hidden_act": c.hidden_activation, "layer_norm_eps": c.norm_eps}
    return bases | renamed | layer_types(c, lambda i: i % c.global_attn_every_n_layers)


def _modern_head(c: Config) -> Head:
    return Head("head.dense", c.classifier_activation, has_dense_bias=c.classifier_bias, norm="head.norm")


_TWO_LAYERS = Head("classifier.dense", classifier="classifier.out_proj")
_ROBERTA = EncoderFamily(
    "roberta", lambda _: _TWO_LAYERS, position_pad_id=lambda c: int(c.pad_token_id), defaults={"pad_token_id": 1}
)

ENCODER_FAMILIES = {
    "bert": EncoderFamily("bert", lambda _: Head("pooler.dense")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": EncoderFamily(
        "distilbert",
        lambda _: Head("pre_classifier", "relu"),
        names=LayerNames(
            layers="transformer.layer",
            qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            attention_output="attention.out_lin",
            attention_norm="sa_layer_norm",
            up="ffn.lin1",
            down="ffn.lin2",
            mlp_norm="output_layer_norm",
        ),
        has_token_types=False,
        defaults={"activation": "gelu"},
        derived=_distilbert,
    ),
    "mpnet": EncoderFamily(
        "mpnet",
        lambda _: _TWO_LAYERS,
        names=LayerNames(
            qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
            attention_output="attention.attn.o",
            attention_norm="attention.LayerNorm",
        ),
        has_token_types=False,
        position_pad_id=lambda _: 1,
        relative_bias="encoder.relative_attention_bias",
        defaults={"pad_token_id": 1},
    ),
    "modernbert": EncoderFamily(
        "model",
        lambda c: _modern_head(c)._replace(takes_mean=c.classifier_pooling == "mean"),
        _modern_head,
        LayerNames("layers", ("attn.Wqkv",) * 3, "attn.Wo", "attn_norm", "mlp.Wi", "mlp.Wo", "mlp_norm"),
        words="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        has_token_types=False,
        is_modern=True,
        defaults={
            **dict.fromkeys(("hidden_activation", "classifier_activation"), "gelu"),
            **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
            "norm_eps": 1e-5,
            "pad_token_id": 50283,
            "classifier_pooling": "cls",
            "layer_types": None,
            "global_attn_every_n_layers": 3,
            "local_attention": 128,
            "global_rope_theta": 160_000.0,
            "local_rope_theta": 10_000.0,
        },
        derived=_modernbert,
    ),
}
