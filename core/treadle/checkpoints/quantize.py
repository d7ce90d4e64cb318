"""From float32 values to a canonical weight. The integer formats are GGUF's Q4_0 and Q8_0."""

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import GROUP_SIZE, Weight

BYTES_PER_VALUE = {"sym_int4": 18 / 32, "sym_int8": 34 / 32, "bf16": 2, "fp32": 4}


def quantize(values: Tensor, format: str) -> Weight:
    if format in ("fp32", "bf16"):
        return Weight(format=format, codes=values.bfloat16() if format == "bf16" else values)
    rows, columns = values.shape
    if padding := -columns % GROUP_SIZE:
        values = functional.pad(values, (0, padding))
    encode = {"sym_int4": _encode_int4, "sym_int8": _encode_int8}[format]
    codes, scales = encode(values.reshape(rows, -1, GROUP_SIZE))
    codes = codes.flatten(1)[:, :columns].contiguous()
    return Weight(format=format, codes=codes, scales=scales.flatten(1).half())


def _encode_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    # The value of largest magnitude becomes -8, the end of the range that has no opposite.
    scales = groups.gather(-1, groups.abs().max(dim=-1, keepdim=True).indices) / -8
    shifted = (groups * _reciprocal(scales)).add_(8.5).clamp_(max=15)
    return shifted.to(torch.int8).sub_(8), scales


def _encode_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = groups.abs().amax(dim=-1, keepdim=True) / 127
    scaled = groups * _reciprocal(scales)
    # Halves round away from zero.
    return scaled.to(torch.int8) + scaled.frac_().mul_(2).to(torch.int8), scales


def _reciprocal(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
