"""Whole models with random weights, small enough to make on the spot."""

from dataclasses import replace

from treadle.backend import (
    ALL_FORMATS,
    UNIT_SIZE,
    Activation,
    Gated,
    Rotary,
)
from treadle.models import names
from treadle.models.decoder import Decoder, Layer, lay_out
from treadle.models.layout import ModelLayout


def _layers(head_size: int, *windows: int | None, turned: int | None = None) -> tuple[Layer, ...]:
    size = turned or head_size
    frequencies = tuple(10000 ** (-i / size) for i in range(0, size, 2))
    rotary = Rotary(frequencies=frequencies, head_size=head_size, amplitude=1.1 if turned else 1)
    return tuple(Layer(scale=head_size**-0.5, rotary=rotary, window=window) for window in windows)


EVEN = Decoder(
    vocab_size=300,
    context=1024,
    hidden_size=96,
    mlp_size=160,
    heads=6,
    kv_heads=2,
    head_size=16,
    epsilon=1e-6,
    layers=_layers(16, None, None),
    activation=Gated(function="silu"),
    qkv_bias=True,
)
# No size is a multiple of a group or of a vector.
UNEVEN = replace(
    EVEN,
    hidden_size=60,
    mlp_size=75,
    kv_heads=3,
    head_size=10,
    layers=_layers(10, 40, None),
    tied_head=True,
    output_bias=True,
    mlp_bias=True,
)
# For the formats with units.
WIDE = replace(
    EVEN,
    hidden_size=UNIT_SIZE,
    mlp_size=UNIT_SIZE,
    heads=UNIT_SIZE // 32,
    head_size=32,
    layers=_layers(32, None),
)
# Each of these puts the ops in another order, which a backend that fuses them must respect.
GEMMA_LIKE = replace(
    EVEN,
    names=names.GEMMA3,
    layers=_layers(16, 40, turned=12) + _layers(16, None),
    activation=Gated(function="gelu_tanh"),
    tied_head=True,
    embedding_scale=4,
    score_cap=2,
    logit_cap=3,
)
GPT_LIKE = replace(
    EVEN,
    names=names.GPT2,
    context=160,
    kv_heads=6,
    layers=(Layer(scale=0.25), Layer(scale=0.125)),
    activation=Activation(function="gelu"),
    output_bias=True,
    mlp_bias=True,
    has_layer_norms=True,
)
OPT_LIKE = replace(
    GPT_LIKE,
    names=replace(names.OPT, final_norm=None, project_in="in", project_out="out"),
    activation=Activation(function="relu"),
    tied_head=True,
    norms_first=False,
    embedding_size=64,
    position_offset=2,
)
_DECODERS = {
    **{"even": EVEN, "uneven": UNEVEN, "wide": WIDE},
    **{"like Gemma": GEMMA_LIKE, "like GPT-2": GPT_LIKE, "like OPT": OPT_LIKE},
}
FAMILIES = ("like Gemma", "like GPT-2", "like OPT")


def lay_out_model(name: str) -> ModelLayout:
    return lay_out(_DECODERS[name])


def usual_model(format: str) -> str:
    return "wide" if ALL_FORMATS[format].has_units else "even"
