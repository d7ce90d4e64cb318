"""Lays weights out as csrc/slab.h reads them. A change here asks for a new build."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backend import GROUP_SIZE, WEIGHT_FORMATS, Weight, WeightFormat

PANEL_ROWS = 16
_CODE_PIECE, _HIGH_BITS_PIECE = 16, 4  # bytes

Bytes = NDArray[np.uint8]


def encoding_of(format: WeightFormat) -> str:
    if format.dtype.is_floating_point:
        return str(format.dtype).removeprefix("torch.")
    return f"{'table' if format.table else 'int'}{format.bits}"


def pack(weight: Weight, rows: slice) -> dict[str, Bytes]:
    """The arrays of the slab that holds these rows."""
    format = WEIGHT_FORMATS[weight.format]
    columns = -(-weight.shape[1] // GROUP_SIZE) * GROUP_SIZE
    codes = _bytes_of(weight.codes[rows])
    codes = np.pad(codes, ((0, 0), (0, columns * format.dtype.itemsize - codes.shape[1])))
    codes += np.uint8(-format.least)  # wraps, so that the least code is stored as 0

    arrays = {}
    if format.bits in (5, 6):
        high_bits = _squeeze(np.right_shift(codes, 4), format.bits - 4)
        arrays["high_bits"] = _in_panels(high_bits, _HIGH_BITS_PIECE)
        codes &= 15
    arrays["codes"] = _in_panels(_squeeze(codes, 4) if format.bits < 8 else codes, _CODE_PIECE)
    for name, factors in weight.tensors.items():
        if name != "codes":
            arrays[name] = _in_panels(_bytes_of(factors[rows]), factors.itemsize)
    return arrays


def _bytes_of(matrix: Tensor) -> Bytes:
    return matrix.contiguous().flatten().view(torch.uint8).view(len(matrix), -1).numpy()


def _squeeze(fields: Bytes, bits: int) -> Bytes:
    """Several fields to a byte, the first in its lowest bits."""
    in_byte = 8 // bits
    squeezed = fields[:, ::in_byte].copy()
    for place in range(1, in_byte):
        squeezed |= fields[:, place::in_byte] << np.uint8(place * bits)
    return squeezed


def _in_panels(rows: Bytes, piece_bytes: int) -> Bytes:
    """From [row][piece] to [panel][piece][row of the panel]."""
    pieces = np.pad(rows, ((0, -len(rows) % PANEL_ROWS), (0, 0))).view(f"V{piece_bytes}")
    panels = pieces.reshape(-1, PANEL_ROWS, pieces.shape[1]).transpose(0, 2, 1)
    return panels.flatten().view(np.uint8)
