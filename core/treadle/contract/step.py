"""Checks of a whole model's step, compiled where the backend compiles it."""

from itertools import pairwise

import torch
from torch import Tensor

from treadle.backend import CacheSpec, Op, Program, Setup
from treadle.contract.assertions import require, require_close
from treadle.contract.inputs import Span
from treadle.contract.small_model import LENGTHS, SmallModel
from treadle.models.decoder import Decoder
from treadle.runtime import reference as reference_plugin
from treadle.runtime.kernels import Kernels, open_kernels
from treadle.runtime.plugins import load_plugin

_FLOAT32_ERROR = 1e-4
# KL divergence in nats, wherever activations or the cache are rounded.
_MEAN_DIVERGENCE, _WORST_DIVERGENCE = 0.003, 0.05


def against_the_reference(
    kernels: Kernels, decoder: Decoder, format: str, cache_dtype: str, dtype: str
) -> None:
    got = _serve(SmallModel(kernels, decoder, format, cache_dtype, compiled=True))
    reference = SmallModel(_reference(), decoder, format, "float32", compiled=False)
    first, second, third = (reference.run([Span(i, 0, n)]) for i, n in enumerate(LENGTHS))
    wanted = torch.cat([first[20:149], second[[3, 38, 39]], third, first[149:]])
    _require_alike(got, wanted, (format, cache_dtype, dtype) == ("fp32", "float32", "float32"))


def against_the_interpreter(
    kernels: Kernels, decoder: Decoder, format: str, cache_dtype: str
) -> None:
    got, wanted = (
        _serve(SmallModel(kernels, decoder, format, cache_dtype, compiled))
        for compiled in (True, False)
    )
    _require_alike(got, wanted, (format, cache_dtype) == ("fp32", "float32"))


def unknown_op(kernels: Kernels, cache_dtype: str) -> None:
    spec = CacheSpec(layers=1, kv_heads=1, head_size=32, dtype=cache_dtype)
    step = kernels.compile(Program(ops=(Op(outputs=("x",)),)), {}, kernels.cache.allocate(spec, 1))
    require(step is None, "it compiled an op that it cannot know, and should have returned None")


def invariance(
    alone: Kernels, crowd: Kernels, decoder: Decoder, format: str, cache_dtype: str
) -> None:
    whole, chunked = (SmallModel(k, decoder, format, cache_dtype, True) for k in (alone, crowd))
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


def _reference() -> Kernels:
    plugin = load_plugin("reference", reference_plugin)
    return open_kernels(plugin.hooks, Setup(device=plugin.probe.devices[0], threads=1))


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
