"""OPT: like GPT-2, with positions that start at row 2 of their table.

OPT-350M has each norm after its residual sum, and an embedding narrower than its layers.
"""

from typing import Any

from treadle.backend import Activation
from treadle.backend.program import Function
from treadle.models import layers
from treadle.models.config import activation
from treadle.models.module import Module


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, 1e-5, ("model.decoder", "decoder"))
    hidden, narrow, count = (
        config.hidden_size,
        config.word_embed_proj_dim,
        config.num_attention_heads,
    )
    size, function = hidden // count, activation(config, "activation_function")
    heads = layers.Heads(count=count, kv_count=count, size=size, scale=size**-0.5)
    norms_first = config.do_layer_norm_before
    x = layers.embed(model, config.vocab_size, narrow)
    if narrow != hidden:
        x = layers.linear(model, x, {"project_in": hidden})
    x = layers.add_positions(model, x, "embed_positions", config.max_position_embeddings, offset=2)
    for layer in model.layers(config.num_hidden_layers):
        x = block(layer, x, heads, config.ffn_dim, function, config.enable_bias, norms_first)
    if norms_first and not config._remove_final_layer_norm:
        x = layers.layer_norm(model["final_layer_norm"], x)
    if narrow != hidden:
        x = layers.linear(model, x, {"project_out": narrow})
    layers.head(model, x, config.vocab_size)


def block(
    layer: Module,
    x: str,
    heads: layers.Heads,
    mlp_size: int,
    function: Function,
    bias: bool,
    norms_first: bool,
) -> str:
    def norm(x: str, name: str, is_due: bool) -> str:
        return layers.layer_norm(layer[name], x) if is_due else x

    y = norm(x, "self_attn_layer_norm", norms_first)
    y = layers.self_attention(layer["self_attn"], y, heads, bias)
    x = layers.add_output(layer["self_attn"], x, y, "out_proj", bias)
    x = norm(x, "self_attn_layer_norm", not norms_first)
    y = layers.linear(layer, norm(x, "final_layer_norm", norms_first), {"fc1": mlp_size}, bias)
    y = layers.linear(layer, layer(Activation(function=function), y), {"fc2": layer.width(x)}, bias)
    return norm(layers.add(layer, x, y), "final_layer_norm", not norms_first)
