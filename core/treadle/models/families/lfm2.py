"""LFM2 and LFM2.5, dense or with experts.

Most layers mix tokens by a gated convolution over the last three, and only the rest attend.
"""

from typing import Any

from treadle.backend import Multiply, Scale
from treadle.checkpoints.gguf.settings import Metadata
from treadle.models import layers
from treadle.models.config import FULL, layer_types
from treadle.models.experts import experts, numbered, route, stacked
from treadle.models.module import Gguf, Module

_CONV = "conv"


def lay_out(root: Module, config: Any) -> None:
    model, kinds = layers.body(root, config.norm_eps), layer_types(config, FULL, _CONV)
    heads = layers.read_heads(config, norms=("q_layernorm", "k_layernorm"))
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    for index, layer in enumerate(model.layers(len(kinds))):
        y = layers.rms_norm(layer["operator_norm"], x)
        if kinds[index] == FULL:
            y = layers.self_attention(layer["self_attn"], y, heads)
            x = layers.add_output(layer["self_attn"], x, y, "out_proj")
        else:
            y = _short_conv(layer["conv"], y, config.conv_L_cache, config.conv_bias)
            x = layers.add_output(layer["conv"], x, y, "out_proj", config.conv_bias)
        mlp, y = layer["feed_forward"], layers.rms_norm(layer["ffn_norm"], x)
        if config.model_type == "lfm2_moe" and index >= config.num_dense_layers:
            y = _experts(mlp, y, config)
        else:
            y = layers.gated_mlp(mlp, y, _mlp_size(config), "silu", names=("w1", "w3", "w2"))
        x = layers.add(layer, x, y)
    layers.head(model, layers.rms_norm(model["embedding_norm"], x), config.vocab_size)


def _short_conv(conv: Module, x: str, size: int, bias: bool) -> str:
    """One gate comes before the convolution and one after it."""
    width = conv.width(x)
    x = layers.linear(conv, x, {"in_proj": 3 * width}, bias)
    before, after, x = conv.split(x, width, width, width)
    x = layers.causal_conv(conv["conv"], conv(Multiply(), x, before), size, bias=bias)
    return conv(Multiply(), x, after)


def _mlp_size(config: Any) -> int:
    size: int = config.intermediate_size
    if config.model_type == "lfm2" and config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    return size


def _experts(mlp: Module, x: str, config: Any) -> str:
    """A bias spreads the tokens over the experts. It changes the choice, not the weights."""
    count, size = config.num_experts, config.moe_intermediate_size
    routes = route(
        mlp,
        layers.linear(mlp, x, {"gate": count}, is_router=True),
        config.num_experts_per_tok,
        scoring="sigmoid",
        bias=mlp.vector("expert_bias", count) if config.use_expert_bias else None,
        normalize=config.norm_topk_prob,
        epsilon=1e-6,
    )
    y = experts(mlp, x, routes, count, size, "silu", [numbered, stacked()])
    factor = config.routed_scaling_factor
    return y if factor == 1 else mlp(Scale(factor=factor), y)


def _gguf_config(file: Metadata) -> dict[str, Any]:
    config = file.decoder("lfm2")
    kv_heads = config["num_key_value_heads"]  # for each layer, and 0 in a convolution's
    config |= {
        "norm_eps": config.pop("rms_norm_eps"),
        "num_key_value_heads": max(kv_heads),
        "layer_types": [FULL if count else _CONV for count in kv_heads],
        "conv_L_cache": file["shortconv.l_cache"],
        "conv_bias": file.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }
    if not file.get("expert_count"):
        return config
    return {
        **config,
        **file.experts(),
        "model_type": "lfm2_moe",
        "moe_intermediate_size": file["expert_feed_forward_length"],
        "num_dense_layers": file.get("leading_dense_block_count", 0),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        "routed_scaling_factor": file.get("expert_weights_scale") or 1.0,
    }


GGUF = dict.fromkeys(
    ("lfm2", "lfm2moe"), Gguf(config=_gguf_config, aliases={".expert_bias": ".expert_bias.bias"})
)
