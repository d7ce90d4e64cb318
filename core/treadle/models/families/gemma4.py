"""Gemma 4. Its layers are Gemma 3's, with gains stored as they are, and with more besides.

In all sizes, the layers without a window have larger heads, of which only the fast waves turn, and
values are normed. The small models (E2B, E4B) give each layer an embedding of its own, and their
last layers reuse the cache of earlier ones. The large ones use keys as values where there is no
window, and one of them has experts beside each MLP.
"""

from dataclasses import replace
from typing import Any

import torch

from treadle.backend import Concat, Multiply, RmsNorm, Scale, ScaleColumns
from treadle.backend.program import Function
from treadle.checkpoints.gguf.settings import Metadata
from treadle.checkpoints.views import View
from treadle.models import layers
from treadle.models.config import FULL, SLIDING, activation, layer_types, unsupported
from treadle.models.experts import experts, route
from treadle.models.families import gemma
from treadle.models.module import Gguf, Module

# The table of per-layer embeddings has billions of values, and a weight is briefly held twice as
# it loads. So it is cut into tables for this many layers.
_LAYERS_PER_TABLE = 8
_HUGE = 1e20


def lay_out(root: Module, config: Any) -> None:
    model, kinds = layers.body(root, config.rms_norm_eps), layer_types(config, FULL, SLIDING)
    function = activation(config, "hidden_activation")
    first_sharing = len(kinds) - config.num_kv_shared_layers
    x = gemma.embed(model, config.vocab_size, config.hidden_size, config.hidden_size**0.5)
    inputs = _per_layer_inputs(model, x, config)
    latest: dict[str, int] = {}  # for each kind of layer, the last that wrote to the KV cache
    for index, layer in enumerate(model.layers(len(kinds))):
        kind, shares = kinds[index], index >= first_sharing
        heads, attention = _heads(config, index), layer["self_attn"]
        y = layers.rms_norm(layer["input_layernorm"], x)
        if shares:
            for name in ("k_proj", "v_proj", "k_norm", "v_norm"):
                attention.spare(f"{name}.weight", f"{name}.bias")
            y = layers.linear(attention, y, {"q_proj": heads.widths[0]}, config.attention_bias)
        else:
            keys_are_values = config.attention_k_eq_v and kind == FULL
            y, latest[kind] = _write(attention, y, heads, config.attention_bias, keys_are_values)
        y = layers.attend(attention, y, latest[kind], heads)
        x = gemma.add_attention(layer, x, y, config.attention_bias)

        size = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        y = layers.rms_norm(layer["pre_feedforward_layernorm"], x)
        y = layers.gated_mlp(layer["mlp"], y, size, function)
        if getattr(config, "enable_moe_block", False):
            y = layers.rms_norm(layer["post_feedforward_layernorm_1"], y)
            y = layers.add(layer, y, _experts(layer, x, config, function))
        x = gemma.add_mlp(layer, x, y)
        if inputs:
            x = _add_input(layer, x, inputs[index], function)
        x = layer(ScaleColumns(weight=layer.vector("layer_scalar", 1)), x)
    gemma.head(model, x, config.vocab_size, config.final_logit_softcapping)


def _heads(config: Any, index: int) -> layers.Heads:
    for name in sorted(
        set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}
    ):
        raise unsupported("per_layer_config", name)
    own, kind = config.per_layer_config[index], config.layer_types[index]
    partial = config.rope_parameters[kind].get("rope_type") == "proportional"
    norms = "q_norm", "k_norm"
    return layers.read_heads(own, kind, config.sliding_window, partial, scale=1.0, norms=norms)


def _write(
    attention: Module, x: str, heads: layers.Heads, bias: bool, keys_are_values: bool
) -> tuple[str, int]:
    """Caches the keys and values. Returns the queries, and the layer of the cache."""
    rows = dict(zip(("q_proj", "k_proj", "v_proj"), heads.widths, strict=True))
    if keys_are_values:
        del rows["v_proj"]
    queries, keys, *rest = layers.project(attention, x, rows, bias)
    # The norm of the values has no gains, so it is given as many ones as the keys' norm has gains.
    attention.view("v_norm.weight", View("k_norm.weight", function=torch.ones_like))
    values = layers.rms_norm(attention["v_norm"], rest[0] if rest else keys, heads.size)
    return queries, layers.write_cache(attention, keys, values, heads)


def _experts(layer: Module, x: str, config: Any, function: Function) -> str:
    router, count, hidden = layer["router"], config.num_experts, config.hidden_size
    y = router(RmsNorm(weight=router.vector("scale", hidden), epsilon=router.epsilon), x)
    logits = layers.linear(router, y, {"proj": count}, is_router=True)
    logits, scales = router(Scale(factor=hidden**-0.5), logits), "per_expert_scale"
    routes = route(router, logits, config.top_k_experts, scales=router.vector(scales, count))
    y = layers.rms_norm(layer["pre_feedforward_layernorm_2"], x)
    y = experts(layer, y, routes, count, config.moe_intermediate_size, function)
    return layers.rms_norm(layer["post_feedforward_layernorm_2"], y)


def _per_layer_inputs(model: Module, x: str, config: Any) -> tuple[str, ...]:
    """For each layer, a mean of the token's own row in a table and a projection of `x`."""
    if not (size := getattr(config, "hidden_size_per_layer_input", 0)):
        return ()
    if (rows := config.vocab_size_per_layer_input) < config.vocab_size:
        raise unsupported("vocab_size_per_layer_input", rows, "a row for every token")
    width, step = size * config.num_hidden_layers, size * _LAYERS_PER_TABLE
    pieces: list[str] = []
    for start in range(0, width, step):
        name, columns = f"embed_tokens_per_layer.{len(pieces)}", range(width)[start : start + step]
        model.view(f"{name}.weight", View("embed_tokens_per_layer.weight", columns=columns))
        pieces.append(layers.embed(model, rows, len(columns), name))
    own = model(Concat(), *pieces, width=width) if len(pieces) > 1 else pieces[0]
    y = layers.linear(model, x, {"per_layer_model_projection": width})
    # Dividing y by the root of the hidden size would change its norm just as this epsilon does.
    norm = replace(model["per_layer_projection_norm"], epsilon=model.epsilon * config.hidden_size)
    y = layers.add(model, layers.rms_norm(norm, y, size), model(Scale(factor=size**0.5), own))
    return model.split(model(Scale(factor=0.5**0.5), y), *[size] * config.num_hidden_layers)


def _add_input(layer: Module, x: str, own: str, function: Function) -> str:
    [own] = layers.wanted_rows(layer, own)
    gate = layers.linear(layer, x, {"per_layer_input_gate": layer.width(own)})
    y = layer(Multiply(function=function), own, gate)
    y = layers.linear(layer, y, {"per_layer_projection": layer.width(x)})
    return layers.add(layer, x, layers.rms_norm(layer["post_per_layer_input_norm"], y))


def _gguf_config(file: Metadata) -> dict[str, Any]:
    """The file's plain keys are for the layers without a window."""
    config, kinds = file.decoder("gemma4_text"), file.layer_types(period=6)

    def by_layer(setting: str) -> list[int]:
        return (
            config[setting] if isinstance(config[setting], list) else [config[setting]] * len(kinds)
        )

    kv_heads, widths = by_layer("num_key_value_heads"), by_layer("intermediate_size")
    full = {str(i): kv_heads[i] for i, kind in enumerate(kinds) if kind == FULL}
    if file.get("rope.dimension_count_swa") not in (None, file["attention.key_length_swa"]):
        raise file.unsupported("rope.dimension_count_swa")
    config["rope_parameters"] = _proportional(file, config["rope_parameters"])
    config |= gemma.gguf_ropes(file, config) | {
        "layer_types": kinds,
        "sliding_window": file.window,
        "head_dim": file["attention.key_length_swa"],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            layer: {"head_dim": config["head_dim"], "num_key_value_heads": count}
            for layer, count in full.items()
        },
        "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in file.tensors,
        "attention_bias": file.has("attn_q.bias"),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }
    if table := file.tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    if file.get("expert_count"):
        config |= {
            "enable_moe_block": True,
            "num_experts": file["expert_count"],
            "top_k_experts": file["expert_used_count"],
            "moe_intermediate_size": file["expert_feed_forward_length"],
        }
    return config


def _proportional(file: Metadata, rope: dict[str, Any]) -> dict[str, Any]:
    """The file has a divisor for each wave, and a huge one for those that stand still."""
    divisors = rope.get("long_factor") or [0.0]
    turning = divisors.count(1.0)
    if min(divisors[turning:], default=_HUGE) < _HUGE:
        raise file.unsupported("rope_freqs")
    # A little more, so that rounding down gives `turning` again.
    part = (turning + 0.25) / len(divisors)
    return {
        "rope_type": "proportional",
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": part,
    }


_ALIASES = {
    ".layer_scalar": ".layer_scalar.weight",
    ".router.scale": ".router.proj.scale",
    ".router.per_expert_scale": ".experts.down_proj.scale",
}
GGUF = {"gemma4": Gguf(config=_gguf_config, aliases=_ALIASES)}
