"""Llama, which the other families are told as changes to.

Each layer adds two things to the residual stream: attention with rotary positions, and a gated MLP.
Both read the stream through an RMS norm.
"""

from typing import Any

from treadle.checkpoints.gguf.settings import Metadata
from treadle.checkpoints.views import View
from treadle.models import layers
from treadle.models.module import Gguf, Module


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.rms_norm_eps)
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    for layer, heads in layers.attention_layers(model, config):
        x = layers.attention_block(layer, x, heads, config.attention_bias)
        x = layers.mlp_block(layer, x, config, config.mlp_bias)
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)


def biases(file: Metadata) -> dict[str, bool]:
    return {"attention_bias": file.has("attn_q.bias"), "mlp_bias": file.has("ffn_up.bias")}


def restore_halves(config: Any, name: str, view: View) -> View:
    """llama.cpp turns neighbouring rows of a head, where transformers turns its two halves."""
    counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    if not (heads := counts.get(name.split(".")[-2])):
        return view
    size = config.head_dim
    halves = [*range(0, size, 2), *range(1, size, 2)]
    return view.with_rows([head * size + row for head in range(heads) for row in halves])


def _gguf_config(file: Metadata) -> dict[str, Any]:
    """Mistral and Mixtral have this architecture in GGUF files, too."""
    window = {"sliding_window": file.window}
    if file.get("expert_count"):
        return file.decoder("mixtral") | file.experts("num_local_experts") | window
    if file.window and not any(biases(file).values()):
        return file.decoder("mistral") | window
    return file.decoder("llama") | biases(file)


GGUF = {"llama": Gguf(config=_gguf_config, restore=restore_halves)}
