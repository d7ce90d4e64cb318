"""Qwen3: a Llama that norms each head of its queries and keys. Qwen3 MoE has experts for MLPs."""

from typing import Any

from treadle.checkpoints.gguf.settings import Metadata
from treadle.models import layers
from treadle.models.experts import experts_block
from treadle.models.module import Gguf, Module

HEAD_NORMS = ("q_norm", "k_norm")


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.rms_norm_eps)
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    stack = layers.attention_layers(model, config, config.sliding_window, norms=HEAD_NORMS)
    for index, (layer, heads) in enumerate(stack):
        x = layers.attention_block(layer, x, heads, config.attention_bias)
        if config.model_type == "qwen3_moe" and has_experts(config, index):
            size = config.moe_intermediate_size
            x = experts_block(layer, x, config, size, normalize=config.norm_topk_prob)
        else:
            x = layers.mlp_block(layer, x, config)
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)


def has_experts(config: Any, layer: int) -> bool:
    is_due = (layer + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts and is_due and layer not in config.mlp_only_layers)


def gguf_experts(file: Metadata) -> dict[str, Any]:
    """The files do not say whether the chosen weights are normalized. llama.cpp always does it."""
    size = file["expert_feed_forward_length"]
    return file.experts() | {"moe_intermediate_size": size, "norm_topk_prob": True}


GGUF = {
    "qwen3": Gguf(config=lambda file: file.decoder("qwen3")),
    "qwen3moe": Gguf(config=lambda file: file.decoder("qwen3_moe") | gguf_experts(file)),
}
