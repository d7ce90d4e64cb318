"""Whole models with random weights, small enough to make on the spot."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from treadle.backend import ALL_FORMATS, UNIT_SIZE, Rotary
from treadle.models import layers
from treadle.models.families import gemma, gpt2, opt
from treadle.models.layers import Heads
from treadle.models.layout import ModelLayout
from treadle.models.module import Module

_VOCABULARY, _HIDDEN, _MLP, _EPSILON = 300, 96, 160, 1e-6
_CONTEXT, _POSITIONS = 1024, 160
_UNTURNED = [Heads(count=6, kv_count=6, size=16, scale=scale) for scale in (0.25, 0.125)]


def _heads(count: int, kv_count: int, size: int, turned: int | None = None) -> Heads:
    frequencies = tuple(10000 ** (-i / (turned or size)) for i in range(0, turned or size, 2))
    rotary = Rotary(frequencies=frequencies, head_size=size, amplitude=1.1 if turned else 1)
    return Heads(count=count, kv_count=kv_count, size=size, scale=size**-0.5, rotary=rotary)


def _like_qwen(
    hidden: int, mlp: int, heads: Heads, windows: Sequence[int | None], is_uneven: bool = False
) -> ModelLayout:
    model = layers.body(Module.root(is_tied=is_uneven), _EPSILON)
    x = layers.embed(model, _VOCABULARY, hidden)
    for layer, window in zip(model.layers(len(windows)), windows, strict=True):
        x = layers.attention_block(layer, x, replace(heads, window=window), True, is_uneven)
        y = layers.rms_norm(layer["post_attention_layernorm"], x)
        x = layers.add(layer, x, layers.gated_mlp(layer["mlp"], y, mlp, "silu", is_uneven))
    layers.head(model, layers.rms_norm(model["norm"], x), _VOCABULARY)
    return model.layout(_CONTEXT)


def _like_gemma() -> ModelLayout:
    model = layers.body(Module.root(is_tied=True), _EPSILON)
    kinds = replace(_heads(6, 2, 16, turned=12), window=40), _heads(6, 2, 16)
    x = gemma.embed(model, _VOCABULARY, _HIDDEN, scale=4)
    for layer, kind in zip(model.layers(2), kinds, strict=True):
        heads = replace(kind, soft_cap=2, norms=("q_norm", "k_norm"))
        y = layers.rms_norm(layer["input_layernorm"], x)
        y = layers.self_attention(layer["self_attn"], y, heads, bias=True)
        x = gemma.add_attention(layer, x, y, bias=False)
        y = layers.rms_norm(layer["pre_feedforward_layernorm"], x)
        x = gemma.add_mlp(layer, x, layers.gated_mlp(layer["mlp"], y, _MLP, "gelu_tanh"))
    gemma.head(model, x, _VOCABULARY, cap=3)
    return model.layout(_CONTEXT)


def _like_gpt2() -> ModelLayout:
    model = layers.body(Module.root(), _EPSILON, ["transformer"])
    x = layers.embed(model, _VOCABULARY, _HIDDEN, "wte")
    x = layers.add_positions(model, x, "wpe", _POSITIONS)
    for layer, heads in zip(model.layers(2, "h"), _UNTURNED, strict=True):
        x = gpt2.block(layer, x, heads, _MLP, "gelu")
    layers.head(model, layers.layer_norm(model["ln_f"], x), _VOCABULARY)
    return model.layout(_POSITIONS)


def _like_opt() -> ModelLayout:
    model, narrow = layers.body(Module.root(is_tied=True), _EPSILON, ["model.decoder"]), 64
    x = layers.linear(model, layers.embed(model, _VOCABULARY, narrow), {"in": _HIDDEN})
    x = layers.add_positions(model, x, "embed_positions", _POSITIONS, offset=2)
    for layer, heads in zip(model.layers(2), _UNTURNED, strict=True):
        x = opt.block(layer, x, heads, _MLP, "relu", bias=True, norms_first=False)
    layers.head(model, layers.linear(model, x, {"out": narrow}), _VOCABULARY)
    return model.layout(_POSITIONS)


_MODELS: dict[str, Callable[[], ModelLayout]] = {
    "even": partial(_like_qwen, _HIDDEN, _MLP, _heads(6, 2, 16), [None, None]),
    # No size is a multiple of a group or of a vector.
    "uneven": partial(_like_qwen, 60, 75, _heads(6, 3, 10), [40, None], is_uneven=True),
    # For the formats with units.
    "wide": partial(_like_qwen, UNIT_SIZE, UNIT_SIZE, _heads(UNIT_SIZE // 32, 2, 32), [None]),
    # Each of these puts the ops in another order, which a backend that fuses them must respect.
    "like Gemma": _like_gemma,
    "like GPT-2": _like_gpt2,
    "like OPT": _like_opt,
}
FAMILIES = ("like Gemma", "like GPT-2", "like OPT")


def lay_out_model(name: str) -> ModelLayout:
    return _MODELS[name]()


def usual_model(format: str) -> str:
    return "wide" if ALL_FORMATS[format].has_units else "even"
