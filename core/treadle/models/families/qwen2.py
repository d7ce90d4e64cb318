"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from typing import Any

from treadle.models import layers
from treadle.models.module import Gguf, Module


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.rms_norm_eps)
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    for layer, heads in layers.attention_layers(model, config, config.sliding_window):
        x = layers.attention_block(layer, x, heads, bias=True, output_bias=False)
        x = layers.mlp_block(layer, x, config)
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)


GGUF = {"qwen2": Gguf(config=lambda file: file.decoder("qwen2"))}
