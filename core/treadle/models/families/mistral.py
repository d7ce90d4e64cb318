"""Mistral: a Llama whose layers may attend only to a window of recent tokens."""

from typing import Any

from treadle.models import layers
from treadle.models.module import Module


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.rms_norm_eps)
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    for layer, heads in layers.attention_layers(model, config, config.sliding_window):
        x = layers.mlp_block(layer, layers.attention_block(layer, x, heads), config)
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)
