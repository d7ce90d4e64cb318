"""Whole models with random weights, small enough to make on the spot."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle.backend import (
    UNIT_SIZE,
    WEIGHT_FORMATS,
    Activation,
    CacheSpec,
    Gated,
    LayerNorm,
    RmsNorm,
    Rotary,
    Step,
)
from treadle.contract.assertions import require_form, unchanged
from treadle.contract.inputs import Pages, Random, Span, gather, indexes
from treadle.contract.weights import encode
from treadle.models import names
from treadle.models.decoder import Decoder, Layer, lay_out
from treadle.runtime.interpreter import Interpreter
from treadle.runtime.kernels import Kernels


def _layers(head_size: int, *windows: int | None, turned: int | None = None) -> tuple[Layer, ...]:
    size = turned or head_size
    frequencies = tuple(10000 ** (-i / size) for i in range(0, size, 2))
    rotary = Rotary(frequencies=frequencies, head_size=head_size, amplitude=1.1 if turned else 1)
    return tuple(Layer(scale=head_size**-0.5, rotary=rotary, window=window) for window in windows)


EVEN = Decoder(
    vocab_size=300,
    context=1024,
    hidden_size=96,
    mlp_size=160,
    heads=6,
    kv_heads=2,
    head_size=16,
    epsilon=1e-6,
    layers=_layers(16, None, None),
    activation=Gated(function="silu"),
    qkv_bias=True,
)
# No size is a multiple of a group or of a vector.
UNEVEN = replace(
    EVEN,
    hidden_size=60,
    mlp_size=75,
    kv_heads=3,
    head_size=10,
    layers=_layers(10, 40, None),
    tied_head=True,
    output_bias=True,
    mlp_bias=True,
)
# For the formats with units.
WIDE = replace(
    EVEN,
    hidden_size=UNIT_SIZE,
    mlp_size=UNIT_SIZE,
    heads=UNIT_SIZE // 32,
    head_size=32,
    layers=_layers(32, None),
)
# Each of these puts the ops in another order, which a backend that fuses them must respect.
GEMMA_LIKE = replace(
    EVEN,
    names=names.GEMMA3,
    layers=_layers(16, 40, turned=12) + _layers(16, None),
    activation=Gated(function="gelu_tanh"),
    tied_head=True,
    embedding_scale=4,
    score_cap=2,
    logit_cap=3,
)
GPT_LIKE = replace(
    EVEN,
    names=names.GPT2,
    context=160,
    kv_heads=6,
    layers=(Layer(scale=0.25), Layer(scale=0.125)),
    activation=Activation(function="gelu"),
    output_bias=True,
    mlp_bias=True,
    has_layer_norms=True,
)
OPT_LIKE = replace(
    GPT_LIKE,
    names=replace(names.OPT, final_norm=None, project_in="in", project_out="out"),
    activation=Activation(function="relu"),
    tied_head=True,
    norms_first=False,
    embedding_size=64,
    position_offset=2,
)
LENGTHS = (150, 40, 3)


def usual_model(format: str) -> Decoder:
    return WIDE if WEIGHT_FORMATS[format].has_units else EVEN


class SmallModel:
    """Every instance of a decoder has the same weights, and the same sequences of LENGTHS."""

    def __init__(
        self, kernels: Kernels, decoder: Decoder, format: str, cache_dtype: str, compiled: bool
    ) -> None:
        layout, random, weights = lay_out(decoder), Random(), {}
        gains = {op.weight for op in layout.program.ops if isinstance(op, RmsNorm | LayerNorm)}
        for name, source in layout.weights.items():
            # Large enough that a wrong rotation, mask or bias changes the result.
            values = random.normal(*source.shape) * min(0.15, 1.5 * decoder.hidden_size**-0.5)
            if values.dim() == 1:
                weights[name] = values + (name in gains)
            else:
                weights[name] = kernels.weights.load(encode(values, format))
        self._vocabulary = decoder.vocab_size
        self._tokens = [random.integers(0, decoder.vocab_size - 1, n) for n in LENGTHS]
        self._pages = Pages(kernels.cache.block_size, LENGTHS)
        spec = CacheSpec(
            layers=layout.layers,
            kv_heads=layout.kv_heads,
            head_size=layout.head_size,
            dtype=cache_dtype,
        )
        self._cache_ops, self._cache = (
            kernels.cache,
            kernels.cache.allocate(spec, self._pages.blocks),
        )
        arguments = layout.program, weights, self._cache
        step = kernels.compile(*arguments) if compiled else None
        self._step: Step = step or Interpreter(kernels, *arguments)

    def run(self, spans: Sequence[Span], rows: Sequence[int] | None = None) -> Tensor:
        batch = self._pages.batch(spans, gather(self._tokens, spans))
        if rows is not None:
            batch = replace(batch, logit_rows=indexes(rows))
        with unchanged(batch):
            logits = self._step(batch)
        require_form(logits, torch.Size([len(batch.logit_rows), self._vocabulary]))
        kept = logits.clone()
        logits.fill_(torch.nan)  # the caller may edit them
        return kept

    def move_first_block(self, sequence: int) -> None:
        """The step and the cache ops must be working on the same memory."""
        table, target = self._pages.tables[sequence], self._pages.spare.pop()
        self._cache_ops.copy_block(self._cache, table[0], target)
        table[0] = target
