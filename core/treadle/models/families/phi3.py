"""Phi-3 and Phi-4: a Llama whose checkpoints have their projections stacked already.

Some turn only part of each head, and the long ones have longrope's two sets of factors.
"""

from typing import Any

from treadle.checkpoints.gguf.settings import Metadata
from treadle.models import layers
from treadle.models.config import activation
from treadle.models.module import Gguf, Module


def lay_out(root: Module, config: Any) -> None:
    model, mlp_names = layers.body(root, config.rms_norm_eps), ("gate_up_proj", "down_proj")
    function, size = activation(config), config.intermediate_size
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    for layer, heads in layers.attention_layers(model, config, config.sliding_window, partial=True):
        y = layers.rms_norm(layer["input_layernorm"], x)
        y = layers.self_attention(layer["self_attn"], y, heads, names=["qkv_proj"])
        x = layers.add_output(layer["self_attn"], x, y, "o_proj")
        y = layers.rms_norm(layer["post_attention_layernorm"], x)
        x = layers.add(layer, x, layers.gated_mlp(layer["mlp"], y, size, function, names=mlp_names))
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)


def _gguf_config(file: Metadata) -> dict[str, Any]:
    original = file.get("rope.scaling.original_context_length", file["context_length"])
    settings = {"sliding_window": file.window, "original_max_position_embeddings": original}
    return file.decoder("phi3") | settings


GGUF = {"phi3": Gguf(config=_gguf_config)}
