"""Reads safetensors checkpoints, sharded or not, a few rows at a time."""

import math
from collections.abc import Iterator, KeysView
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.checkpoints.folder import read_json
from treadle.errors import TreadleError, describe

_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
_VALUES_PER_READ = 1 << 19


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _open(path) as file:
                self._files.update(dict.fromkeys(file.keys(), path))

    @property
    def names(self) -> KeysView[str]:
        return self._files.keys()

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        remedy = "Check that config.json and the weights belong together."
        if name not in self._files:
            raise TreadleError(f"The weights in {self._folder} lack {name}. {remedy}")
        with _open(self._files[name]) as file:
            stored = file.get_slice(name)
            found, dtype = tuple(stored.get_shape()), stored.get_dtype()
        if found != shape or dtype not in _FLOAT_TYPES:
            raise TreadleError(
                f"{name} in {self._files[name]} is {dtype} {list(found)}, and the model needs "
                f"floats of {list(shape)}. {remedy}"
            )

    def read(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        """The tensor as runs of float32 rows."""
        step = max(1, _VALUES_PER_READ // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            # Opened anew each time, so that pages already read do not stay mapped.
            with _open(self._files[name]) as file:
                rows = file.get_slice(name)[start : min(start + step, shape[0])]
            yield rows.to(torch.float32, copy=True)


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        shards = read_json(index).get("weight_map", {}).values()
        return [folder / name for name in sorted(set(shards))]
    raise TreadleError(
        f"{folder} has neither {single.name} nor {index.name}. Use a model saved as safetensors."
    )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise TreadleError(
            f"{path} cannot be read ({describe(error)}). Download it again."
        ) from error
