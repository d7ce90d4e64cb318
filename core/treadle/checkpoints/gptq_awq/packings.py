"""How GPTQ, AWQ and compressed-tensors each store a matrix of integer codes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.checkpoints.gptq_awq.schemes import Scheme
from treadle.checkpoints.safetensors import TensorFiles

# Where in its word AWQ puts each of eight neighbours.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True, kw_only=True, eq=False)
class Packing:
    """value = (code - zero) * scale, with unsigned codes and zeros."""

    bits: int
    shape: tuple[int, int]
    codes: Callable[[], Tensor]  # [rows, columns], perhaps padded; large, so read only when needed
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # like the scales; None for the middle code
    groups: Tensor | None = None  # of each column, where they need not be consecutive


def gptq(files: TensorFiles, module: str, scheme: Scheme) -> Packing:
    words, rows = files.entries[f"{module}.qweight"].shape
    zeros = files.raw(f"{module}.qzeros")
    bits = 32 * zeros.shape[1] // rows
    if scheme.zeros_are_one_less:
        # Added to whole words, as it was taken from them: a zero of 0 borrowed from the next.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    return Packing(
        bits=bits,
        shape=(rows, words * 32 // bits),
        codes=lambda: _unpack(files.raw(f"{module}.qweight").T, bits),
        scales=files.raw(f"{module}.scales").T,
        zeros=_unpack(zeros, bits).T,
        groups=_optional(files, f"{module}.g_idx"),
    )


def awq(files: TensorFiles, module: str, scheme: Scheme) -> Packing:
    columns, words = files.entries[f"{module}.qweight"].shape

    def unpacked(name: str) -> Tensor:
        codes = _unpack(files.raw(f"{module}.{name}"), 4).T.reshape(words, 8, -1)
        return codes[:, _AWQ_PLACES].flatten(0, 1)

    return Packing(
        bits=4,
        shape=(words * 8, columns),
        codes=lambda: unpacked("qweight"),
        scales=files.raw(f"{module}.scales").T,
        zeros=unpacked("qzeros"),
    )


def compressed(files: TensorFiles, module: str, scheme: Scheme) -> Packing:
    is_packed = f"{module}.weight_packed" in files.names
    name = f"{module}.weight_packed" if is_packed else f"{module}.weight"
    rows, columns = files.entries[name].shape
    bits = 8
    if is_packed:
        words, columns = columns, int(files.raw(f"{module}.weight_shape")[1])
        bits = 4 if words == -(-columns // 8) else 8
    elif files.entries[name].dtype != "I8":
        raise ValueError(f"its codes are {files.entries[name].dtype}")

    def unsigned(signed: Tensor) -> Tensor:
        return signed.view(torch.uint8).add(2 ** (bits - 1))  # wraps around

    scales = files.raw(f"{module}.weight_scale")
    scales = scales.reshape(1, 1).expand(rows, 1) if scales.numel() == 1 else scales.view(rows, -1)
    zeros = None if scheme.is_symmetric else _optional(files, f"{module}.weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack(zeros.T, bits).T[:rows]
    elif zeros is not None:
        zeros = unsigned(zeros.to(torch.int8)).expand_as(scales)
    groups = _optional(files, f"{module}.weight_g_idx")
    return Packing(
        bits=bits,
        shape=(rows, columns),
        codes=lambda: _unpack(files.raw(name), bits) if is_packed else unsigned(files.raw(name)),
        scales=scales,
        zeros=zeros,
        groups=None if groups is None or bool((groups == -1).all()) else groups,
    )


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Each int32 of a row holds several codes, the first in its lowest bits."""
    if words.dtype != torch.int32 or bits not in (4, 8):
        raise ValueError(f"it has {bits}-bit codes in {words.dtype}")
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(1)


def _optional(files: TensorFiles, name: str) -> Tensor | None:
    return files.raw(name) if name in files.names else None
