"""Checks of the weight loader and the matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.backend import Weight
from treadle.checkpoints.quantize import quantize
from treadle.contract.inputs import Random, indexes
from treadle.contract.judging import ROUNDING, require, require_close, require_form, unchanged
from treadle.host.kernels import Kernels

# Both sides of the usual tile sizes, of a switch to unpacking, and of a split into slices.
BATCHES = (*range(1, 20), 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129)
BATCHES += (191, 192, 193, 200)
_LARGE_BATCHES = (255, 256, 257, 511, 512, 513, 1025)
_SHAPES = ((1, 1), (31, 33), (64, 64), (70, 545), (33, 2100))

CODE_RANGES = {"sym_int4": (-8, 7), "sym_int8": (-127, 127)}
# Integer weights may meet activations in int8, and bf16 weights in bfloat16, whatever the dtype.
_ACTIVATION_ERROR = {"sym_int4": 0.006, "sym_int8": 0.008, "bf16": 0.002, "fp32": 1e-6}
_FLOAT32_ERROR = 1e-6


def batch_sizes(
    kernels: Kernels, format: str, dtype: str, sizes: Sequence[int] = BATCHES + _LARGE_BATCHES
) -> None:
    random = Random()
    weight = quantize(random.normal(32, 64), format)
    loaded = kernels.weights.load(weight)
    inputs = [random.exact_activations(tokens, 64) for tokens in sizes]
    # All are multiplied before any is judged: a result belongs to the caller, and must last.
    for x, got in [(x, _multiply(kernels, x, loaded)) for x in inputs]:
        _require_product(got, x, weight, _FLOAT32_ERROR + ROUNDING[dtype])


def odd_shapes(kernels: Kernels, format: str) -> None:
    random = Random()
    for rows, columns in _SHAPES:
        weight = quantize(random.normal(rows, columns), format)
        loaded = kernels.weights.load(weight)
        for tokens in (1, 21):
            x = random.exact_activations(tokens, columns)
            _require_product(_multiply(kernels, x, loaded), x, weight, _FLOAT32_ERROR)


def ordinary_activations(kernels: Kernels, format: str, dtype: str) -> None:
    random = Random()
    weight = quantize(random.normal(64, 256), format)
    loaded, allowed = kernels.weights.load(weight), _ACTIVATION_ERROR[format] + ROUNDING[dtype]
    for tokens in (20, 130):
        x = random.normal(tokens, 256)
        got, wanted = _multiply(kernels, x, loaded), x @ weight.dequantize().T
        require_form(got, wanted.shape)
        error = float((got - wanted).norm() / wanted.norm())
        require(error < allowed, f"on {tokens} tokens its error is {error:.2g}, over {allowed:.2g}")


def extreme_codes(kernels: Kernels, format: str) -> None:
    low, high = CODE_RANGES[format]
    signs = torch.tensor([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]])
    signs = signs.repeat(1, 16)
    codes = torch.where(signs > 0, high, low).to(torch.int8)
    weight = Weight(format=format, codes=codes, scales=torch.ones(4, 2).half())
    loaded = kernels.weights.load(weight)
    for tokens in (1, 4, 20):
        for pattern in signs:
            x = (pattern.float() * 3e4).repeat(tokens, 1)
            _require_product(_multiply(kernels, x, loaded), x, weight, 0.008)


def non_finite_rows(kernels: Kernels, format: str) -> None:
    random = Random()
    loaded = kernels.weights.load(quantize(random.normal(8, 64), format))
    for poison in (torch.nan, torch.inf):
        x = random.normal(3, 64)
        x[1, 37], x[2] = poison, 0
        got = _multiply(kernels, x, loaded)
        require(got[0].isfinite().all(), f"{poison} in one row spoiled another")
        require(not got[1].isfinite().any(), f"{poison} in a row gave finite results")
        require(not got[2].any(), "a row of zeros did not give zeros")


def tiny_scales(kernels: Kernels, format: str) -> None:
    weight, x = _weight_of_all_sizes(format), Random().exact_activations(2, 45)
    _require_product(_multiply(kernels, x, kernels.weights.load(weight)), x, weight, _FLOAT32_ERROR)


def embedding_rows(kernels: Kernels, format: str) -> None:
    weight, rows = _weight_of_all_sizes(format), indexes([*Random().order(70), 3, 3])
    loaded = kernels.weights.load(weight)
    with unchanged(rows):
        got = kernels.weights.rows(loaded, rows)
    require_close(got, weight.dequantize(rows), 0, "against the dequantized weight")


def invariance(alone: Kernels, crowd: Kernels, format: str) -> None:
    random = Random()
    weight, x = quantize(random.normal(40, 545), format), random.normal(max(BATCHES), 545)
    loaded = alone.weights.load(weight)
    wanted = torch.cat([alone.matmul(row[None], loaded) for row in x])
    loaded = crowd.weights.load(weight)
    for tokens in BATCHES:
        require_close(crowd.matmul(x[:tokens], loaded), wanted[:tokens], 0, "against rows alone")


def _weight_of_all_sizes(format: str) -> Weight:
    sizes = torch.logspace(-6, 2, 70)[:, None]  # down to scales that are subnormal in float16
    return quantize(Random().normal(70, 45) * sizes, format)


def _multiply(kernels: Kernels, x: Tensor, loaded: Any) -> Tensor:
    with unchanged(x):
        return kernels.matmul(x, loaded)


def _require_product(got: Tensor, x: Tensor, weight: Weight, tolerance: float) -> None:
    """The error is judged against the size of the terms, which no cancellation shrinks."""
    values = weight.dequantize().double()
    bound = tolerance * (x.double().abs() @ values.abs().T)
    case = f"on {len(x)} tokens and a weight of {list(weight.shape)}"
    require_close(got, x.double() @ values.T, bound, case)
