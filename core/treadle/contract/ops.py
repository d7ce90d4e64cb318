"""Checks of the small ops in a compiled program, each against its formula in float64."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.backend import (
    Activation,
    Add,
    Caches,
    CacheSpec,
    Concat,
    Embed,
    EmbedPositions,
    Gated,
    LayerNorm,
    Op,
    Reorder,
    RmsNorm,
    Rotary,
    Scale,
    SelectRows,
    SoftCap,
    Split,
)
from treadle.backend.program import Function
from treadle.contract.assertions import ROUNDING, checked_step, require_close, require_form
from treadle.contract.inputs import Pages, Random, Span, indexes
from treadle.contract.weights import encode, fitting_columns
from treadle.models.layout import ProgramBuilder
from treadle.runtime.kernels import Kernels

_WIDTH, _HEAD = 78, 26  # neither is a multiple of a vector
_SPANS = (Span(0, 0, 21), Span(1, 60, 62))
_FLOAT32_ERROR = 2e-5
_EPSILON = 1e-3


class _Given(NamedTuple):
    x: Tensor
    positions: Tensor
    table: Tensor
    vectors: Mapping[str, Tensor]


class _Case(NamedTuple):
    op: Op
    formula: Callable[[_Given], Tensor]
    inputs: int = 1  # each of them is x


FORMULAS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x.clamp(min=0),
}


def _normed(x: Tensor, gain: Tensor) -> Tensor:
    runs = x.view(len(x), -1, len(gain))
    return (runs / (runs.square().mean(dim=2, keepdim=True) + _EPSILON).sqrt() * gain).flatten(1)


def _rms_norm(gain: str) -> _Case:
    return _Case(RmsNorm(weight=gain, epsilon=_EPSILON), lambda g: _normed(g.x, g.vectors[gain]))


def _layer_norm(given: _Given) -> Tensor:
    centred = given.x - given.x.mean(dim=1, keepdim=True)
    return _normed(centred, given.vectors["gain"]) + given.vectors["bias"]


def _rotary(count: int, amplitude: float) -> _Case:
    # Exact angles, up to the size that they reach in a context of 128,000 tokens.
    frequencies = tuple(2048 * 0.25**i for i in range(count))

    def formula(given: _Given) -> Tensor:
        heads = given.x.view(len(given.x), -1, _HEAD)
        angles = given.positions[:, None, None] * heads.new_tensor(frequencies)
        pairs = torch.complex(heads[..., :count], heads[..., count : 2 * count])
        turned = pairs * amplitude * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag, heads[..., 2 * count :]], dim=2).flatten(1)

    return _Case(Rotary(frequencies=frequencies, head_size=_HEAD, amplitude=amplitude), formula)


def _activation(name: Function) -> _Case:
    return _Case(Activation(function=name), lambda g: FORMULAS[name](g.x))


def _gated(name: Function) -> _Case:
    half = _WIDTH // 2
    return _Case(Gated(function=name), lambda g: FORMULAS[name](g.x[:, :half]) * g.x[:, half:])


_ORDER = tuple(column * 5 % _WIDTH for column in range(_WIDTH))
CASES: Mapping[str, _Case] = MappingProxyType(
    {
        "Concat": _Case(Concat(), lambda g: g.x.repeat(1, 3), inputs=3),
        "Add": _Case(Add(), lambda g: 2 * g.x, inputs=2),
        "EmbedPositions": _Case(
            EmbedPositions(weight="table", offset=2), lambda g: g.table[g.positions + 2], inputs=0
        ),
        "RmsNorm": _rms_norm("gain"),
        "RmsNorm by heads": _rms_norm("head gain"),
        "LayerNorm": _Case(LayerNorm(weight="gain", bias="bias", epsilon=_EPSILON), _layer_norm),
        "Reorder": _Case(Reorder(columns=_ORDER), lambda g: g.x[:, list(_ORDER)]),
        "Rotary": _rotary(_HEAD // 2, 1),
        "Rotary in part": _rotary(9, 1.25),
        "Scale": _Case(Scale(factor=-2.5), lambda g: -2.5 * g.x),
        "SoftCap": _Case(SoftCap(limit=3), lambda g: 3 * (g.x / 3).tanh()),
        **{f"Activation {name}": _activation(name) for name in FORMULAS},
        **{f"Gated {name}": _gated(name) for name in FORMULAS},
    }
)


def against_the_formula(
    kernels: Kernels, format: str, cache_dtype: str, dtype: str, names: Sequence[str] = tuple(CASES)
) -> None:
    """One program runs all the ops that are named, side by side."""
    random, columns = Random(), fitting_columns(_WIDTH, format)
    # From rows that epsilon outweighs to rows that overflow a careless exp or tanh.
    table = encode(random.normal(64, columns) * torch.logspace(-3, 3, 64)[:, None], format)
    sizes = {"gain": _WIDTH, "bias": _WIDTH, "head gain": _HEAD}
    vectors = {name: random.normal(size) for name, size in sizes.items()}

    op = ProgramBuilder()
    x = op(Embed(weight="table"))
    if columns > _WIDTH:
        x, _ = op.emit(Split(widths=(_WIDTH, columns - _WIDTH)), (x,), outputs=2)
    results = [op(CASES[name].op, *[x] * CASES[name].inputs) for name in names]
    op(SelectRows(), op(Concat(), *results) if len(results) > 1 else results[0])

    pages = Pages(kernels.cache.block_size, [span.end for span in _SPANS])
    spec = CacheSpec(layers=1, kv_heads=1, head_size=32, dtype=cache_dtype)
    weights = {"table": kernels.weights.load(table), **vectors}
    caches = Caches(groups=(kernels.cache.allocate(spec, pages.blocks),))
    step = checked_step(kernels, op.program(), weights, caches)
    batch = pages.batch(_SPANS, indexes([*range(0, 63, 3), 63, 31]))
    rows = indexes(range(1, len(batch.tokens)))
    got = step(replace(batch, logit_rows=rows))

    values = table.dequantize().double()
    given = _Given(values[batch.tokens[rows], :_WIDTH], batch.positions[rows], values, vectors)
    wanted = [CASES[name].formula(given) for name in names]
    require_form(got, torch.cat(wanted, dim=1).shape)
    parts = torch.split(got, [part.shape[1] for part in wanted], dim=1)
    for name, part, right in zip(names, parts, wanted, strict=True):
        bound = (_FLOAT32_ERROR + 4 * ROUNDING[dtype]) * right.abs().amax(
            dim=1, keepdim=True
        ) + 1e-7
        require_close(part.contiguous(), right, bound, f"in {name}")
