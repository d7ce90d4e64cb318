"""GPT-2: learned positions, layer norms, biases everywhere, and an MLP with no gate.

Its checkpoints store each layer's matrices as [inputs, outputs].
"""

from dataclasses import replace
from typing import Any

from treadle.backend import Activation
from treadle.backend.program import Function
from treadle.checkpoints.gguf.settings import Metadata
from treadle.models import layers
from treadle.models.config import activation
from treadle.models.module import Gguf, Module


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.layer_norm_epsilon, ("transformer", ""), "wte")
    count, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    scale = size**-0.5 if config.scale_attn_weights else 1.0
    heads = layers.Heads(count=count, kv_count=count, size=size, scale=scale)
    mlp_size = config.n_inner or 4 * config.hidden_size
    x = layers.embed(model, config.vocab_size, config.hidden_size, "wte")
    x = layers.add_positions(model, x, "wpe", config.max_position_embeddings)
    for depth, layer in enumerate(model.layers(config.num_hidden_layers, "h"), start=1):
        if config.scale_attn_by_inverse_layer_idx:
            heads = replace(heads, scale=scale / depth)
        x = block(layer, x, heads, mlp_size, activation(config, "activation_function"))
    layers.head(model, layers.layer_norm(model["ln_f"], x), config.vocab_size, "wte")


def block(layer: Module, x: str, heads: layers.Heads, mlp_size: int, function: Function) -> str:
    y = layers.layer_norm(layer["ln_1"], x)
    y = layers.self_attention(layer["attn"], y, heads, True, ["c_attn"], is_transposed=True)
    x = layers.add_output(layer["attn"], x, y, "c_proj", bias=True, is_transposed=True)
    y = layers.layer_norm(layer["ln_2"], x)
    y = layers.linear(layer["mlp"], y, {"c_fc": mlp_size}, bias=True, is_transposed=True)
    y = layer(Activation(function=function), y)
    y = layers.linear(layer["mlp"], y, {"c_proj": layer.width(x)}, bias=True, is_transposed=True)
    return layers.add(layer, x, y)


def _gguf_config(file: Metadata) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_positions": file["context_length"],
        "n_embd": file["embedding_length"],
        "n_inner": file["feed_forward_length"],
        "n_layer": file["block_count"],
        "n_head": file["attention.head_count"],
        "layer_norm_epsilon": file["attention.layer_norm_epsilon"],
    }


GGUF = {"gpt2": Gguf(config=_gguf_config)}
