"""Checks of the weight loader and the matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.backend import ALL_FORMATS, Weight
from treadle.backend.weights import MOST_ROTATED_COLUMNS, hadamard
from treadle.contract.assertions import ROUNDING, require, require_close, require_form, unchanged
from treadle.contract.inputs import Random, indexes
from treadle.contract.weights import encode, extreme_weight, fitting_columns, magnitudes
from treadle.runtime.kernels import Kernels

# Both sides of the usual tile sizes, of a switch to unpacking, and of a split into slices.
BATCHES = (*range(1, 20), 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129)
BATCHES += (191, 192, 193, 200)
_LARGE_BATCHES = (255, 256, 257, 511, 512, 513, 1025)
_SHAPES = ((1, 1), (31, 33), (64, 64), (70, 545), (33, 2100))

# Integer weights may meet activations in int8, and narrow floats in bfloat16, whatever the dtype.
_INT8_ERROR, _BFLOAT16_ERROR, _FLOAT32_ERROR = 0.008, 0.002, 1e-6
_ACTIVATION_ERROR = {"sym_int4": 0.006, "fp32": _FLOAT32_ERROR}
_WHOLE_ROW_ERROR = 0.012  # a rotated weight may meet int8 with one scale for each token


def batch_sizes(
    kernels: Kernels, format: str, dtype: str, sizes: Sequence[int] = BATCHES + _LARGE_BATCHES
) -> None:
    random = Random()
    weight = _random_weight(random, 32, 64, format)
    loaded, x = kernels.weights.load(weight), _exact_activations(random, max(sizes), weight)
    wanted, terms = _product(x, weight)
    bound = (_FLOAT32_ERROR + ROUNDING[dtype]) * terms
    # All are multiplied before any is judged: a result belongs to the caller, and must last.
    for n, got in [(n, _multiply(kernels, x[-n:].clone(), loaded)) for n in sizes]:
        require_close(got, wanted[-n:], bound[-n:], _case(n, weight))


def one_token_and_many(kernels: Kernels, format: str, dtype: str) -> None:
    batch_sizes(kernels, format, dtype, sizes=(1, 513))


def odd_shapes(kernels: Kernels, format: str) -> None:
    random = Random()
    for rows, columns in _SHAPES:
        weight = _random_weight(random, rows, columns, format)
        loaded = kernels.weights.load(weight)
        for tokens in (1, 21):
            x = _exact_activations(random, tokens, weight)
            _require_product(_multiply(kernels, x, loaded), x, weight, _FLOAT32_ERROR)


def ordinary_activations(kernels: Kernels, format: str, dtype: str) -> None:
    """And the same ones far beyond float16's range, which no dtype may overflow on."""
    random = Random()
    weight = _random_weight(random, 64, 256, format)
    loaded, values = kernels.weights.load(weight), weight.dequantize()
    usual = _BFLOAT16_ERROR if weight.codes.is_floating_point() else _INT8_ERROR
    usual = _WHOLE_ROW_ERROR if ALL_FORMATS[format].is_rotated else usual
    allowed = _ACTIVATION_ERROR.get(format, usual) + ROUNDING[dtype]
    terms = float(magnitudes(weight).norm() / values.norm())
    for tokens, size in ((20, 1), (130, 1), (3, 1e7), (130, 1e7)):
        x = random.normal(tokens, 256) * size
        got, wanted = _multiply(kernels, x, loaded), x @ values.T
        require_form(got, wanted.shape)
        error = float((got - wanted).norm() / wanted.norm()) / terms
        require(
            error < allowed,
            f"on {tokens} tokens of size {size:g} its error is {error:.2g}, over {allowed:.2g}",
        )


def extreme_codes(kernels: Kernels, format: str) -> None:
    signs = torch.tensor([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]])
    # A rotated weight's whole row may be one integer sum, which must not overflow.
    columns = MOST_ROTATED_COLUMNS if ALL_FORMATS[format].is_rotated else 64
    signs = signs.repeat(1, fitting_columns(columns, format) // 4)
    weight = extreme_weight(signs, format)
    loaded = kernels.weights.load(weight)
    for tokens in (1, 4, 20):
        for pattern in signs:
            x = _before_rotation(pattern[None] * 3e4, weight).repeat(tokens, 1)
            _require_product(_multiply(kernels, x, loaded), x, weight, _INT8_ERROR)


def non_finite_rows(kernels: Kernels, format: str) -> None:
    random = Random()
    weight = _random_weight(random, 8, 64, format)
    loaded = kernels.weights.load(weight)
    for poison in (torch.nan, torch.inf):
        x = random.normal(3, weight.shape[1])
        x[1, 37], x[2] = poison, 0
        got = _multiply(kernels, x, loaded)
        require(got[0].isfinite().all(), f"{poison} in one row spoiled another")
        require(not got[1].isfinite().any(), f"{poison} in a row gave finite results")
        require(not got[2].any(), "a row of zeros did not give zeros")


def tiny_scales(kernels: Kernels, format: str) -> None:
    weight = _weight_of_all_sizes(format)
    x = _exact_activations(Random(), 2, weight)
    _require_product(_multiply(kernels, x, kernels.weights.load(weight)), x, weight, _FLOAT32_ERROR)


def embedding_rows(kernels: Kernels, format: str) -> None:
    weight, rows = _weight_of_all_sizes(format), indexes([*Random().order(70), 3, 3])
    loaded = kernels.weights.load(weight)
    with unchanged(rows):
        got = kernels.weights.rows(loaded, rows)
    require_close(got, weight.dequantize(rows), 0, "against the dequantized weight")


def invariance(alone: Kernels, crowd: Kernels, format: str) -> None:
    random = Random()
    weight = _random_weight(random, 40, 545, format)
    loaded, x = alone.weights.load(weight), random.normal(max(BATCHES), weight.shape[1])
    wanted = torch.cat([alone.matmul(row[None], loaded) for row in x])
    loaded = crowd.weights.load(weight)
    for tokens in BATCHES:
        require_close(crowd.matmul(x[:tokens], loaded), wanted[:tokens], 0, "against rows alone")


def _random_weight(random: Random, rows: int, columns: int, format: str) -> Weight:
    return encode(random.normal(rows, fitting_columns(columns, format)), format)


def _exact_activations(random: Random, tokens: int, weight: Weight) -> Tensor:
    """Values that lose nothing when they are rounded to meet this weight."""
    x = random.exact_activations(tokens, weight.shape[1])
    if weight.column_scales is None:
        return x
    # Every other column of those is a group's largest value, and here a token has only one scale.
    largest = x[:, ::2].abs().repeat_interleave(2, dim=1)[:, : x.shape[1]]
    return _before_rotation(x / largest * largest[:, :1], weight)


def _before_rotation(x: Tensor, weight: Weight) -> Tensor:
    """The activations that meet the weight's codes as `x`."""
    if weight.column_scales is None:
        return x
    return hadamard(x) / (hadamard(hadamard(torch.ones_like(x[:1]))) * weight.column_scales)


def _weight_of_all_sizes(format: str) -> Weight:
    sizes = torch.logspace(-6, 2, 70)[:, None]  # down to scales that are subnormal in float16
    return encode(Random().normal(70, fitting_columns(45, format)) * sizes, format)


def _multiply(kernels: Kernels, x: Tensor, loaded: Any) -> Tensor:
    with unchanged(x):
        return kernels.matmul(x, loaded)


def _product(x: Tensor, weight: Weight) -> tuple[Tensor, Tensor]:
    """With the size of its terms, which errors are judged against: no cancellation shrinks it."""
    return x.double() @ weight.dequantize().double().T, x.double().abs() @ magnitudes(weight).T


def _require_product(got: Tensor, x: Tensor, weight: Weight, tolerance: float) -> None:
    wanted, terms = _product(x, weight)
    require_close(got, wanted, tolerance * terms, _case(len(x), weight))


def _case(tokens: int, weight: Weight) -> str:
    return f"on {tokens} tokens and a weight of {list(weight.shape)}"
