"""From float32 values to a canonical weight. The integer formats round as GGUF's do."""

import hashlib

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import ALL_FORMATS, GROUP_SIZE, Weight, WeightFormat
from treadle.backend.weights import HADAMARD_SIZE, hadamard, hadamard_blocks

_DEVIATIONS = 2.733  # the largest of the sixteen levels that fit a normal distribution best


def quantize(values: Tensor, format: str, column_scales: Tensor | None = None) -> Weight:
    """Takes any format but those with units or exponents, which only checkpoints supply.

    `column_scales` are for a rotated format. Without them, nothing is smoothed.
    """
    traits = ALL_FORMATS[format]
    if traits.has_units or traits.has_exponents:
        raise ValueError(f"there is no quantizer for {format}")
    if traits.is_rotated:
        if column_scales is None:
            column_scales = column_scales_for(torch.ones(values.shape[1]))
        codes, scales = encode_rows(rotate(values, column_scales), traits)
        return Weight(format=format, codes=codes, scales=scales, column_scales=column_scales)
    if traits.has_row_scales:
        largest = torch.finfo(traits.dtype).max
        scales = values.abs().amax(dim=1, keepdim=True) / largest
        codes = (values * _reciprocal(scales)).clamp_(-largest, largest).to(traits.dtype)
        return Weight(format=format, codes=codes, scales=scales)
    if traits.group is None:
        return Weight(format=format, codes=values.to(traits.dtype))

    rows, columns = values.shape
    if padding := -columns % GROUP_SIZE:
        values = functional.pad(values, (0, padding), mode="replicate")
    groups, offsets = values.reshape(rows, -1, GROUP_SIZE), None
    if traits.has_offsets:
        codes, scales, offsets = _encode_asymmetric(groups, traits)
    elif traits.table:
        codes, scales = _encode_by_table(groups, traits)
    else:
        codes, scales = _encode_int8(groups) if traits.bits == 8 else _encode_narrow(groups, traits)
    return Weight(
        format=format,
        codes=codes.flatten(1)[:, :columns].contiguous(),
        scales=scales.flatten(1).half(),
        offsets=None if offsets is None else offsets.flatten(1).half(),
    )


def column_scales_for(smoothing: Tensor) -> Tensor:
    """Those that divide each activation by its entry in `smoothing`, and keep the rest a rotation.

    Their signs are arbitrary, so that no pattern in a matrix lines up with Hadamard's.
    """
    noise = bytearray(hashlib.shake_128(b"treadle").digest(len(smoothing)))
    signs = torch.frombuffer(noise, dtype=torch.uint8) % 2 * 2.0 - 1
    return (signs / (smoothing * _block_sizes(len(smoothing)).sqrt()))[None]


def rotate(values: Tensor, column_scales: Tensor) -> Tensor:
    """The rows that a rotated weight's codes and scales stand for."""
    smoothed = values / (column_scales * _block_sizes(values.shape[1]))
    # In whole steps every sum is exact, so the result does not depend on the number of threads.
    steps = smoothed.abs().amax(dim=1, keepdim=True) / (2**24 / HADAMARD_SIZE)
    return hadamard(smoothed.mul_(_reciprocal(steps)).round_()).mul_(steps)


def encode_rows(rows: Tensor, traits: WeightFormat) -> tuple[Tensor, Tensor]:
    """The codes of rotated rows, which are close to normal, and a scale for each."""
    if not traits.table:
        return _encode_int8(rows) if traits.bits == 8 else _encode_narrow(rows, traits)
    table, top = torch.tensor(traits.table, dtype=torch.float32), traits.table[-1]
    # The levels are whole, so half steps tell which is nearest. That is far faster than a search.
    nearest = torch.bucketize(torch.arange(-top, top, 0.5) + 0.25, (table[1:] + table[:-1]) / 2)
    squares = rows.square().sum(dim=1, keepdim=True)
    scales = (squares / rows.shape[1]).sqrt() * (_DEVIATIONS / top)
    halves = (rows * (2 * _reciprocal(scales))).add_(2 * top).nan_to_num_().clamp_(0, 4 * top - 1)
    places = halves.int().flatten()
    levels = table[nearest].index_select(0, places).view_as(rows)
    # Least squares would shrink every row a little. With this scale a row keeps its own length.
    scales = squares * _reciprocal(levels.mul_(rows).sum(dim=1, keepdim=True))
    return nearest.to(torch.int8).index_select(0, places).view_as(rows), scales


def _block_sizes(columns: int) -> Tensor:
    sizes = torch.tensor(hadamard_blocks(columns))
    return sizes.repeat_interleave(sizes).float()


def _encode_narrow(groups: Tensor, traits: WeightFormat) -> tuple[Tensor, Tensor]:
    # The value of largest magnitude takes the least code, the end that has no opposite.
    scales = groups.gather(-1, groups.abs().max(dim=-1, keepdim=True).indices) / traits.least
    shifted = (groups * _reciprocal(scales)).add_(0.5 - traits.least).clamp_(max=2**traits.bits - 1)
    return shifted.to(torch.int8).add_(traits.least), scales


def _encode_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(dim=-1, keepdim=True) / 127
    scaled = groups * _reciprocal(scales)
    # Halves round away from zero.
    return scaled.to(torch.int8) + scaled.frac_().mul_(2).to(torch.int8), scales


def _encode_asymmetric(groups: Tensor, traits: WeightFormat) -> tuple[Tensor, Tensor, Tensor]:
    most, (low, high) = 2**traits.bits - 1, groups.aminmax(dim=-1, keepdim=True)
    scales = (high - low) / most
    codes = ((groups - low) * _reciprocal(scales)).add_(0.5).clamp_(max=most)
    return codes.to(torch.int8), scales, low


def _encode_by_table(groups: Tensor, traits: WeightFormat) -> tuple[Tensor, Tensor]:
    table = torch.tensor(traits.table, dtype=torch.float32)
    scales = groups.abs().amax(dim=-1, keepdim=True) / table[-1]
    codes = torch.bucketize(groups * _reciprocal(scales), (table[1:] + table[:-1]) / 2)
    return codes.to(torch.int8), scales


def _reciprocal(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
