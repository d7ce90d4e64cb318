"""From float32 values to a canonical weight. The integer formats round as GGUF's do."""

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import GROUP_SIZE, WEIGHT_FORMATS, Weight, WeightFormat


def quantize(values: Tensor, format: str) -> Weight:
    """Takes any format but those with units, which only GGUF files supply."""
    traits = WEIGHT_FORMATS[format]
    if traits.has_units:
        raise ValueError(f"there is no quantizer for {format}")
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
