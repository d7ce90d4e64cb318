"""The canonical weight: checkpoint readers produce it and backends repack it."""

from dataclasses import dataclass, field

from torch import Tensor

GROUP_SIZE = 32


@dataclass(frozen=True, kw_only=True, eq=False)
class Weight:
    """A matrix of [rows, columns], with one row for each output.

    `fp32` and `bf16` hold their values in `codes`. `sym_int4` (-8 to 7) and `sym_int8` (-127 to
    127) hold one int8 code for each value, and one float16 scale for each GROUP_SIZE columns.
    A row's last group may be short.
    """

    format: str
    codes: Tensor = field(repr=False)
    scales: Tensor | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def dequantize(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """The float32 values of these rows."""
        values = self.codes[rows].float()
        if self.scales is None:
            return values
        scales = self.scales[rows].float().repeat_interleave(GROUP_SIZE, dim=1)
        return values * scales[:, : self.shape[1]]
