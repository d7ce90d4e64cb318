"""Weights for the extension's weight-only linear, and for torch's where it has none."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import GROUP_SIZE, Weight
from treadle_xpu_sycl.ipex.extension import ipex

Linear = Callable[[Tensor], Tensor]

_ROW_MULTIPLE, _COLUMN_MULTIPLE = 64, 128  # whole tiles of the extension's kernels
_DEQUANTIZED_VALUES = 2**24


class IpexWeight:
    """The extension's layout has no row lookup, so the canonical weight stays until it is known
    to be no embedding."""

    def __init__(self, weight: Weight, device: torch.device) -> None:
        self._canonical: Weight | None = weight
        self._device = device
        self._rows = weight.shape[0]

    def rows(self, indexes: Tensor) -> Tensor:
        return self._weight().dequantize(indexes)

    def multiply(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0, self._rows)
        return self._linear(x.to(self._device))[:, : self._rows].contiguous().cpu()

    def keep_only_for_matmul(self) -> None:
        _ = self._linear
        self._canonical = None

    def _weight(self) -> Weight:
        if self._canonical is None:
            raise ValueError("this weight has been repacked for matmuls alone")
        return self._canonical

    @cached_property
    def _linear(self) -> Linear:
        weight, device = self._weight(), self._device
        if weight.format == "sym_int4":
            return partial(_call_padded, _int4_linear(*_padded(weight), device))
        if weight.format == "sym_int8" and device.type == "cpu":
            return partial(_call_padded, _int8_linear(*_padded(weight)))
        tensors = {name: tensor.to(device) for name, tensor in weight.tensors.items()}
        return partial(_dequantize_and_multiply, replace(weight, **tensors))  # type: ignore[arg-type]


def _padded(weight: Weight) -> tuple[Tensor, Tensor]:
    rows, columns = -weight.shape[0] % _ROW_MULTIPLE, -weight.shape[1] % _COLUMN_MULTIPLE
    codes, scales = functional.pad(weight.codes, (0, columns, 0, rows)), weight.group_scales()
    assert scales is not None
    return codes, functional.pad(
        scales, (0, codes.shape[1] // GROUP_SIZE - scales.shape[1], 0, rows)
    )


def _int4_linear(codes: Tensor, scales: Tensor, device: torch.device) -> Linear:
    """In GPTQ's layout, whose zero point is 8 when none is given."""
    rows, columns = codes.shape
    nibbles = (codes + 8).view(torch.uint8)
    words = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32).T.contiguous()
    scales = scales.T.contiguous().to(device, torch.float32 if device.type == "cpu" else torch.half)
    settings = ipex.quantization.get_weight_only_quant_qconfig_mapping(
        weight_dtype=ipex.quantization.WoqWeightDtype.INT4, group_size=GROUP_SIZE
    )
    linear: Linear = ipex.llm.quantization.IPEXWeightOnlyQuantizedLinear.from_weight(
        words.to(device), scales, None, columns, rows, qconfig=settings, group_size=GROUP_SIZE
    )
    return linear


def _int8_linear(codes: Tensor, scales: Tensor) -> Linear:
    shape = torch.nn.Linear(codes.shape[1], len(codes), bias=False, device="meta")
    shape.qconfig = None  # type: ignore[assignment]
    linear: Linear = ipex.nn.modules.WeightOnlyQuantizedLinear.from_float_and_qweight(
        shape, codes, ipex.quantization.WoqWeightDtype.INT8, scales, None, group_size=GROUP_SIZE
    )
    return linear


def _call_padded(linear: Linear, x: Tensor) -> Tensor:
    x = functional.pad(x, (0, -x.shape[1] % _COLUMN_MULTIPLE))
    if x.device.type == "cpu":
        return linear(x)
    # The GPU's kernels take float16, so each token is brought into its range.
    peaks = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    return linear((x / peaks).half()).float() * peaks


def _dequantize_and_multiply(weight: Weight, x: Tensor) -> Tensor:
    rows, columns = weight.shape
    step = max(1, _DEQUANTIZED_VALUES // columns)
    parts = (weight.dequantize(slice(first, first + step)) for first in range(0, rows, step))
    return torch.cat([x @ part.T for part in parts], dim=1)
