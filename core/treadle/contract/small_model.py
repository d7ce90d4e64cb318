"""Whole models with random weights, small enough to make on the spot."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle.backend import UNIT_SIZE, WEIGHT_FORMATS, CacheSpec, Step
from treadle.contract.inputs import Pages, Random, Span, gather, indexes
from treadle.contract.judging import require_form, unchanged
from treadle.contract.weights import encode
from treadle.host.kernels import Kernels
from treadle.interpreter import Interpreter
from treadle.models.decoder import Decoder, lay_out


def _frequencies(head_size: int) -> tuple[float, ...]:
    return tuple(10000 ** (-i / head_size) for i in range(0, head_size, 2))


EVEN = Decoder(
    vocab_size=300,
    context=1024,
    hidden_size=96,
    mlp_size=160,
    heads=6,
    kv_heads=2,
    head_size=16,
    epsilon=1e-6,
    frequencies=_frequencies(16),
    windows=(None, None),
    tied_head=False,
    qkv_bias=True,
)
# No size is a multiple of a group or of a vector.
UNEVEN = replace(
    EVEN,
    hidden_size=60,
    mlp_size=75,
    kv_heads=3,
    head_size=10,
    frequencies=_frequencies(10),
    windows=(40, None),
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
    frequencies=_frequencies(32),
    windows=(None,),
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
        for name, source in layout.weights.items():
            # Large enough that a wrong rotation, mask or bias changes the result.
            values = random.normal(*source.shape) * min(0.15, 1.5 * decoder.hidden_size**-0.5)
            if values.dim() == 1:
                weights[name] = values + ("norm" in name)
            else:
                # As the checkpoint loader does, this keeps eight bits for the vocabulary.
                own = "sym_int8" if source.is_vocabulary and format == "sym_int4" else format
                weights[name] = kernels.weights.load(encode(values, own))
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
