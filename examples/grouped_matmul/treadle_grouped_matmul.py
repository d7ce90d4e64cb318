"""A whole backend with one kernel: a matmul that scales each group's sum, not each weight."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backend import (
    GROUP_SIZE,
    Device,
    Matmul,
    Probe,
    Setup,
    TreadleError,
    Weight,
    available_memory,
    hookimpl,
)

_DEFAULT_TILE_ROWS = "128"


@hookimpl
def treadle_options() -> Mapping[str, str]:
    return {"tile_rows": f"the weight rows multiplied at a time (default: {_DEFAULT_TILE_ROWS})"}


@hookimpl
def treadle_probe(options: Mapping[str, str]) -> Probe:
    _tile_rows(options)  # refuses a bad value before anything is loaded
    device = Device(
        name="cpu",
        tier="grouped",
        score=2,  # above the reference, and far below cpu_native
        memory=available_memory(),
        formats=("sym_int4", "sym_int8"),
        cache_dtypes=("float16", "bfloat16", "float32", "int8"),  # those of the reference's cache
    )
    # Written out, not imported: it is the version that this plugin was written for.
    return Probe(contract_version=1, devices=(device,))


@hookimpl
def treadle_matmul(runtime: Setup) -> Matmul:
    return partial(_matmul, _tile_rows(runtime.options))


def _tile_rows(options: Mapping[str, str]) -> int:
    text = options.get("tile_rows", _DEFAULT_TILE_ROWS)
    if not text.isdecimal() or int(text) == 0:
        raise TreadleError(f"tile_rows is {text!r}. Give a positive whole number.")
    return int(text)


def _matmul(tile_rows: int, activations: Tensor, weight: Weight) -> Tensor:
    if weight.scales is None:
        raise TreadleError(f"{weight.format} has no groups. Use sym_int4 or sym_int8.")
    groups, tiles = _in_groups(activations), []
    for row in range(0, weight.shape[0], tile_rows):
        codes, scales = weight.codes[row : row + tile_rows], weight.scales[row : row + tile_rows]
        sums = torch.einsum("tgc,rgc->trg", groups, _in_groups(codes.float()))
        tiles.append((sums * scales.float()).sum(dim=2))
    return torch.cat(tiles, dim=1).contiguous()


def _in_groups(matrix: Tensor) -> Tensor:
    """[rows, groups, GROUP_SIZE], with a short last group filled up with zeros."""
    padded = functional.pad(matrix, (0, -matrix.shape[1] % GROUP_SIZE))
    return padded.reshape(len(padded), padded.shape[1] // GROUP_SIZE, GROUP_SIZE)
