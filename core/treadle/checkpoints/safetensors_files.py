"""Reads safetensors checkpoints, sharded or not."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.checkpoints.damage import unreadable
from treadle.checkpoints.tensor_files import Entry, TensorFiles


class SafetensorsFiles(TensorFiles):
    def __init__(self, paths: Iterable[Path]) -> None:
        entries = []
        for path in paths:
            with _open(path) as file:
                for key in file.offset_keys():
                    part = file.get_slice(key)
                    entries.append(Entry(path, key, tuple(part.get_shape()), part.get_dtype()))
        super().__init__(entries)

    def raw(self, name: str, rows: slice | None = None) -> Tensor:
        entry = self.entries[name]
        # Opened anew each time, so that pages already read do not stay mapped.
        with _open(entry.file) as file:
            part: Tensor = file.get_slice(entry.key)[rows] if rows else file.get_tensor(entry.key)
        return part.clone()


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from error
