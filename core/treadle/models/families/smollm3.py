"""SmolLM3: a Llama in which every fourth layer has no rotary positions."""

from dataclasses import replace
from typing import Any

from treadle.checkpoints.gguf.settings import Metadata
from treadle.models import layers
from treadle.models.families import llama
from treadle.models.module import Gguf, Module


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.rms_norm_eps)
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    stack = layers.attention_layers(model, config, config.sliding_window)
    for index, (layer, heads) in enumerate(stack):
        if not config.no_rope_layers[index]:  # despite its name, 1 marks a layer with rope
            heads = replace(heads, rotary=None)
        x = layers.attention_block(layer, x, heads, config.attention_bias)
        x = layers.mlp_block(layer, x, config, config.mlp_bias)
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)


def _gguf_config(file: Metadata) -> dict[str, Any]:
    config = file.decoder("smollm3") | llama.biases(file)
    if pattern := file.get("attention.rope_pattern"):
        config["no_rope_layers"] = [int(has_rope) for has_rope in pattern]
    return config


GGUF = {"smollm3": Gguf(config=_gguf_config, restore=llama.restore_halves)}
