"""Canonical weights in the memory layout of OpenVINO's constants."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import GROUP_SIZE, Weight


@dataclass(kw_only=True, eq=False, repr=False)
class PackedWeight:
    """Quantized rows are padded to whole groups.

    A byte of `sym_int4` holds two codes, the first in its low half.
    """

    format: str
    columns: int
    codes: Tensor
    scales: Tensor | None
    matmul_request: Any = None  # compiled by the first eager matmul, and freed with the weight

    @property
    def padded_columns(self) -> int:
        return self.columns if self.scales is None else self.scales.shape[1] * GROUP_SIZE


@dataclass(frozen=True)
class PackedWeights:
    store: Callable[[Tensor], Tensor]

    def load(self, weight: Weight) -> PackedWeight:
        codes, columns = weight.codes.contiguous(), weight.shape[1]
        scales = None if weight.scales is None else weight.scales.contiguous()
        if scales is not None and columns % GROUP_SIZE:
            codes = functional.pad(codes, (0, -columns % GROUP_SIZE))
        if weight.format == "sym_int4":
            codes = (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4)
        codes, scales = self.store(codes), None if scales is None else self.store(scales)
        return PackedWeight(format=weight.format, columns=columns, codes=codes, scales=scales)

    def rows(self, loaded: PackedWeight, indexes: Tensor) -> Tensor:
        codes = loaded.codes[indexes]
        if loaded.format == "sym_int4":
            codes = torch.stack([codes << 4, codes], dim=2).flatten(1) >> 4  # keeps the sign
        scales = None if loaded.scales is None else loaded.scales[indexes]
        rows = Weight(format=loaded.format, codes=codes[:, : loaded.columns], scales=scales)
        return rows.dequantize()
