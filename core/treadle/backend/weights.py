"""The canonical weight: checkpoint readers produce it and backends repack it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType

import torch
from torch import Tensor

GROUP_SIZE = 32
UNIT_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """value = code * scale + offset, where a `table` first replaces the code by its entry."""

    dtype: torch.dtype  # of the codes: integers take an int8 each, however few their bits
    bits: int
    least: int = 0  # integer codes run from here to least + 2**bits - 1
    group: int | None = None  # the columns that share a float16 scale, and offset
    has_offsets: bool = False
    has_units: bool = False  # scales and offsets are int8 multiples of a float16 unit
    has_row_scales: bool = False  # one float32 scale for the whole row
    table: tuple[int, ...] = ()
    has_exponents: bool = False  # a scale is a uint8 e, which stands for 2 ** (e - 128)

    @property
    def bytes_per_value(self) -> float:
        """With the codes packed to their bits."""
        if self.group is None:
            return self.bits / 8
        if self.has_exponents:
            return self.bits / 8 + 1 / self.group
        factor_bytes = 1 / self.group + 2 / UNIT_SIZE if self.has_units else 2 / self.group
        return self.bits / 8 + factor_bytes * (1 + self.has_offsets)


def _integers(bits: int, has_offsets: bool = False, has_units: bool = False) -> WeightFormat:
    least = 0 if has_offsets else -(2 ** (bits - 1))
    return WeightFormat(
        dtype=torch.int8,
        bits=bits,
        least=least,
        group=GROUP_SIZE,
        has_offsets=has_offsets,
        has_units=has_units,
    )


# NormalFloat's sixteen quantiles in 127ths, so that integer kernels can multiply them exactly.
_NF4 = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)

# Twice the values of a 4-bit float with two bits of exponent.
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# These are frozen, since a backend may declare all of them without naming each.
WEIGHT_FORMATS: Mapping[str, WeightFormat] = MappingProxyType(
    {
        "sym_int4": _integers(4),
        "asym_int4": _integers(4, has_offsets=True),
        "nf4": WeightFormat(dtype=torch.int8, bits=4, group=GROUP_SIZE, table=_NF4),
        "sym_int5": _integers(5),
        "asym_int5": _integers(5, has_offsets=True),
        "sym_int8": _integers(8),
        "q4_k": _integers(4, has_offsets=True, has_units=True),
        "q5_k": _integers(5, has_offsets=True, has_units=True),
        "q6_k": WeightFormat(dtype=torch.int8, bits=6, least=-32, group=16, has_units=True),
        "fp8_e5m2": WeightFormat(dtype=torch.float8_e5m2, bits=8, has_row_scales=True),
        "fp8_e4m3": WeightFormat(dtype=torch.float8_e4m3fn, bits=8, has_row_scales=True),
        "fp16": WeightFormat(dtype=torch.float16, bits=16),
        "bf16": WeightFormat(dtype=torch.bfloat16, bits=16),
        "fp32": WeightFormat(dtype=torch.float32, bits=32),
    }
)
# With those that came later. A device that lacks one of them is given the weight in sym_int8.
ALL_FORMATS: Mapping[str, WeightFormat] = MappingProxyType(
    {
        **WEIGHT_FORMATS,
        "mxfp4": WeightFormat(
            dtype=torch.int8, bits=4, group=GROUP_SIZE, table=_FP4, has_exponents=True
        ),
    }
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Weight:
    """A matrix of [rows, columns], with one row for each output, in one of ALL_FORMATS.

    Each tensor has one row for each of the matrix's. A row's last group may be short, except in
    a format with units, whose columns are a multiple of UNIT_SIZE. All values are finite.
    """

    format: str
    codes: Tensor = field(repr=False)  # [rows, columns]
    scales: Tensor | None = field(default=None, repr=False)  # [rows, groups], or [rows, 1]
    offsets: Tensor | None = field(default=None, repr=False)  # [rows, groups]
    scale_units: Tensor | None = field(default=None, repr=False)  # [rows, columns / UNIT_SIZE]
    offset_units: Tensor | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that the format has, by field name."""
        values = ((f.name, getattr(self, f.name)) for f in fields(self))
        return {name: value for name, value in values if isinstance(value, Tensor)}

    def group_scales(self, rows: Tensor | slice = slice(None)) -> Tensor | None:
        """The scales of these rows in float32, with their units multiplied in."""
        if self.scales is not None and ALL_FORMATS[self.format].has_exponents:
            return (self.scales[rows].double() - 128).exp2().float()
        return _in_units(self.scales, self.scale_units, rows)

    def group_offsets(self, rows: Tensor | slice = slice(None)) -> Tensor | None:
        """The offsets of these rows in float32, with their units multiplied in."""
        return _in_units(self.offsets, self.offset_units, rows)

    def dequantize(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The float32 values of these rows."""
        format, columns = ALL_FORMATS[self.format], self.shape[1]

        def spread(factors: Tensor) -> Tensor:
            return factors.repeat_interleave(format.group or columns, dim=1)[:, :columns]

        codes = self.codes[rows]
        values = (torch.tensor(format.table)[codes.int()] if format.table else codes).float()
        if (scales := self.group_scales(rows)) is not None:
            values = values * spread(scales)
        if (offsets := self.group_offsets(rows)) is not None:
            values = values + spread(offsets)
        return values


def _in_units(factors: Tensor | None, units: Tensor | None, rows: Tensor | slice) -> Tensor | None:
    if factors is None:
        return None
    if units is None:
        return factors[rows].float()
    each = factors.shape[1] // units.shape[1]
    return factors[rows].float() * units[rows].float().repeat_interleave(each, dim=1)
