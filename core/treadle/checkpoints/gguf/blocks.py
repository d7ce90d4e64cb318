"""From GGUF's blocks to the canonical weight, with every code and scale kept as it is."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from treadle.backend import Weight

_Array = npt.NDArray[Any]
_Fields = dict[str, _Array]


def unpack(blocks: _Array, format: str, rows: int) -> Weight:
    """`blocks` are bytes of [blocks, bytes in a block]."""
    fields = _UNPACKERS[format](blocks)
    tensors = {
        name: torch.from_numpy(np.ascontiguousarray(array).reshape(rows, -1))
        for name, array in fields.items()
    }
    return Weight(format=format, **tensors)


def _bit_fields(data: _Array, bits: int, run: int) -> _Array:
    """Each `run` bytes hold `run` values in their lowest bits, then as many in the next bits."""
    runs = np.ascontiguousarray(data).reshape(len(data), -1, run)
    # Each run is made one item, which NumPy copies much faster than its bytes.
    planes = [((runs >> shift) & (2**bits - 1)).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, axis=2).reshape(len(data), -1).view(np.int8)


def _half(blocks: _Array, start: int) -> _Array:
    return blocks[:, start : start + 2].copy().view(np.float16)


def _five_bits(data: _Array) -> _Array:
    high = np.unpackbits(data[:, :4], axis=1, bitorder="little").view(np.int8)
    codes: _Array = _bit_fields(data[:, 4:], 4, 16) + high * 16
    return codes


def _q4_0(blocks: _Array) -> _Fields:
    return {"scales": _half(blocks, 0), "codes": _bit_fields(blocks[:, 2:], 4, 16) - 8}


def _q4_1(blocks: _Array) -> _Fields:
    codes = _bit_fields(blocks[:, 4:], 4, 16)
    return {"scales": _half(blocks, 0), "offsets": _half(blocks, 2), "codes": codes}


def _q5_0(blocks: _Array) -> _Fields:
    return {"scales": _half(blocks, 0), "codes": _five_bits(blocks[:, 2:]) - 16}


def _q5_1(blocks: _Array) -> _Fields:
    codes = _five_bits(blocks[:, 4:])
    return {"scales": _half(blocks, 0), "offsets": _half(blocks, 2), "codes": codes}


def _q8_0(blocks: _Array) -> _Fields:
    return {"scales": _half(blocks, 0), "codes": blocks[:, 2:].view(np.int8)}


def _k_factors(blocks: _Array) -> _Fields:
    """Eight scales and eight minimums of six bits; the last four of each are stored in pieces."""
    scales, minimums, low_bits = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]

    def eight(first: _Array, low: _Array) -> _Array:
        return np.hstack([first & 63, low | (first >> 6 << 4)]).view(np.int8)

    return {
        "scale_units": _half(blocks, 0),
        "offset_units": -_half(blocks, 2),  # GGUF subtracts its minimums
        "scales": eight(scales, low_bits & 15),
        "offsets": eight(minimums, low_bits >> 4),
    }


def _q4_k(blocks: _Array) -> _Fields:
    return {**_k_factors(blocks), "codes": _bit_fields(blocks[:, 16:], 4, 32)}


def _q5_k(blocks: _Array) -> _Fields:
    codes = _bit_fields(blocks[:, 48:], 4, 32) + _bit_fields(blocks[:, 16:48], 1, 32) * 16
    return {**_k_factors(blocks), "codes": codes}


def _q6_k(blocks: _Array) -> _Fields:
    codes = _bit_fields(blocks[:, :128], 4, 64) + _bit_fields(blocks[:, 128:192], 2, 32) * 16
    scales = blocks[:, 192:208].view(np.int8)
    return {"scale_units": _half(blocks, 208), "scales": scales, "codes": codes - 32}


def _mxfp4(blocks: _Array) -> _Fields:
    return {"scales": blocks[:, :1], "codes": _bit_fields(blocks[:, 1:], 4, 16)}


_UNPACKERS = {
    "sym_int4": _q4_0,
    "asym_int4": _q4_1,
    "sym_int5": _q5_0,
    "asym_int5": _q5_1,
    "sym_int8": _q8_0,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "mxfp4": _mxfp4,
}
