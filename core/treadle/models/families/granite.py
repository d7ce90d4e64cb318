"""Granite: a Llama with four multipliers. Granite MoE has experts for MLPs."""

from typing import Any

from treadle.backend import Scale
from treadle.checkpoints.gguf.settings import Metadata
from treadle.checkpoints.views import View
from treadle.models import layers
from treadle.models.experts import experts_block, stacked
from treadle.models.families import llama
from treadle.models.module import Gguf, Module

_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def lay_out(root: Module, config: Any) -> None:
    # All that is added to the residual stream is multiplied by `share`. The stream is kept divided
    # by it instead, which takes no op. Only norms read it, and only their epsilon can tell.
    if (share := config.residual_multiplier) <= 0:
        raise ValueError(f"it gives {share} for residual_multiplier")
    model = layers.body(root, config.rms_norm_eps / share**2)
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    x = model(Scale(factor=config.embedding_multiplier / share), x)
    for layer, heads in layers.attention_layers(model, config, scale=config.attention_multiplier):
        x = layers.attention_block(layer, x, heads, config.attention_bias)
        if config.model_type == "granite":
            x = layers.mlp_block(layer, x, config, config.mlp_bias)
        else:
            x = _experts_block(layer, x, config)
    x = model(Scale(factor=1 / config.logits_scaling), layers.rms_norm(model["norm"], x))
    layers.head(model, x, config.vocab_size)


def _experts_block(layer: Module, x: str, config: Any) -> str:
    """The published checkpoints have other names than transformers now gives."""
    name, size = "block_sparse_moe", config.intermediate_size
    layer[name].view("router.weight", View("router.layer.weight"))
    layouts = [stacked("input_linear.weight", "output_linear.weight"), stacked()]
    return experts_block(layer, x, config, size, name, router="router", layouts=layouts)


def _gguf_config(file: Metadata) -> dict[str, Any]:
    if file.get("rope.scaling.finetuned") is False:  # how llama.cpp marks a Granite with no rope
        raise file.unsupported("lack of rotary positions")
    if file.get("expert_count"):
        config = file.decoder("granitemoe") | file.experts("num_local_experts")
    else:
        config = file.decoder("granite")
    config["attention_multiplier"] = config["head_dim"] ** -0.5
    multipliers = {ours: file[theirs] for ours, theirs in _MULTIPLIERS.items() if file.get(theirs)}
    return config | llama.biases(file) | multipliers


GGUF = dict.fromkeys(
    ("granite", "granitemoe"), Gguf(config=_gguf_config, restore=llama.restore_halves)
)
