"""Integer codes at their true size, in planes that unpack with a shift and a mask.

Saved folders depend on this layout for ever. docs/quantization.md specifies it.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backend import WeightFormat
from treadle.checkpoints.checkpoint import row_runs


def planes(traits: WeightFormat) -> dict[str, int]:
    """The bits that each plane takes from a code, lowest first. Whole bytes need no planes."""
    if traits.bits >= 8:
        return {}
    low = 2 if traits.bits < 4 else 4
    return {"codes": low} if traits.bits == low else {"codes": low, "high_bits": traits.bits - low}


def plane_bytes(columns: int, bits: int) -> int:
    return -(-columns * bits // 8)


def pack(codes: Tensor, traits: WeightFormat) -> dict[str, Tensor]:
    (rows, columns), widths = codes.shape, planes(traits)
    packed = {
        name: torch.zeros(rows, plane_bytes(columns, bits), dtype=torch.uint8)
        for name, bits in widths.items()
    }
    for run in row_runs(codes.shape):  # or a head would be held four times over
        rest = (codes[run] - traits.least).view(torch.uint8)
        for name, bits in widths.items():
            plane = packed[name][run]
            for index, field in enumerate(torch.split(rest & (2**bits - 1), plane.shape[1], dim=1)):
                plane[:, : field.shape[1]] |= field << index * bits
            rest >>= bits
    return packed


def unpack(packed: Mapping[str, Tensor], traits: WeightFormat, columns: int) -> Tensor:
    # NumPy, since it shifts bytes faster than PyTorch and wakes no threads.
    codes, *high = (_fields(packed[name], bits, columns) for name, bits in planes(traits).items())
    for fields in high:
        codes += fields * 2 ** planes(traits)["codes"]
    if traits.least:
        codes += traits.least
    return torch.from_numpy(codes)


def _fields(plane: Tensor, bits: int, columns: int) -> NDArray[np.int8]:
    data = plane.numpy()
    fields = np.empty((len(data), 8 // bits, data.shape[1]), np.uint8)
    for index, shift in enumerate(range(0, 8 - bits, bits)):
        np.bitwise_and(data >> shift if shift else data, 2**bits - 1, out=fields[:, index])
    np.right_shift(data, 8 - bits, out=fields[:, -1])
    return fields.reshape(len(data), -1).view(np.int8)[:, :columns]
