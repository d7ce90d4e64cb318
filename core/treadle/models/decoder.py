"""The decoder that Llama and its relatives share."""

from dataclasses import dataclass

from treadle.backend import (
    Add,
    Attention,
    CacheWrite,
    Embed,
    Gated,
    Linear,
    RmsNorm,
    Rotary,
    SelectRows,
    Split,
)
from treadle.models.layout import ModelLayout, ProgramBuilder


@dataclass(frozen=True, kw_only=True)
class Decoder:
    vocab_size: int
    context: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]
    windows: tuple[int | None, ...]  # one for each layer
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False


def lay_out(model: Decoder) -> ModelLayout:
    op = ProgramBuilder()
    hidden, layers = model.hidden_size, len(model.windows)
    query_size, kv_size = model.heads * model.head_size, model.kv_heads * model.head_size
    rotary = Rotary(frequencies=model.frequencies, head_size=model.head_size)

    def norm(name: str) -> RmsNorm:
        return RmsNorm(weight=op.weight({f"{name}.weight": (hidden,)}), epsilon=model.epsilon)

    def linear(prefix: str, columns: int, bias: bool, **rows: int) -> Linear:
        weights = {f"{prefix}.{name}.weight": (size, columns) for name, size in rows.items()}
        biases = {f"{prefix}.{name}.bias": (size,) for name, size in rows.items()}
        return Linear(weight=op.weight({**weights}), bias=op.weight({**biases}) if bias else None)

    def vocabulary(name: str) -> str:
        return op.weight({f"{name}.weight": (model.vocab_size, hidden)}, is_vocabulary=True)

    embedding = vocabulary("model.embed_tokens")
    x = op(Embed(weight=embedding))
    for layer, window in enumerate(model.windows):
        block = f"model.layers.{layer}"
        attention, mlp = f"{block}.self_attn", f"{block}.mlp"

        y = op(norm(f"{block}.input_layernorm"), x)
        widths = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}
        y = op(linear(attention, hidden, model.qkv_bias, **widths), y)
        queries, keys, values = op.emit(Split(widths=tuple(widths.values())), (y,), outputs=3)
        op.emit(CacheWrite(layer=layer), (op(rotary, keys), values), outputs=0)
        queries = op(rotary, queries)
        y = op(Attention(layer=layer, scale=model.head_size**-0.5, window=window), queries)
        if layer == layers - 1:
            # Nothing after the last attention reaches the cache, so only wanted rows go on.
            x, y = op(SelectRows(), x), op(SelectRows(), y)
        x = op(Add(), x, op(linear(attention, query_size, model.output_bias, o_proj=hidden), y))

        y = op(norm(f"{block}.post_attention_layernorm"), x)
        widths = {"gate_proj": model.mlp_size, "up_proj": model.mlp_size}
        y = op(Gated(function="silu"), op(linear(mlp, hidden, model.mlp_bias, **widths), y))
        x = op(Add(), x, op(linear(mlp, model.mlp_size, model.mlp_bias, down_proj=hidden), y))

    x = op(norm("model.norm"), x)
    op(Linear(weight=embedding if model.tied_head else vocabulary("lm_head")), x)
    return ModelLayout(
        program=op.program(),
        weights=op.weights,
        vocab_size=model.vocab_size,
        context=model.context,
        layers=layers,
        kv_heads=model.kv_heads,
        head_size=model.head_size,
    )
