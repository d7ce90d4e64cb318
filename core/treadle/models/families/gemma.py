"""Gemma 2 and Gemma 3.

Attention and the MLP each have a norm after them as well as before, and a norm's gain is stored
less 1. Most layers attend to a window. Gemma 2 caps its scores and logits, where Gemma 3 norms
each head of its queries and keys.
"""

from dataclasses import replace
from typing import Any

from treadle.backend import Scale, SoftCap
from treadle.checkpoints.gguf.settings import Metadata
from treadle.checkpoints.views import View
from treadle.models import layers
from treadle.models.config import FULL, SLIDING, activation
from treadle.models.module import Gguf, Module


def lay_out(root: Module, config: Any) -> None:
    model, bias = layers.body(root, config.rms_norm_eps, norm_shift=1), config.attention_bias
    function = activation(config, "hidden_activation")
    stack = layers.attention_layers(
        model,
        config,
        config.sliding_window,
        scale=config.query_pre_attn_scalar**-0.5,
        soft_cap=config.attn_logit_softcapping or None,
        norms=None if config.model_type == "gemma2" else ("q_norm", "k_norm"),
    )
    x = embed(model, config.vocab_size, config.hidden_size, config.hidden_size**0.5)
    for layer, heads in stack:
        y = layers.rms_norm(layer["input_layernorm"], x)
        x = add_attention(layer, x, layers.self_attention(layer["self_attn"], y, heads, bias), bias)
        y = layers.rms_norm(layer["pre_feedforward_layernorm"], x)
        x = add_mlp(layer, x, layers.gated_mlp(layer["mlp"], y, config.intermediate_size, function))
    head(model, x, config.vocab_size, config.final_logit_softcapping)


def embed(model: Module, rows: int, columns: int, scale: float) -> str:
    return model(Scale(factor=scale), layers.embed(model, rows, columns))


def add_attention(layer: Module, x: str, y: str, bias: bool) -> str:
    x, y = layers.wanted_rows(layer, x, y)
    y = layers.linear(layer["self_attn"], y, {"o_proj": layer.width(x)}, bias)
    return layers.add(layer, x, layers.rms_norm(layer["post_attention_layernorm"], y))


def add_mlp(layer: Module, x: str, y: str) -> str:
    return layers.add(layer, x, layers.rms_norm(layer["post_feedforward_layernorm"], y))


def head(model: Module, x: str, rows: int, cap: float | None) -> None:
    logits = layers.head(model, layers.rms_norm(model["norm"], x), rows)
    if cap:
        model(SoftCap(limit=cap), logits)


def gguf_ropes(file: Metadata, config: dict[str, Any]) -> dict[str, Any]:
    """From Gemma 3 on, layers with a window have a rotary base of their own, and no scaling."""
    local = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {FULL: config["rope_parameters"], SLIDING: local}}


def _gguf_config(
    file: Metadata, kind: str, window: int, period: int, of_27b: int
) -> dict[str, Any]:
    config, window = file.decoder(kind), file.get("attention.sliding_window", window)
    # The files do not say how scores are scaled. Only the 27B models, which are known by the
    # number of their layers, depart from the head's size.
    width = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": file.layer_types(period) if window else [FULL] * file.layers,
        "query_pre_attn_scalar": width if file.layers == of_27b else config["head_dim"],
    }


def _gemma2_config(file: Metadata) -> dict[str, Any]:
    return _gguf_config(file, "gemma2", window=4096, period=2, of_27b=46) | {
        "attn_logit_softcapping": file.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": file.get("final_logit_softcapping", 30.0) or None,
    }


def _gemma3_config(file: Metadata) -> dict[str, Any]:
    config = _gguf_config(file, "gemma3_text", window=0, period=6, of_27b=62)
    cap = file.get("final_logit_softcapping") or None
    caps = {"attn_logit_softcapping": None, "final_logit_softcapping": cap}
    return config | caps | gguf_ropes(file, config)


def _restore(config: Any, name: str, view: View) -> View:
    """The converter adds the 1 to the norms' gains."""
    return replace(view, function=lambda gain: gain - 1) if name.endswith("norm.weight") else view


GGUF = {
    "gemma2": Gguf(config=_gemma2_config, restore=_restore),
    "gemma3": Gguf(config=_gemma3_config, restore=_restore),
}
