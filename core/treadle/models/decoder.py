"""The decoder that all the families share."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backend import (
    Activation,
    Add,
    Attention,
    CacheWrite,
    Embed,
    EmbedPositions,
    Gated,
    LayerNorm,
    Linear,
    RmsNorm,
    Rotary,
    Scale,
    SelectRows,
    SoftCap,
    Split,
)
from treadle.models.layout import KvLayer, ModelLayout, ProgramBuilder
from treadle.models.names import LLAMA, Names


@dataclass(frozen=True, kw_only=True)
class Layer:
    scale: float  # of attention's scores
    rotary: Rotary | None = None
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """The defaults are Llama's."""

    vocab_size: int
    context: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    layers: tuple[Layer, ...]
    activation: Gated | Activation
    tied_head: bool = False
    names: Names = LLAMA
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    has_layer_norms: bool = False  # rather than RMS norms
    norms_first: bool = True  # or else after each residual sum
    norm_shift: float = 0  # added to the stored gains
    embedding_size: int | None = None  # where projections lead in and out of the hidden size
    embedding_scale: float | None = None
    position_offset: int = 0
    score_cap: float | None = None
    logit_cap: float | None = None
    is_transposed: bool = False  # how the layers' matrices are stored


def lay_out(model: Decoder) -> ModelLayout:
    op = ProgramBuilder()
    _ForwardPass(model, op).run()
    return ModelLayout(
        program=op.program(),
        weights=op.weights,
        vocab_size=model.vocab_size,
        context=model.context,
        kv_layers=(KvLayer(model.kv_heads, model.head_size),) * len(model.layers),
    )


class _ForwardPass:
    def __init__(self, model: Decoder, op: ProgramBuilder) -> None:
        self._model, self._names, self._op = model, model.names, op

    def run(self) -> None:
        model, names, op = self._model, self._names, self._op
        top, hidden = names.prefix, model.hidden_size
        vocabulary = model.vocab_size, model.embedding_size or hidden

        embedding = self._table(top + names.embedding, *vocabulary)
        x = op(Embed(weight=embedding))
        if model.embedding_scale:
            x = op(Scale(factor=model.embedding_scale), x)
        if names.project_in:
            x = self._linear(x, top, [names.project_in], [hidden], vocabulary[1])
        if names.positions:
            offset = model.position_offset
            table = self._table(top + names.positions, model.context + offset, hidden)
            x = op(Add(), x, op(EmbedPositions(weight=table, offset=offset)))

        for index in range(len(model.layers)):
            x = self._layer(x, f"{top}{names.layers}.{index}.", index)

        x = self._norm(x, top, names.final_norm, hidden)
        if names.project_out:
            x = self._linear(x, top, [names.project_out], [vocabulary[1]], hidden)
        head = embedding if model.tied_head else self._table(names.head, *vocabulary)
        x = op(Linear(weight=head), x)
        if model.logit_cap:
            op(SoftCap(limit=model.logit_cap), x)

    def _layer(self, x: str, block: str, index: int) -> str:
        model, names, op, hidden = self._model, self._names, self._op, self._model.hidden_size

        def before(x: str, norm: str) -> str:
            return self._norm(x, block, norm, hidden) if model.norms_first else x

        def after(x: str, norm: str) -> str:
            return x if model.norms_first else self._norm(x, block, norm, hidden)

        y = self._attention(before(x, names.attention_norm), block, index)
        if index == len(model.layers) - 1:
            # Nothing after the last attention reaches the cache, so only wanted rows go on.
            x, y = op(SelectRows(), x), op(SelectRows(), y)
        columns = model.heads * model.head_size
        y = self._linear(y, block, [names.output], [hidden], columns, model.output_bias)
        x = op(Add(), x, self._norm(y, block, names.output_norm, hidden))
        x = after(x, names.attention_norm)
        return after(op(Add(), x, self._mlp(before(x, names.mlp_norm), block)), names.mlp_norm)

    def _attention(self, x: str, block: str, index: int) -> str:
        model, names, op = self._model, self._names, self._op
        layer, hidden, size = model.layers[index], model.hidden_size, model.head_size
        widths = model.heads * size, model.kv_heads * size, model.kv_heads * size

        x = self._linear(x, block, names.qkv, widths, hidden, model.qkv_bias)
        queries, keys, values = op.emit(Split(widths=widths), (x,), outputs=3)
        keys = self._norm(keys, block, names.key_norm, size)
        keys = op(layer.rotary, keys) if layer.rotary else keys
        op.emit(CacheWrite(layer=index), (keys, values), outputs=0)
        queries = self._norm(queries, block, names.query_norm, size)
        queries = op(layer.rotary, queries) if layer.rotary else queries
        scale, window, cap = layer.scale, layer.window, model.score_cap
        return op(Attention(layer=index, scale=scale, window=window, soft_cap=cap), queries)

    def _mlp(self, x: str, block: str) -> str:
        model, names, hidden = self._model, self._names, self._model.hidden_size
        widths = [model.mlp_size] * (2 if isinstance(model.activation, Gated) else 1)
        x = self._linear(x, block, names.up, widths, hidden, model.mlp_bias)
        x = self._op(model.activation, x)
        x = self._linear(x, block, [names.down], [hidden], model.mlp_size, model.mlp_bias)
        return self._norm(x, block, names.down_norm, hidden)

    def _norm(self, x: str, prefix: str, name: str | None, size: int) -> str:
        model, op = self._model, self._op
        if name is None:
            return x
        gain = op.weight({f"{prefix}{name}.weight": (size,)}, shift=model.norm_shift)
        if not model.has_layer_norms:
            return op(RmsNorm(weight=gain, epsilon=model.epsilon), x)
        bias = op.weight({f"{prefix}{name}.bias": (size,)})
        return op(LayerNorm(weight=gain, bias=bias, epsilon=model.epsilon), x)

    def _linear(
        self,
        x: str,
        prefix: str,
        names: Sequence[str],
        rows: Sequence[int],
        columns: int,
        has_bias: bool = False,
    ) -> str:
        op = self._op
        parts = list(zip(names, rows if len(names) > 1 else [sum(rows)], strict=True))
        weight = op.weight(
            {f"{prefix}{name}.weight": (size, columns) for name, size in parts},
            is_transposed=self._model.is_transposed,
        )
        bias = op.weight({f"{prefix}{n}.bias": (size,) for n, size in parts}) if has_bias else None
        return op(Linear(weight=weight, bias=bias), x)

    def _table(self, name: str, rows: int, columns: int) -> str:
        return self._op.weight({f"{name}.weight": (rows, columns)}, is_vocabulary=True)
