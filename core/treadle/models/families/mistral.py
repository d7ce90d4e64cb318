"""Mistral and its kin: a Llama whose layers may attend only to a window of recent tokens.

Ministral has a window in some layers. Ministral 3 scales up the queries of far positions. Mixtral
has experts for MLPs.
"""

from typing import Any

from treadle.backend import ScaleByPosition
from treadle.checkpoints.gguf.settings import Metadata
from treadle.models import layers
from treadle.models.experts import experts_block, numbered, stacked
from treadle.models.families.llama import restore_halves
from treadle.models.module import Gguf, Module

_GROWTH = "llama_4_scaling_beta"


def lay_out(root: Module, config: Any) -> None:
    model, rope, scaling = layers.body(root, config.rms_norm_eps), config.rope_parameters, None
    if config.model_type == "ministral3" and (growth := rope.pop(_GROWTH, None)):
        scaling = ScaleByPosition(growth=growth, period=rope["original_max_position_embeddings"])
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    stack = layers.attention_layers(model, config, config.sliding_window, by_position=scaling)
    for layer, heads in stack:
        x = layers.attention_block(layer, x, heads)
        if config.model_type == "mixtral":
            name = "mlp" if layer.has("mlp.gate.weight") else "block_sparse_moe"
            size, layouts = config.intermediate_size, [numbered, stacked()]
            x = experts_block(layer, x, config, size, name, layouts=layouts)
        else:
            x = layers.mlp_block(layer, x, config)
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)


def _gguf_config(file: Metadata) -> dict[str, Any]:
    """The older ones have Llama's architecture in GGUF files."""
    config = file.decoder("ministral3")
    config["rope_parameters"][_GROWTH] = file.get("attention.temperature_scale")
    return config | {"sliding_window": file.window}


GGUF = {"mistral3": Gguf(config=_gguf_config, restore=restore_halves)}
