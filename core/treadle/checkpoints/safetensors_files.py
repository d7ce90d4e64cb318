"""Reads safetensors checkpoints, sharded or not, a few rows at a time."""

from collections.abc import Iterable, Iterator, KeysView
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.checkpoints.checkpoint import Stored, row_runs
from treadle.checkpoints.folder import read_json
from treadle.errors import TreadleError, describe

_FORMATS = {"F16": "fp16", "BF16": "bf16", "F32": "fp32", "F64": "fp32"}


class SafetensorsFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._entries: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    part = file.get_slice(name)
                    self._entries[name] = path, tuple(part.get_shape()), part.get_dtype()

    @property
    def names(self) -> KeysView[str]:
        return self._entries.keys()

    def stored(self, name: str) -> Stored:
        path, shape, dtype = self._entries[name]
        if dtype not in _FORMATS:
            raise TreadleError(
                f"{name} in {path} is {dtype}, and the model needs floats. "
                "Check that config.json and the weights belong together."
            )
        return Stored(file=path, shape=shape, format=_FORMATS[dtype])

    def read(self, name: str) -> Iterator[Tensor]:
        for rows in row_runs(self._entries[name][1]):
            yield self.raw(name, rows).float()

    def raw(self, name: str, rows: slice = slice(None)) -> Tensor:
        """These rows in the type that the file has them in."""
        # Opened anew each time, so that pages already read do not stay mapped.
        with _open(self._entries[name][0]) as file:
            part: Tensor = file.get_slice(name)[rows]
        return part.clone()


def weight_files(folder: Path) -> list[Path]:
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
