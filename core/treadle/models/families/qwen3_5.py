"""Qwen3.5 and its successors, dense or with experts, and Qwen3-Next, which came before them.

They are hybrids. Only every fourth layer has attention and a KV cache. The others have a gated
delta net, which keeps a matrix of fixed size for each head, however long the sequence is.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from treadle.backend import CausalConv, Concat, DeltaRule, Gated, Multiply, SelectRows
from treadle.checkpoints.gguf.settings import Metadata
from treadle.checkpoints.views import View
from treadle.models import layers
from treadle.models.config import FULL, activation, layer_types
from treadle.models.experts import experts, route
from treadle.models.families.qwen3 import HEAD_NORMS, gguf_experts, has_experts
from treadle.models.module import Gguf, Module

_LINEAR = "linear_attention"
# The gguf package's map does not list these for this architecture.
_HEAD_NAMES = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}


def lay_out(root: Module, config: Any) -> None:
    model = layers.body(root, config.rms_norm_eps, norm_shift=1)
    heads = layers.read_heads(config, partial=True, norms=HEAD_NORMS)
    kinds = layer_types(config, FULL, _LINEAR)
    x = embedded = layers.embed(model, config.vocab_size, config.hidden_size)
    for index, layer in enumerate(model.layers(len(kinds))):
        if root.predicts:  # the prediction head needs every token's last hidden state
            layer = replace(layer, in_last_layer=False)
        y = layers.rms_norm(layer["input_layernorm"], x)
        if kinds[index] == FULL:
            y = _gated_attention(layer["self_attn"], y, heads, config.attention_bias)
            x = layers.add_output(layer["self_attn"], x, y, "o_proj", config.attention_bias)
        else:
            y = _delta_net(layer["linear_attn"], y, config)
            x = layers.add_output(layer["linear_attn"], x, y, "out_proj")
        x = _mlp_block(layer, x, config, index)
    x = layers.rms_norm(model["norm"], x)
    if root.predicts:
        _prediction_head(model, embedded, x, heads, config)
        x = model(SelectRows(), x)
    layers.head(model, x, config.vocab_size)


def _gated_attention(attention: Module, x: str, heads: layers.Heads, bias: bool) -> str:
    """Attention, of which a sigmoid gate lets only part through."""
    narrow = heads.widths[1]
    widths = _queries_and_gates(attention, heads, bias) | {"k_proj": narrow, "v_proj": narrow}
    queries, gates, keys, values = layers.project(attention, x, widths, bias)
    y = layers.attend(attention, queries, layers.write_cache(attention, keys, values, heads), heads)
    return attention(Multiply(function="sigmoid"), y, gates)


def _queries_and_gates(attention: Module, heads: layers.Heads, bias: bool) -> dict[str, int]:
    """q_proj has each head's queries and then its gate. They are parted once, as they are read."""
    names, parts = (
        ("q_proj.queries", "q_proj.gates"),
        _parted(heads.count, [heads.size], [heads.size]),
    )
    for name, rows in zip(names, parts, strict=True):
        for tensor in ("weight", "bias") if bias else ("weight",):
            attention.view(f"{name}.{tensor}", View(f"q_proj.{tensor}", rows=rows))
    return dict.fromkeys(names, heads.widths[0])


def _delta_net(net: Module, x: str, config: Any) -> str:
    """Queries, keys and values pass a short convolution, and then update each head's matrix.

    `a` sets how fast the matrix decays, `b` how strongly a token is written, and `z` gates the
    output.
    """
    key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim
    if heads % key_heads:
        raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
    if config.model_type == "qwen3_next":
        _part_projections(net, key_heads, key_size, heads // key_heads, size)
    widths = {"qkv": 2 * key_heads * key_size + heads * size, "z": heads * size}
    widths |= {"b": heads, "a": heads}
    mixed, z, b, a = layers.project(net, x, {f"in_proj_{n}": rows for n, rows in widths.items()})
    mixed = layers.causal_conv(
        net["conv1d"], mixed, config.linear_conv_kernel_dim, activation(config)
    )
    rule = DeltaRule(
        key_heads=key_heads,
        value_heads=heads,
        key_size=key_size,
        value_size=size,
        log_rates=net.vector("A_log", heads),
        bias=net.vector("dt_bias", heads),
        state=net.state(heads * key_size * size),
    )
    y = net(rule, mixed, a, b, width=heads * size)
    y = layers.rms_norm(replace(net["norm"], norm_shift=0), y, size)
    return net(Multiply(function="silu"), y, z)


def _part_projections(net: Module, key_heads: int, key_size: int, each: int, size: int) -> None:
    """Qwen3-Next has two matrices for the four, each ordered by key head."""
    qkv, z = _parted(key_heads, [key_size, key_size, each * size], [each * size])
    b, a = _parted(key_heads, [each], [each])
    for name, joined, rows in (
        ("qkv", "qkvz", qkv),
        ("z", "qkvz", z),
        ("b", "ba", b),
        ("a", "ba", a),
    ):
        net.view(f"in_proj_{name}.weight", View(f"in_proj_{joined}.weight", rows=rows))


def _parted(heads: int, *parts: list[int]) -> list[list[int]]:
    """The rows of each part of a matrix in which every head has runs of these lengths in turn."""
    period, start, result = sum(map(sum, parts)), 0, []
    for lengths in parts:
        rows: list[int] = []
        for length in lengths:
            rows += (head * period + start + i for head in range(heads) for i in range(length))
            start += length
        result.append(rows)
    return result


def _mlp_block(layer: Module, x: str, config: Any, index: int) -> str:
    kind = config.model_type
    is_sparse = kind == "qwen3_5_moe_text" or (kind == "qwen3_next" and has_experts(config, index))
    return (_experts_block if is_sparse else layers.mlp_block)(layer, x, config)


def _experts_block(layer: Module, x: str, config: Any) -> str:
    """Routed experts, and a shared one that every token takes as far as its gate allows."""
    mlp, y = layer["mlp"], layers.rms_norm(layer["post_attention_layernorm"], x)
    function, count = activation(config), config.num_experts
    # GGUF files have the gate's one row as a vector.
    row = View("shared_expert_gate.weight", shape=(1, config.hidden_size))
    mlp.view(row.source, row)
    logits, share = layers.project(mlp, y, {"gate": count, "shared_expert_gate": 1}, is_router=True)
    normalize = config.model_type != "qwen3_next" or config.norm_topk_prob
    routes = route(mlp, logits, config.num_experts_per_tok, normalize=normalize)
    x = layers.add(mlp, x, experts(mlp, y, routes, count, config.moe_intermediate_size, function))

    shared, size = mlp["shared_expert"], config.shared_expert_intermediate_size
    y = layers.linear(shared, y, {"gate_proj": size, "up_proj": size})
    y = shared(Gated(function=function), y, width=size)
    # Before the down projection, where the rows are narrower and the result is the same.
    y = shared(Multiply(function="sigmoid"), y, share)
    return layers.add(mlp, x, layers.linear(shared, y, {"down_proj": config.hidden_size}))


def _prediction_head(
    model: Module, embedded: str, hidden: str, heads: layers.Heads, config: Any
) -> None:
    """One more layer, which guesses a token's successor from it and the hidden state before it.

    The model's own program keeps the head's cache and that hidden state up to date. A second
    program then makes one guess at a time, and leaves its own hidden state for the next.
    """
    width, bias = config.hidden_size, config.attention_bias
    state, narrow = model.state(width), heads.widths[1]

    def delayed(mtp: Module, x: str) -> str:
        """Gives each token the row of the one before it: a convolution with the weights 1 and 0."""
        mtp.view("delay", View("fc.weight", rows=[0], function=_one_and_zero, shape=(2 * width,)))
        return mtp(CausalConv(weight=mtp.vector("delay", 2 * width), size=2, state=state), x)

    def enter(mtp: Module, embedded: str, earlier: str, cache: int | None) -> tuple[str, str, int]:
        norms = (("pre_fc_norm_embedding", embedded), ("pre_fc_norm_hidden", earlier))
        both = mtp(Concat(), *(layers.rms_norm(mtp[n], x) for n, x in norms), width=2 * width)
        x, attention = layers.linear(mtp, both, {"fc": width}), mtp["layers.0.self_attn"]
        y = layers.rms_norm(mtp["layers.0.input_layernorm"], x)
        keys, values = layers.project(attention, y, {"k_proj": narrow, "v_proj": narrow}, bias)
        return x, y, layers.write_cache(attention, keys, values, heads, cache)

    mtp = model.top()["mtp"]
    _, _, cache = enter(mtp, embedded, delayed(mtp, hidden), None)

    model = model.in_prediction()
    mtp, embedded = model.top()["mtp"], layers.embed(model, config.vocab_size, width)
    # The state is read here, with any row as input, and is written once the head has its own.
    x, y, _ = enter(mtp, embedded, delayed(mtp, embedded), cache)
    layer, attention = mtp["layers.0"], mtp["layers.0.self_attn"]
    queries, gates = layers.project(attention, y, _queries_and_gates(attention, heads, bias), bias)
    y = attention(
        Multiply(function="sigmoid"), layers.attend(attention, queries, cache, heads), gates
    )
    x = layers.add_output(attention, x, y, "o_proj", bias)
    x = layers.rms_norm(mtp["norm"], _mlp_block(layer, x, config, config.num_hidden_layers))
    delayed(mtp, x)
    layers.head(model, model(SelectRows(), x), config.vocab_size)


def _one_and_zero(row: Tensor) -> Tensor:
    return row.new_tensor([1, 0]).repeat(row.numel() // 2).view_as(row)


def _gguf_config(model_type: str, file: Metadata) -> dict[str, Any]:
    period, heads = file.get("full_attention_interval", 4), file["ssm.time_step_rank"]
    usual = [(layer + 1) % period for layer in range(file.layers)]
    recurrent = file.get("attention.recurrent_layers", usual)[: file.layers]
    config: dict[str, Any] = file.decoder(model_type) | {
        "layer_types": [_LINEAR if is_recurrent else FULL for is_recurrent in recurrent],
        "attention_bias": file.has("attn_q.bias"),
        "linear_conv_kernel_dim": file["ssm.conv_kernel"],
        "linear_num_key_heads": file["ssm.group_count"],
        "linear_key_head_dim": file["ssm.state_size"],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file["ssm.inner_size"] // heads,
    }
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if model_type == "qwen3_5_text":
        return config
    shared = {"shared_expert_intermediate_size": file["expert_shared_feed_forward_length"]}
    return config | gguf_experts(file) | shared


def _rename(config: Any, name: str) -> str:
    """The converter makes the prediction head one more layer."""
    layer = config.num_hidden_layers
    if name in _HEAD_NAMES:
        return f"blk.{layer}.nextn.{_HEAD_NAMES[name]}.weight"
    return name.replace("mtp.layers.0.", f"model.layers.{layer}.")


def _restore(config: Any, name: str, view: View) -> View:
    """The converter adds the 1 to the norms' gains, and stores -exp(A_log)."""
    if name.endswith("norm.weight") and ".linear_attn." not in name:
        return replace(view, function=lambda gain: gain - 1)
    if name.endswith(".A_log"):
        view = replace(view, function=lambda rate: (-rate).log())
    if ".linear_attn." in name and config.model_type != "qwen3_next":
        return _untiled(config, name.partition(".linear_attn.")[2].removesuffix(".weight"), view)
    return view


def _untiled(config: Any, name: str, view: View) -> View:
    """For Qwen3.5 it also lists the first value head of every key head, then the second, ..."""
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    if heads == key_heads or name == "norm":
        return view
    each = heads // key_heads
    size = (
        1
        if name in ("A_log", "dt_bias", "in_proj_a", "in_proj_b")
        else config.linear_value_head_dim
    )
    places = [head % each * key_heads + head // each for head in range(heads)]
    rows = [place * size + i for place in places for i in range(size)]
    if name == "out_proj":
        return replace(view, order=tuple(sorted(range(len(rows)), key=rows.__getitem__)))
    before = 2 * key_heads * config.linear_key_head_dim if name in ("in_proj_qkv", "conv1d") else 0
    return view.with_rows([*range(before), *(before + row for row in rows)])


GGUF = {
    architecture: Gguf(
        config=partial(_gguf_config, model_type),
        aliases={".dt_bias": ".dt_proj.bias"},
        rename=_rename,
        restore=_restore,
    )
    for architecture, model_type in (
        ("qwen35", "qwen3_5_text"),
        ("qwen35moe", "qwen3_5_moe_text"),
        ("qwen3next", "qwen3_next"),
    )
}
