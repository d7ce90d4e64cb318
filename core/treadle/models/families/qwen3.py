"""Qwen3: a Llama that norms each head of its queries and keys. Qwen3 MoE has experts for MLPs."""

from typing import Any

from treadle.checkpoints.gguf.settings import Metadata
from treadle.models import layers
from treadle.models.config import activation
from treadle.models.experts import experts, route
from treadle.models.module import Gguf, Module

HEAD_NORMS = ("q_norm", "k_norm")


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.rms_norm_eps)
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    stack = layers.attention_layers(model, config, config.sliding_window, norms=HEAD_NORMS)
    for index, (layer, heads) in enumerate(stack):
        x = layers.attention_block(layer, x, heads, config.attention_bias)
        block = _experts_block if has_experts(config, index) else layers.mlp_block
        x = block(layer, x, config)
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)


def has_experts(config: Any, layer: int) -> bool:
    if config.model_type not in ("qwen3_moe", "qwen3_next"):
        return bool(config.model_type == "qwen3_5_moe_text")
    is_due = (layer + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts and is_due and layer not in config.mlp_only_layers)


def _experts_block(layer: Module, x: str, config: Any) -> str:
    mlp, y = layer["mlp"], layers.rms_norm(layer["post_attention_layernorm"], x)
    logits = layers.linear(mlp, y, {"gate": config.num_experts}, is_router=True)
    routes = route(mlp, logits, config.num_experts_per_tok, normalize=config.norm_topk_prob)
    y = experts(
        mlp, y, routes, config.num_experts, config.moe_intermediate_size, activation(config)
    )
    return layers.add(layer, x, y)


def gguf_experts(file: Metadata) -> dict[str, Any]:
    """The files do not say whether the chosen weights are normalized. llama.cpp always does it."""
    dense = [i for i in range(file.layers) if f"blk.{i}.ffn_gate_inp.weight" not in file.tensors]
    return file.experts() | {
        "moe_intermediate_size": file["expert_feed_forward_length"],
        "norm_topk_prob": True,
        "mlp_only_layers": dense,
    }


GGUF = {
    "qwen3": Gguf(config=lambda file: file.decoder("qwen3")),
    "qwen3moe": Gguf(config=lambda file: file.decoder("qwen3_moe") | gguf_experts(file)),
}
