"""Rounds a matrix so that its outputs, and not its values, change least.

This is GPTQ: each column's rounding error is made up for by the columns that are still to be
rounded. The most active go first, but the scales are chosen beforehand for groups of neighbouring
columns, so the result is a plain weight that needs no reordering when it runs.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import ALL_FORMATS, GROUP_SIZE, Weight
from treadle.backend.weights import hadamard
from treadle.checkpoints.quantize import encode_rows, quantize, rotate
from treadle.engine.smoothing import damping

# Correlations seen in a short text are partly chance, so the diagonal is given more weight.
_DAMPING = 0.2
_FLOOR = 0.01  # of the mean activity, for columns that the text hardly used
# The share of the inputs' drift that is corrected. All of it would fit the text's noise too.
_CORRECTION = 0.5
# Narrower grids clip a group's largest value, and round the others more finely.
_GRID_WIDTHS = (1.1, 1.05, 1.0, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8)
_ROTATED_WIDTH = 1.05  # leaves room for the errors that earlier columns pass on
_BLOCK = 64
_VALUES_PER_SEARCH = 1 << 16


class InputMoments:
    """What a matrix is multiplied by, in the model as quantized so far and in the original."""

    def __init__(self, columns: int) -> None:
        self.hessian = torch.zeros(columns, columns)
        self.drift = torch.zeros(columns, columns)

    def add(self, inputs: Tensor, original: Tensor) -> None:
        damper = damping(inputs)
        damped = inputs * damper
        self.hessian.addmm_(damped.T, damped)
        self.drift.addmm_(damped.T, (original - inputs).mul_(damper))


def round_for_outputs(
    values: Tensor, moments: InputMoments, format: str, column_scales: Tensor | None = None
) -> Weight:
    """Takes a format with groups and without units, or a rotated one with its column scales."""
    activity = moments.hessian.diagonal()
    if not activity.any():
        return quantize(values, format, column_scales)
    if column_scales is not None:
        return _round_rotated(values, moments, format, column_scales)
    order = activity.argsort(stable=True)  # rounded from last to first
    hessian = moments.hessian[order[:, None], order]
    hessian.diagonal().mul_(1 + _DAMPING).add_(_FLOOR * activity.mean())
    factor = torch.linalg.cholesky(hessian)
    del hessian

    # From here on, a row is one of the matrix's columns.
    correction = torch.cholesky_solve((moments.drift @ values.T)[order], factor)
    targets = values.T[order].add_(correction, alpha=_CORRECTION)
    restore, pivots = order.argsort(), factor.diagonal().clone()
    scales, offsets = _choose_grids(targets[restore].T, pivots[restore].square(), format)
    codes = _round_in_turn(
        targets, factor.div_(pivots), order // GROUP_SIZE, scales, offsets, format
    )
    return Weight(
        format=format,
        codes=codes[restore].T.contiguous(),
        scales=scales,
        offsets=offsets if ALL_FORMATS[format].has_offsets else None,
    )


def _round_rotated(
    values: Tensor, moments: InputMoments, format: str, column_scales: Tensor
) -> Weight:
    """The same steps on the rotated matrix, whose columns are all about as active."""
    hessian, activity = moments.hessian.clone(), moments.hessian.diagonal()
    hessian.diagonal().mul_(1 + _DAMPING).add_(_FLOOR * activity.mean())
    for _ in range(2):
        hessian = hadamard(hessian.mul_(column_scales)).T
    order = hessian.diagonal().argsort(stable=True)
    factor = torch.linalg.cholesky(hessian[order[:, None], order])
    del hessian

    drift = hadamard((values @ moments.drift.T).mul_(column_scales))
    correction = torch.cholesky_solve(drift.T[order], factor)
    targets = rotate(values, column_scales).T[order].add_(correction, alpha=_CORRECTION)
    _, scales = encode_rows(targets.T.contiguous(), ALL_FORMATS[format])
    scales *= _ROTATED_WIDTH
    feedback, offsets = factor.div_(factor.diagonal().clone()), torch.zeros_like(scales)
    codes = _round_in_turn(targets, feedback, torch.zeros_like(order), scales, offsets, format)
    codes = codes[order.argsort()].T.contiguous()
    return Weight(format=format, codes=codes, scales=scales, column_scales=column_scales)


def _choose_grids(values: Tensor, importance: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Each group's scale and offset: the plain quantizer's, at the width that errs least."""
    nearest, padding = _nearest(format), (0, -values.shape[1] % GROUP_SIZE)
    importance = functional.pad(importance, padding).view(-1, GROUP_SIZE)
    widths = torch.tensor(_GRID_WIDTHS)[:, None, None]
    chosen = []
    for run in torch.split(values, max(1, _VALUES_PER_SEARCH // values.shape[1])):
        run = run.contiguous()
        plain = quantize(run, format)
        scales = plain.group_scales()
        assert scales is not None
        offsets = torch.zeros_like(scales) if plain.offsets is None else plain.offsets
        grids = (torch.stack([scales, offsets.float()])[:, None] * widths).half()
        groups = functional.pad(run, padding).view(len(run), -1, GROUP_SIZE)
        errors = []
        for scale, offset in grids.float()[..., None].unbind(dim=1):
            steps = (groups - offset).mul_(_reciprocal(scale))
            missed = nearest(steps).sub_(steps).square_().mul_(importance).sum(dim=-1)
            errors.append(missed * scale[..., 0].square())
        best = torch.stack(errors).min(dim=0).indices
        chosen.append(grids.take_along_dim(best[None, None], dim=1)[:, 0])
    scales, offsets = torch.cat(chosen, dim=1)
    return scales, offsets


def _round_in_turn(
    targets: Tensor, feedback: Tensor, groups: Tensor, scales: Tensor, offsets: Tensor, format: str
) -> Tensor:
    """The codes of `targets`, whose rows are overwritten with their errors."""
    nearest, table = _nearest(format), ALL_FORMATS[format].table
    scales, offsets = scales.T.float().contiguous(), offsets.T.float().contiguous()
    codes = torch.empty(targets.shape, dtype=torch.int8)
    for end in range(len(targets), 0, -_BLOCK):
        block = slice(max(0, end - _BLOCK), end)
        errors, scale = targets[block].sub_(offsets[groups[block]]), scales[groups[block]]
        wanted = torch.addmm(errors, feedback[end:, block].T, targets[end:])
        within, inverse = feedback[block, block].T.contiguous(), _reciprocal(scale)
        for i in reversed(range(len(errors))):
            value = wanted[i].addmv_(errors[i + 1 :].T, within[i, i + 1 :])
            errors[i].addcmul_(value.copy_(nearest(value.mul_(inverse[i]))), scale[i], value=-1)
        codes[block] = torch.bucketize(wanted, wanted.new_tensor(table)) if table else wanted
    return codes


def _nearest(format: str) -> Callable[[Tensor], Tensor]:
    """From multiples of the scale to the nearest that the format has."""
    traits = ALL_FORMATS[format]
    if not traits.table:
        return lambda steps: steps.round().clamp_(traits.least, traits.least + 2**traits.bits - 1)
    table = torch.tensor(traits.table, dtype=torch.float32)
    middles = (table[1:] + table[:-1]) / 2
    return lambda steps: table[torch.bucketize(steps, middles)]


def _reciprocal(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
