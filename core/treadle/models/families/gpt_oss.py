"""gpt-oss: experts in every layer, with biases and a clamped gate, and published in MXFP4.

Every other layer attends to a short window. Each head has a sink: a learned score that takes part
in the softmax, so that the head can attend to nothing.
"""

from typing import Any

from treadle.checkpoints.gguf.settings import Metadata
from treadle.checkpoints.views import View
from treadle.models import layers
from treadle.models.experts import ROLES, experts, route
from treadle.models.module import Gguf, Module


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.rms_norm_eps)
    x = layers.embed(model, config.vocab_size, config.hidden_size)
    stack = layers.attention_layers(model, config, config.sliding_window, sinks="sinks")
    for layer, heads in stack:
        x = layers.attention_block(layer, x, heads, config.attention_bias)
        y = layers.rms_norm(layer["post_attention_layernorm"], x)
        x = layers.add(layer, x, _experts(layer["mlp"], y, config))
    layers.head(model, layers.rms_norm(model["norm"], x), config.vocab_size)


def _experts(mlp: Module, x: str, config: Any) -> str:
    count, size = config.num_local_experts, config.intermediate_size
    logits = layers.linear(mlp, x, {"router": count}, bias=True, is_router=True)
    routes = route(mlp, logits, config.num_experts_per_tok)
    biases: tuple[list[str], ...] = [], [], []
    for expert in range(count):
        views, lengths = _interleaved(expert, size, "_bias"), (size, size, config.hidden_size)
        for names, role, view, length in zip(biases, ROLES, views, lengths, strict=True):
            mlp.view(name := f"experts.{expert}.{role}.bias", view)
            names.append(mlp.vector(name, length))
    return experts(
        *(mlp, x, routes, count, size, "silu", [_interleaved]),
        gate_biases=tuple(biases[0]),
        up_biases=tuple(biases[1]),
        down_biases=tuple(biases[2]),
        limit=config.swiglu_limit,
        sharpness=getattr(config, "swiglu_alpha", 1.702),
    )


def _interleaved(expert: int, size: int, ending: str = "") -> list[View]:
    """The rows of a gate and its up alternate. As floats, the matrices are [inputs, outputs]."""
    gate_up, down = f"experts.gate_up_proj{ending}", f"experts.down_proj{ending}"
    is_matrix = not ending
    return [
        View(gate_up, expert, is_transposed=is_matrix, rows=range(0, 2 * size, 2)),
        View(gate_up, expert, is_transposed=is_matrix, rows=range(1, 2 * size, 2)),
        View(down, expert, is_transposed=is_matrix),
    ]


def _gguf_config(file: Metadata) -> dict[str, Any]:
    config = file.decoder("gpt_oss") | file.experts("num_local_experts")
    if config["rope_parameters"]["rope_type"] == "yarn":
        # The first files were written before there was a key for this.
        config["rope_parameters"].setdefault("truncate", False)
    return config | {"sliding_window": file.window, "layer_types": file.layer_types(period=2)}


GGUF = {"gpt-oss": Gguf(config=_gguf_config, aliases={".sinks": ".sinks.weight"})}
