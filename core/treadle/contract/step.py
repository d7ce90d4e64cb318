"""Checks of a whole model's step, compiled where the backend compiles it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from treadle.backend import Caches, CacheSpec, LayerNorm, Op, Program, RmsNorm, Step
from treadle.contract.assertions import (
    checked_step,
    require,
    require_close,
    require_form,
    unchanged,
)
from treadle.contract.inputs import Pages, Random, Span, gather, indexes
from treadle.contract.small_model import lay_out_model
from treadle.contract.weights import encode
from treadle.models.layout import ModelLayout
from treadle.runtime.interpreter import Interpreter
from treadle.runtime.kernels import Kernels

LENGTHS = (150, 40, 3)
_FLOAT32_ERROR = 1e-4
# KL divergence in nats, wherever activations or the cache are rounded.
_MEAN_DIVERGENCE, _WORST_DIVERGENCE = 0.003, 0.05


class SmallModel:
    """Every instance of a model has the same weights, and the same sequences of LENGTHS."""

    def __init__(
        self, kernels: Kernels, layout: ModelLayout, format: str, cache_dtype: str, compiled: bool
    ) -> None:
        random, weights = Random(), {}
        gains = {op.weight for op in layout.program.ops if isinstance(op, RmsNorm | LayerNorm)}
        width = max(layout.weights[gain].shape[0] for gain in gains)
        for name, source in layout.weights.items():
            # Large enough that a wrong rotation, mask or bias changes the result.
            values = random.normal(*source.shape) * min(0.15, 1.5 * width**-0.5)
            if values.dim() == 1:
                weights[name] = values + (name in gains)
            else:
                weights[name] = kernels.weights.load(encode(values, format))
        self._vocabulary = layout.vocab_size
        self._tokens = [random.integers(0, layout.vocab_size - 1, n) for n in LENGTHS]
        self._pages = Pages(kernels.cache.block_size, LENGTHS)
        spec = CacheSpec(
            layers=len(layout.kv_layers), **layout.kv_layers[0]._asdict(), dtype=cache_dtype
        )
        self._cache_ops = kernels.cache
        self._cache = kernels.cache.allocate(spec, self._pages.blocks)
        make_step = checked_step if compiled else Interpreter
        self._step: Step = make_step(
            kernels, layout.program, weights, Caches(groups=(self._cache,))
        )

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


def against_the_reference(
    kernels: Kernels, model: str, format: str, cache_dtype: str, dtype: str
) -> None:
    got = _serve(SmallModel(kernels, lay_out_model(model), format, cache_dtype, compiled=True))
    reference = SmallModel(Kernels(), lay_out_model(model), format, "float32", compiled=False)
    first, second, third = (reference.run([Span(i, 0, n)]) for i, n in enumerate(LENGTHS))
    wanted = torch.cat([first[20:149], second[[3, 38, 39]], third, first[149:]])
    _require_alike(got, wanted, (format, cache_dtype, dtype) == ("fp32", "float32", "float32"))


def against_the_interpreter(kernels: Kernels, model: str, format: str, cache_dtype: str) -> None:
    got, wanted = (
        _serve(SmallModel(kernels, lay_out_model(model), format, cache_dtype, compiled))
        for compiled in (True, False)
    )
    _require_alike(got, wanted, (format, cache_dtype) == ("fp32", "float32"))


def unknown_op(kernels: Kernels, cache_dtype: str) -> None:
    spec = CacheSpec(layers=1, kv_heads=1, head_size=32, dtype=cache_dtype)
    caches = Caches(groups=(kernels.cache.allocate(spec, 1),))
    assert kernels.compile_hook
    step = kernels.compile_hook(Program(ops=(Op(outputs=("x",)),)), {}, caches)
    require(step is None, "it compiled an op that it cannot know, and should have returned None")


def invariance(alone: Kernels, crowd: Kernels, model: str, format: str, cache_dtype: str) -> None:
    whole, chunked = (
        SmallModel(k, lay_out_model(model), format, cache_dtype, True) for k in (alone, crowd)
    )
    wanted = whole.run([Span(0, 0, 150)])
    for first, end in pairwise([0, 1, 2, 5, 11, 31, 32, 70, 127, 128, 129, 150]):
        got = chunked.run([Span(2, 0, 3), Span(0, first, end)])[3:]
        require_close(got, wanted[first:end], 0, f"in the chunk from {first} to {end}")


def _serve(model: SmallModel) -> Tensor:
    """Steps as a scheduler makes them: no logits, all, a few, a mixed batch, and one decode."""
    logits = [
        model.run([Span(0, 0, 20)], rows=[]),
        model.run([Span(0, 20, 149)]),
        model.run([Span(1, 0, 39)], rows=[3, 38]),
        model.run([Span(1, 39, 40), Span(2, 0, 3)]),
    ]
    model.move_first_block(0)
    return torch.cat([*logits, model.run([Span(0, 149, 150)])])


def _require_alike(got: Tensor, wanted: Tensor, all_float32: bool) -> None:
    if all_float32:
        require_close(got, wanted, _FLOAT32_ERROR, "in float32")
    got, wanted = got.log_softmax(dim=-1), wanted.log_softmax(dim=-1)
    divergence = (wanted.exp() * (wanted - got)).sum(dim=-1)
    mean, worst = float(divergence.mean()), float(divergence.max())
    require(
        mean < _MEAN_DIVERGENCE and worst < _WORST_DIVERGENCE,
        f"its logits diverge by {mean:.2g} on average and {worst:.2g} at worst, "
        f"where {_MEAN_DIVERGENCE} and {_WORST_DIVERGENCE} are allowed",
    )
