"""Canonical weights in the memory layout of OpenVINO's constants."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import UNIT_SIZE, WEIGHT_FORMATS, Weight

_ELEMENT_TYPES = {
    torch.int8: "i8",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
}


def element_type(tensor: Tensor) -> str:
    return _ELEMENT_TYPES[tensor.dtype]


@dataclass(kw_only=True, eq=False, repr=False)
class PackedWeight:
    """value = code * scale + offset, with rows padded to whole groups.

    A byte of `i4` or `u4` holds two codes, the first in its low half.
    """

    code_type: str
    columns: int
    group: int  # the columns that share a scale and an offset
    codes: Tensor
    scales: Tensor | None = None
    offsets: "PackedWeight | None" = None  # a matrix of its own, [rows, groups]
    matmul_request: Any = None  # compiled by the first eager matmul, and freed with the weight

    @property
    def padded_columns(self) -> int:
        return self.columns + -self.columns % self.group

    @property
    def has_float_codes(self) -> bool:
        """Such a weight has no scales, or one for each row."""
        return self.codes.is_floating_point()

    def tensors(self) -> Iterator[Tensor]:
        yield self.codes
        if self.scales is not None:
            yield self.scales
        if self.offsets:
            yield from self.offsets.tensors()

    def rows(self, indexes: Tensor) -> Tensor:
        codes = self.codes[indexes]
        if self.code_type in ("i4", "u4"):
            codes = torch.stack([codes << 4, codes], dim=2).flatten(1) >> 4  # keeps the sign
            codes = codes & 15 if self.code_type == "u4" else codes
        groups = torch.unflatten(codes.float(), 1, (-1, self.group))
        if self.scales is not None:
            groups = groups * self.scales[indexes, :, None]
        if self.offsets:
            groups = groups + self.offsets.rows(indexes)[:, :, None]
        return groups.flatten(1)[:, : self.columns].contiguous()


@dataclass(frozen=True)
class PackedWeights:
    store: Callable[[Tensor], Tensor]

    def load(self, weight: Weight) -> PackedWeight:
        format, codes, columns = WEIGHT_FORMATS[weight.format], weight.codes, weight.shape[1]
        group = format.group or columns
        if columns % group:
            codes = functional.pad(codes, (0, -columns % group))
        # OpenVINO's kernels read no fp8 and no codes of five or six bits, and its NormalFloat has
        # other values. Each of these takes the next wider type, which holds it exactly.
        if format.has_row_scales:
            codes = codes.half()
        code_type = element_type(codes)
        if format.table:
            codes = torch.from_numpy(codes.new_tensor(format.table).numpy()[codes.numpy()])
        elif format.bits == 4:
            codes = (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4)
            code_type = "i4" if format.least else "u4"
        # Only float32 holds a scale times its unit exactly.
        scales = weight.group_scales() if format.has_units else weight.scales
        packed = self._pack(code_type, columns, group, codes, scales)
        if (offsets := weight.offsets) is not None:
            count = offsets.shape[1]
            each = UNIT_SIZE // group if format.has_units else count
            packed.offsets = self._pack(
                element_type(offsets), count, each, offsets, weight.offset_units
            )
        return packed

    def rows(self, loaded: PackedWeight, indexes: Tensor) -> Tensor:
        return loaded.rows(indexes)

    def _pack(
        self, code_type: str, columns: int, group: int, codes: Tensor, scales: Tensor | None
    ) -> PackedWeight:
        return PackedWeight(
            code_type=code_type,
            columns=columns,
            group=group,
            codes=self.store(codes.contiguous()),
            scales=None if scales is None else self.store(scales.contiguous()),
        )
