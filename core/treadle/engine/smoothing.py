"""Measures how large each matrix's inputs are, which the rotated formats need to know.

Rotation spreads the rounding error evenly over a row. So a column with large inputs is first made
larger in the matrix, and smaller in the inputs, and then suffers less from both their errors.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treadle.backend import Experts, Linear, Weight
from treadle.checkpoints.checkpoint import Checkpoint, row_runs
from treadle.checkpoints.quantize import column_scales_for
from treadle.contract.assertions import one_torch_thread
from treadle.logs import progress_bar
from treadle.models.layout import ModelLayout
from treadle.runtime.layerwise import Originals, Passage, advance, joined_inputs, share_out, stages
from treadle.runtime.reference_ops import expert_gate, routed_rows

_LOUDEST = 4  # times the median token's norm
# A few tokens say little about a column, so it is also credited with this many average ones.
_PRIOR_TOKENS = 8
_FLOOR = 1e-4  # of a typical column's mean square, for the columns of a matrix that are near zero


def measure_smoothing(
    checkpoint: Checkpoint, layout: ModelLayout, passages: Sequence[Sequence[int]]
) -> dict[str, Tensor]:
    """The column scales of the matrices that the passages meet, by the checkpoint's names."""
    running, originals = (
        [Passage(layout, tokens) for tokens in passages],
        Originals(checkpoint, layout),
    )
    found: dict[str, Tensor] = {}
    # With more threads, sums would be added in an order that depends on their number.
    with one_torch_thread(), progress_bar() as progress:
        for stage in progress.track(every := stages(layout), description="Smoothing"):
            first, weights = stage[0], originals.of(stage)
            if isinstance(first, Experts):
                found.update(_through_experts(first, originals, running))
                continue
            if isinstance(first, Linear):
                (x,) = joined_inputs(running, first)
                found[first.weight] = _balance(x, _column_squares(weights[first.weight]))
            if stage is not every[-1]:
                advance(running, stage, weights)
    return {part: scales for name, scales in found.items() for part in layout.weights[name].parts}


def _through_experts(
    op: Experts, originals: Originals, passages: Sequence[Passage]
) -> Iterator[tuple[str, Tensor]]:
    """All gates and ups are smoothed alike, so that a token is rotated once for all of them."""
    x, routes = joined_inputs(passages, op)
    total, squares = torch.zeros_like(x), torch.zeros(x.shape[1])

    def linear(x: Tensor, weight: Weight, biases: Sequence[str], expert: int) -> Tensor:
        return x @ weight.codes.T + (originals[biases[expert]] if biases else 0)

    for expert, rows, shares in routed_rows(routes):
        gate, up, down = (originals[names[expert]] for names in (op.gates, op.ups, op.downs))
        squares += _column_squares(gate) + _column_squares(up)
        gates = linear(x[rows], gate, op.gate_biases, expert)
        inner = expert_gate(op, gates, linear(x[rows], up, op.up_biases, expert))
        yield op.downs[expert], _balance(inner, _column_squares(down))
        total[rows] += linear(inner, down, op.down_biases, expert) * shares
    yield from dict.fromkeys((*op.gates, *op.ups), _balance(x, squares)).items()
    share_out(passages, op, total)


def damping(inputs: Tensor) -> Tensor:
    """A factor for each token. A few, such as the first, would otherwise drown all the others."""
    norms: Tensor = inputs.norm(dim=1, keepdim=True)
    factors: Tensor = _LOUDEST * norms.median() / norms
    return factors.nan_to_num_(1).clamp_(max=1)


def _column_squares(weight: Weight) -> Tensor:
    runs = (weight.dequantize(run).square().sum(dim=0) for run in row_runs(weight.shape))
    return sum(runs, torch.zeros(weight.shape[1]))


def _balance(inputs: Tensor, weight_squares: Tensor) -> Tensor:
    """The s that minimizes the error, which is sum((weight * s) ** 2) * sum((input / s) ** 2)."""

    def floored(squares: Tensor, share: float) -> Tensor:
        return squares + share * squares.sqrt().mean().square()

    input_squares = (inputs * damping(inputs)).square().sum(dim=0)
    ratios = floored(input_squares, _PRIOR_TOKENS / len(inputs)) / floored(weight_squares, _FLOOR)
    logs = ratios.log() / 4
    # Zeros say nothing, and NaN is reported when the matrix that holds it is rounded.
    return column_scales_for((logs - logs.mean()).nan_to_num_(0, 0, 0).exp())
